"""Each private name that fp4kit uses still does its job in transformers and accelerate."""

import copy
import sys
import warnings

import accelerate
import models
import peft
import pytest
import torch
from torch import nn
from transformers.quantizers import AutoQuantizationConfig

import fp4kit
from fp4kit.plugin.hub import private
from fp4kit.plugin.layers import dense_experts, hooks

EXPERTS = "model.layers.0.mlp.experts"
STORED_GATE = "model.layers.0.block_sparse_moe.experts.0.w1.weight"


@pytest.fixture
def model():
    return models.causal_lm(num_hidden_layers=1, tie_word_embeddings=True)


@pytest.fixture
def mixtral():
    return models.moe("mixtral", num_hidden_layers=1)


def test_a_mark_keeps_initialization_away(model):
    mlp = model.model.layers[0].mlp
    for module in model.modules():
        for each in (module, *module.parameters(recurse=False)):
            vars(each).pop("_is_hf_initialized", None)
    for layer in (mlp.gate_proj, mlp.up_proj, mlp.down_proj):
        layer.weight.data.fill_(7)
    hooks.mark_initialized(mlp.gate_proj)
    hooks.mark_initialized(mlp.up_proj.weight)
    model.init_weights()
    assert [
        each.weight.eq(7).all().item() for each in mlp.children() if hasattr(each, "weight")
    ] == [*(True, True, False)]


def test_forgotten_ties_are_not_tied_again(model):
    assert "lm_head.weight" not in private.without_tied(model, model.state_dict())
    head = model.lm_head.weight = nn.Parameter(torch.zeros(256, 64))
    assert not hooks.forget_ties(model, "model.norm.weight")
    assert hooks.forget_ties(model, "lm_head.weight")
    for recompute in (False, True):
        model.tie_weights(recompute_mapping=recompute)
        assert model.lm_head.weight is head


def test_experts_have_their_flags_and_their_gate(mixtral):
    experts, y = mixtral.get_submodule(EXPERTS), torch.randn(3, 8)
    assert dense_experts.is_dense_experts(experts)
    assert torch.equal(hooks.apply_gate(experts, y), nn.functional.silu(y[:, :4]) * y[:, 4:])


def test_kept_experts_skip_the_index_after_their_last(mixtral):
    whole, x, shares = mixtral.get_submodule(EXPERTS), torch.randn(3, 64), torch.ones(3, 2)
    chosen = torch.tensor([[0, 2], [2, 1], [1, 0]])
    shares[chosen == 2] = 0
    part = copy.deepcopy(whole)
    before = set(vars(part))
    private.keep_experts(part, slice(0, 2))
    assert not private._HAS_EXPERT_AXIS or set(vars(part)) == before
    assert torch.allclose(part(x, chosen, shares), whole(x, chosen, shares), atol=1e-5)


def test_the_plans_of_parallelism(model):
    moe = models.moe(num_hidden_layers=1)
    assert hooks.has_expert_plan(moe) and not hooks.has_expert_plan(model)
    settings = model.config.distributed_config = private.distributed_config(moe.config, "auto", 2)
    assert settings.tp_size == 2
    assert private.parallel_plan(model)["model.layers.*.mlp.down_proj"] == "rowwise"

    rule = "model.layers.*.mlp.experts.down_proj"
    assert rule in moe._ep_plan
    fp4kit.patch_model(moe, {"experts": "nvfp4"}, method="nearest")
    private.forget_rules_of_our_experts(moe)
    assert rule not in moe._ep_plan and hooks.has_expert_plan(moe)


def test_an_adapter_is_noticed(model):
    assert not hooks.has_adapter(model)
    model.add_adapter(peft.LoraConfig())
    assert hooks.has_adapter(model)


def test_a_device_hook_is_named_and_moved():
    old, new = nn.Identity(), nn.Identity()
    accelerate.hooks.add_hook_to_module(old, accelerate.hooks.AlignDevicesHook("meta"))
    assert vars(old).keys() - vars(new).keys() == set(hooks.DEVICE_HOOK_ATTRIBUTES)
    hooks.move_device_hook(old, new)
    assert new(torch.ones(1)).is_meta and not old(torch.ones(1)).is_meta


def test_keys_are_renamed_as_the_loader_does(mixtral):
    names = private.KeyNames.of_family(mixtral)
    assert names.rename(STORED_GATE) == (f"{EXPERTS}.gate_up_proj", True)
    assert names.rename("model.norm.weight") == ("model.norm.weight", False)


def test_tensors_get_the_familys_names_whatever_they_were_loaded_from(mixtral, tmp_path):
    mixtral.save_pretrained(tmp_path, save_original_format=False)
    loaded = type(mixtral).from_pretrained(tmp_path)
    assert STORED_GATE in private.as_stored(loaded, loaded.state_dict())


def test_a_models_own_class_builds_it_in_a_dtype(model):
    assert private.constructor(type(model), {})(model.config, dtype=torch.half).dtype == torch.half


def test_a_family_lists_the_tensors_that_it_passes_over():
    model = models.t5()
    key = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"
    assert private.is_ignorable(model, key) and not private.is_ignorable(model, "spare")


def test_generation_settings_are_taken_from_an_old_config(tmp_path):
    (tmp_path / "config.json").write_text('{"num_beams": 3, "hidden_size": 64}')
    found = private.generation_settings_in(tmp_path, "config.json").to_diff_dict()
    assert found["num_beams"] == 3 and "hidden_size" not in found


def test_some_layers_are_planned_in_float32():
    model, layer = models.t5(), "encoder.block.0.layer.1.DenseReluDense"
    found = [private.planned_dtype(model, f"{layer}.{w}.weight", torch.half) for w in ("wi", "wo")]
    assert found == [torch.half, torch.float32]


def test_the_review_sees_the_loaders_findings(model, tmp_path):
    seen = []

    class Reviewed(type(model)):
        def __init__(self, config):
            super().__init__(config)
            private.review_loading(self, seen.append)

    state = model.state_dict()
    state["spare"] = state.pop("model.norm.weight")
    model.save_pretrained(tmp_path, state_dict=state)
    Reviewed.from_pretrained(tmp_path)
    (info,) = seen
    found = info.missing_keys, info.unexpected_keys, set(info.mismatched_keys)
    assert found == ({"model.norm.weight"}, {"spare"}, set())


def test_the_table_of_config_classes_is_the_one_in_use(monkeypatch):
    monkeypatch.setitem(private.config_classes(), "awq", fp4kit.FP4Config)
    assert type(AutoQuantizationConfig.from_dict({"quant_method": "awq"})) is fp4kit.FP4Config


@pytest.mark.parametrize(("step", "count"), [(-1, 0), (0, 0), (1, 1)])
def test_a_newer_transformers_gets_one_warning(model, step, count, monkeypatch):
    major, minor = hooks.NEWEST_TESTED
    version = f"{major}.{minor + step}.77.dev0"
    monkeypatch.setattr(sys.modules["transformers"], "__version__", version)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for part in ("q_proj", "k_proj"):
            fp4kit.patch_model(model, {part: "nvfp4"}, method="nearest")
    assert sum(version in str(each.message) for each in caught) == count
