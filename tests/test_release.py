"""What 0.2.0 saved still opens, and what it offered can still be called."""

import importlib
import json

import interface
import models
import pytest
import samples
import torch
import transformers
from packaging.version import Version
from reference import any_weight, error
from safetensors.torch import load_file

import fp4kit
from fp4kit import kernels
from fp4kit.formats import round_activations

SAVED = samples.FOLDER.parent / "saved-by-0.2"
EXPECTED = load_file(SAVED / "expected.safetensors")
_OPTIONAL_KINDS = ("VAR_POSITIONAL", "VAR_KEYWORD")


def test_a_checkpoint_of_format_version_2_loads():
    assert error(models.logits(fp4kit.load(SAVED / "format-2")), EXPECTED["logits"]) < 1e-5
    rounding = fp4kit.load(SAVED / "format-2", activations="fp4")
    assert error(models.logits(rounding), EXPECTED["w4a4_logits"]) < 1e-3


def test_a_state_dict_loads():
    model, state = fp4kit.load(SAVED / "format-2"), load_file(SAVED / "state_dict.safetensors")
    model.load_state_dict({key: torch.zeros_like(value) for key, value in state.items()})
    assert not models.logits(model).any()
    model.load_state_dict(state)
    assert error(models.logits(model), EXPECTED["logits"]) < 1e-5


@pytest.mark.skipif(
    Version(transformers.__version__) < Version("5.27"), reason="it holds 5.27's own classes"
)
@pytest.mark.filterwarnings("ignore:fp4kit")
def test_a_pickled_model_runs_and_saves(tmp_path):
    saved = torch.load(SAVED / "pickled.pt", weights_only=False)
    model = saved["model"]
    assert error(models.logits(model), EXPECTED["w4a4_logits"]) < 1e-3
    assert model.generate(torch.ones(1, 3).long(), max_new_tokens=2).shape == (1, 5)
    model.save_pretrained(tmp_path)
    assert error(models.logits(fp4kit.load(tmp_path)), EXPECTED["logits"]) < 1e-5
    assert "Replaced 14 layers" in str(saved["patch_report"])
    assert type(saved["quantization_report"]) is fp4kit.QuantizationReport


@pytest.mark.parametrize(
    "path",
    [
        *("plugin.layers:MXFP4Linear", "plugin.experts:ExpertStack", "plugin.transform:Transform"),
        *("plugin.subclass:blank", "plugin.report:PatchReport", "plugin.hub.saving:_saving"),
        *("plugin.hub.quantizer:FP4Quantizer", "plugin.offline.report:LayerError"),
        *("plugin.decode.hooks:fast_decoding", "kernels.backend:PackedWeight"),
        *("checkpoints.scheme:StoredActivations", "plugin.vllm:register"),
        *("plugin.placeholder:WeightPlaceholder", "plugin.packed:PackedModule"),
        *("plugin.offline:quantize_model", "plugin.decode:optimize_decode"),
        "plugin.patch:patch_model",
    ],
)
def test_a_path_that_pickles_installs_or_programs_name_resolves(path):
    module, name = path.split(":")
    assert getattr(importlib.import_module(f"fp4kit.{module}"), name).__name__ == name


@pytest.mark.parametrize(
    "path",
    [
        *("plugin.plan:Step", "plugin.selection:Choice"),
        *("plugin.offline.stream:Batch", "checkpoints.transforms:Rule"),
        "kernels.triton.config:Config",
    ],
)
def test_a_renamed_class_answers_to_its_old_name(path):
    module, name = path.split(":")
    assert getattr(importlib.import_module(f"fp4kit.{module}"), name).__name__.endswith(name)


def test_a_back_ends_products_answer_to_their_old_names():
    weight, x, scale = any_weight("nvfp4", 2 * 32, 64), torch.randn(5, 64), torch.tensor(0.01)
    packed, backend = kernels.pack(weight), kernels.backend_for(x.device)
    ordered, routing = kernels.route(x, torch.ones(5, 1).long(), packed, 2)
    values, multipliers = round_activations(x, "nvfp4", scale)
    exact, rounded = (each @ weight.dequantize().T for each in (x, values.float() * multipliers))
    assert error(backend.rounded_linear(x, packed, None, scale), rounded) < 1e-5
    operands = (ordered, packed, None, routing, None)
    assert error(backend.grouped_linear(*operands), exact[:, 32:]) < 1e-5
    found = backend.rounded_grouped_linear(*operands, torch.stack([9 * scale, scale]))
    assert error(found, rounded[:, 32:]) < 1e-5


def test_every_call_that_worked_still_binds():
    current = interface.signatures()
    for name, old in json.loads((SAVED / "signatures.json").read_text()).items():
        assert name in current
        new = current[name] or []
        by_name = {parameter[0]: parameter for parameter in new}
        for place, (parameter, kind, default) in enumerate(old or ()):
            assert kind == "KEYWORD_ONLY" or kind in _OPTIONAL_KINDS or new[place][0] == parameter
            _, new_kind, new_default = by_name.pop(parameter)
            assert new_kind in (kind, "POSITIONAL_OR_KEYWORD"), (name, parameter)
            assert default in (None, new_default), (name, parameter)
        for parameter, kind, default in by_name.values():
            assert default is not None or kind in _OPTIONAL_KINDS, (name, parameter)


def test_every_flag_keeps_its_default_and_no_new_one_is_required():
    current = interface.flags()
    for command, old in json.loads((SAVED / "flags.json").read_text()).items():
        for flag, (is_required, default) in (current[command] | old).items():
            now_required, now_default = current[command][flag]
            assert is_required or now_default == default, (command, flag)
            assert not now_required or (flag in old and is_required), (command, flag)
