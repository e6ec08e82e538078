import json

import models
import peft
import pytest
import samples
import torch
from reference import FORMATS, error
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import fp4kit

pytestmark = pytest.mark.filterwarnings("ignore:fp4kit")
MIXED = {"mlp": "mxfp4", "q_proj": None, "*": "nvfp4"}


def patched(model, *arguments):
    fp4kit.patch_model(model, *arguments)
    return model


def saved_config(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def assert_round_trip(model, folder, **options):
    wanted = models.logits(model)
    model.save_pretrained(folder, **options)
    assert torch.equal(models.logits(model), wanted)
    assert error(models.logits(fp4kit.load(folder)), wanted) < 1e-5


@pytest.mark.parametrize("format", [*FORMATS, MIXED], ids=str)
@pytest.mark.parametrize("family", models.MOE_FAMILIES)
def test_experts_come_back_whole(family, format, tmp_path):
    assert_round_trip(patched(models.moe(family), format), tmp_path, max_shard_size="50KB")


@pytest.mark.parametrize("build", [models.gpt2, models.t5])
def test_other_architectures_come_back_whole(build, tmp_path):
    assert_round_trip(patched(build(), "nvfp4"), tmp_path)


@pytest.mark.parametrize("arguments", [("nvfp4",), ("mxfp4",), (MIXED,), ("nvfp4", [])], ids=str)
@pytest.mark.parametrize("tied", [False, True])
def test_plain_transformers_loads_what_we_save(arguments, tied, tmp_path):
    model = models.causal_lm("qwen2", tie_word_embeddings=tied)
    assert_round_trip(patched(model, *arguments), tmp_path)
    plain, info = AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype=torch.bfloat16, output_loading_info=True
    )
    assert not info["missing_keys"] and not info["unexpected_keys"]
    assert not any(isinstance(module, fp4kit.FP4Linear) for module in plain.modules())
    assert error(models.logits(plain), models.logits(model)) < 0.015


def test_mixtrals_experts_keep_their_names_and_gate_and_up_share_a_scale(tmp_path):
    patched(models.moe("mixtral"), "nvfp4").save_pretrained(tmp_path)
    tensors, block = load_file(tmp_path / "model.safetensors"), "model.layers.1.block_sparse_moe"
    gate, up, other = (
        tensors[f"{block}.experts.{name}.weight_global_scale"] for name in ("0.w1", "0.w3", "1.w1")
    )
    assert gate == up != other
    assert f"{block}.gate" in saved_config(tmp_path)["ignore"]


def test_gpt_oss_keeps_its_layout(tmp_path):
    from transformers import Mxfp4Config

    fp4kit.load(samples.FOLDER / "gptoss-mxfp4").save_pretrained(tmp_path)
    found, wanted = (
        load_file(f / "model.safetensors") for f in (tmp_path, samples.FOLDER / "gptoss-mxfp4")
    )
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
    plain = AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=Mxfp4Config(dequantize=True)
    )
    assert samples.logit_error(plain, "gptoss-mxfp4") < 0.03


@pytest.mark.parametrize("build", [models.gpt2, lambda: models.moe("gpt_oss")])
def test_what_the_standard_cannot_say_makes_other_loaders_refuse(build, tmp_path):
    with pytest.warns(UserWarning, match="only fp4kit will load it"):
        patched(build(), "nvfp4").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="requires_fp4kit"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("name", "key"),
    [("ct-nvfp4-w4a4-llama", "input_global_scale"), ("modelopt-nvfp4-llama", "input_scale")],
)
def test_input_scales_are_kept_as_divisors(name, key, tmp_path):
    fp4kit.load(samples.FOLDER / name).save_pretrained(tmp_path)
    stored = load_file(samples.FOLDER / name / "model.safetensors")[
        f"{samples.Q_PROJ}.{key}"
    ].item()
    saved = load_file(tmp_path / "model.safetensors")[f"{samples.Q_PROJ}.input_global_scale"].item()
    assert saved == pytest.approx(1 / stored if key == "input_scale" else stored, rel=2e-7)
    assert saved_config(tmp_path)["config_groups"]["group_0"]["input_activations"]["num_bits"] == 4


def test_saved_transforms_mean_the_same_to_compressed_tensors(tmp_path):
    from compressed_tensors.transform import TransformConfig, apply_transform_config

    name = "ct-nvfp4a16-quip-llama"
    fp4kit.load(samples.FOLDER / name).save_pretrained(tmp_path)
    with samples.tensors_of(tmp_path) as tensors, samples.config_of(tmp_path) as config:
        transforms = TransformConfig.model_validate(config.pop("transform_config"))
        (key,) = (key for key in tensors if "_input." in key)
        matrix = tensors.pop(key)
    twin = fp4kit.dequantize_model(fp4kit.load(tmp_path, dtype="float32"))
    apply_transform_config(twin, transforms)
    twin.get_parameter(key).data.copy_(matrix)
    assert samples.logit_error(twin, name) < 1e-4


def test_a_save_replaces_the_model_in_a_folder_and_nothing_else(tmp_path):
    folder = samples.copy("modelopt-nvfp4-llama", tmp_path)
    samples.shard(folder)
    assert_round_trip(fp4kit.load(folder, dtype="float32"), folder)
    names = {path.name for path in folder.iterdir()}
    assert "expected.safetensors" in names
    assert not names & {"hf_quant_config.json", "model.safetensors.index.json"}


def test_a_failed_save_leaves_the_old_model(tmp_path, monkeypatch):
    folder = samples.copy("ct-nvfp4a16-llama", tmp_path)
    before = {path: path.read_bytes() for path in folder.iterdir()}

    def fail(*_, **__):
        raise OSError("No space left on device")

    monkeypatch.setattr("transformers.modeling_utils.safe_save_file", fail)
    with pytest.raises(OSError, match="No space"):
        patched(models.causal_lm(), "mxfp4").save_pretrained(folder)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_dequantized_model_saves_as_a_dense_one(tmp_path):
    model = fp4kit.dequantize_model(fp4kit.load(samples.FOLDER / "ct-nvfp4a16-qwen3moe"))
    model.save_pretrained(tmp_path)
    assert "quantization_config" not in (tmp_path / "config.json").read_text()
    plain = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert type(plain) is type(model) and torch.equal(models.logits(plain), models.logits(model))


def test_a_model_dequantized_under_an_adapter_saves_as_a_dense_one(tmp_path):
    base = fp4kit.load(samples.FOLDER / "ct-nvfp4a16-llama")
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"]))
    with pytest.raises(ValueError, match="inside an adapter"):
        base.save_pretrained(tmp_path)
    fp4kit.dequantize_model(model).merge_and_unload().save_pretrained(tmp_path)
    assert "quantization_config" not in (tmp_path / "config.json").read_text()


def test_a_multimodal_model_is_named_for_both_loaders(tmp_path):
    model = patched(models.llava(), {"language_model.*.mlp": "mxfp4", "*": "nvfp4"})
    assert_round_trip(model, tmp_path)
    fp4kit.load(tmp_path, dtype="bfloat16").save_pretrained(tmp_path / "half")
    plain = type(models.llava()).from_pretrained(tmp_path / "half")
    assert error(models.logits(plain), models.logits(model)) < 0.015
    with samples.config_of(tmp_path) as config:  # in transformers' spelling alone
        for group in config["config_groups"].values():
            group["targets"] = [name for name in group["targets"] if name.startswith("model.")]
    assert error(models.logits(fp4kit.load(tmp_path)), models.logits(model)) < 1e-5


def test_saved_tensors_load_as_a_state_dict(tmp_path):
    model, other = (patched(models.causal_lm(), "nvfp4") for _ in range(2))
    model.save_pretrained(tmp_path)
    other.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert error(models.logits(other), models.logits(model)) < 1e-5


def test_nvfp4_experts_come_with_a_warning_about_plain_transformers(tmp_path):
    with pytest.warns(UserWarning, match="plain transformers misreads"):
        patched(models.moe(), "nvfp4").save_pretrained(tmp_path)


@pytest.mark.parametrize("name", ["gpt-oss-marked", "gpt2-marked", "mixtral-mixed"])
def test_what_the_first_release_saved_still_loads(name):
    folder = samples.FOLDER.parent / "saved-by-0.1" / name
    wanted = load_file(folder / "expected.safetensors")["logits"]
    assert error(models.logits(fp4kit.load(folder)), wanted) < 1e-5
