"""The fused step against the plain model, at every step of a forced sequence."""

import copy
import pickle
from contextlib import nullcontext
from types import MethodType

import models
import pytest
import torch
from decoding import cache_of, compare, enliven, forced, prompts, quantized, step_errors
from reference import error
from transformers import AttentionInterface, DynamicCache
from transformers.models.llama import modeling_llama

import fp4kit
from fp4kit.plugin.families import modules
from fp4kit.plugin.generate import hooks
from fp4kit.plugin.generate.fingerprint import Fingerprint
from fp4kit.plugin.layers.packed import PackedModule
from fp4kit.plugin.layers.transform import Transform
from fp4kit.plugin.patch.expanding import packed_weights
from fp4kit.runtime import References

pytestmark = pytest.mark.filterwarnings("error:fp4kit.*(decode|generate|a prompt)")

_SLIDING = {"use_sliding_window": True, "sliding_window": 19}
_THETA = {"rope_theta": 1e4}
_STRETCH = {**_THETA, "factor": 4.0, "original_max_position_embeddings": 16}
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_STRETCH}
_LONG = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [3.0] * 8, **_STRETCH}
_BOTH_KINDS = {"sliding_window": 19, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 20, **_BOTH_KINDS}
# With every expert chosen, no near-tie can make two right answers differ.
CASES = {
    "llama": ("llama", {"rope_parameters": _LLAMA3, "attention_bias": True, "mlp_bias": True}),
    "llama-tied": ("llama", {"tie_word_embeddings": True, "head_dim": 128}),
    "llama-dynamic": (
        "llama",
        {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, **_THETA}}
        | {"max_position_embeddings": 32},
    ),
    "llama-longrope": (
        "llama",
        {"rope_parameters": _LONG | {"original_max_position_embeddings": 32}},
    ),
    "mistral": ("mistral", {"sliding_window": 16, "intermediate_size": 128}),
    "qwen2": ("qwen2", {**_SLIDING, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 64, "rope_parameters": {"rope_type": "yarn", **_STRETCH}}),
    "qwen3_moe": ("qwen3_moe", {**_SLIDING, "num_experts": 2, "mlp_only_layers": [0]}),
    "gpt_oss": ("gpt_oss", {"num_local_experts": 2}),
    "ministral": ("ministral", {"head_dim": 16, **_BOTH_KINDS}),
    "mixtral": ("mixtral", {"num_local_experts": 2, "sliding_window": 19}),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0], **_SLIDING, **_BOTH_KINDS}),
    "granite": (
        "granite",
        {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logits_scaling": 5.0}
        | {"attention_multiplier": 0.4},
    ),
    "phi3": ("phi3", {"sliding_window": 19, "partial_rotary_factor": 0.75}),
    "gemma": ("gemma", {"head_dim": 32}),
    "gemma2": (
        "gemma2",
        {**_GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}
        | {"attn_implementation": "eager"},
    ),
    "gemma3": ("gemma3_text", _GEMMA | {"head_dim": 256, "query_pre_attn_scalar": 200}),
}


@pytest.mark.parametrize("case", CASES)
def test_each_family_matches_the_plain_model(case, optimize):
    family, settings = CASES[case]
    compare(quantized(family, **settings), optimize)


@pytest.mark.parametrize(
    ("family", "format", "settings"),
    [
        ("qwen3_moe", "nvfp4", {"num_experts": 8, "norm_topk_prob": True}),
        ("qwen3_moe", "mxfp4", {"num_experts": 8, "norm_topk_prob": False}),
        ("gpt_oss", {"experts": "mxfp4"}, {"num_local_experts": 8}),
    ],
)
def test_routers_choose_as_the_plain_model_does_but_for_near_ties(
    family, format, settings, optimize
):
    compare(quantized(family, format, **settings), optimize, steps=30, quantile=0.8)


@pytest.mark.parametrize(
    ("format", "dtype", "batch"),
    [
        ("mxfp4", torch.bfloat16, 1),
        ("nvfp4", torch.float16, 2),
        ({"v_proj": "mxfp4", "*": "nvfp4"}, torch.bfloat16, 3),
        ({"*": "nvfp4", "lm_head": "nvfp4"}, torch.bfloat16, 17),
        ("mxfp4", torch.bfloat16, 65),
        ("nvfp4", torch.bfloat16, 256),
        (None, torch.bfloat16, 5),
        (None, torch.float16, 20),
    ],
)
def test_formats_dtypes_and_batches(format, dtype, batch, optimize):
    model = quantized("llama", format, dtype, intermediate_size=192, tie_word_embeddings=True)
    compare(model, optimize, torch.randint(1, 20, [batch]).tolist(), steps=8)


@pytest.mark.parametrize(("family", "format"), [("llama", "mxfp8"), ("qwen3_moe", "fp8")])
def test_fp8_layers_are_fused_and_stay_packed(family, format, optimize):
    model = quantized(family, {"*": format, "lm_head": format}, **CASES[family][1])
    count = len(list(packed_weights(model)))
    compare(model, optimize, steps=8)
    assert len(list(packed_weights(model))) == count
    assert modules.linear(model.lm_head).part.format == format
    assert family == "llama" or modules.stacks(model.model.layers[1].mlp.experts)


def test_a_write_to_an_fp8_layers_state_dict_changes_the_fingerprint():
    model = quantized("llama", "fp8")
    fingerprint = Fingerprint(model, holds=True)
    assert fingerprint.matches(model)
    model.model.layers[0].mlp.down_proj.state_dict()["weight"].zero_()
    with pytest.warns(UserWarning, match="expanded an FP8 layer"):
        assert not fingerprint.matches(model)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("batch", [1, 70])
def test_rotated_layers_stay_fused(family, batch, optimize):
    model = quantized(family, **CASES[family][1])
    for layer in model.modules():
        if isinstance(layer, PackedModule):
            layer.input_transform = Transform(
                4 * fp4kit.random_orthogonal(16, layer.weight.shape[1])
            )
    compare(model, optimize, [5] * batch, steps=8)


def test_phi_computes_its_cache_anew_where_its_rope_changes(optimize):
    rope = _LONG | {"original_max_position_embeddings": 32}
    model = quantized("phi3", rope_parameters=rope, original_max_position_embeddings=32)
    plain = fp4kit.dequantize_model(copy.deepcopy(model).float())
    said = forced(optimize(model), prompts([21], "cpu"), torch.randint(256, (1, 20)))
    assert cache_of(said).get_seq_length() == 40
    for step in (11, 12, 19):  # transformers 5.17's own loop forgets all before step 12
        wanted = plain(said.sequences[:, : 21 + step].cpu()).logits[:, -1]
        assert error(said.logits[step], wanted) < 0.04


@pytest.mark.parametrize("has_image", [False, True])
def test_a_multimodal_class_is_fused_but_for_a_prompt_with_an_image(has_image, optimize):
    model, inputs = enliven(models.gemma3(**_GEMMA), torch.float16), prompts([30, 12], "cpu")
    inputs["token_type_ids"] = torch.zeros_like(inputs["input_ids"])
    if has_image:
        inputs["input_ids"][:, -8:-4], inputs["token_type_ids"][:, -8:-4] = 300, 1
        inputs["pixel_values"] = torch.randn(2, 3, 32, 32)
    tokens = torch.randint(256, (2, 9))
    wanted = forced(copy.deepcopy(model).float(), inputs, tokens)
    with pytest.warns(match="a prompt is not fused") if has_image else nullcontext():
        found = forced(optimize(model), inputs, tokens)
    assert step_errors(found, wanted).max() < 0.01
    assert type(cache_of(found).layers[1]).__name__ == "PagedLayer"


@pytest.mark.parametrize(
    ("case", "option", "value"),
    [
        ("gemma3", "attn_logit_softcapping", 5.0),
        ("gemma2", "use_bidirectional_attention", True),
        ("qwen2", "sliding_window", 200),
        ("llama", "is_causal", False),
    ],
)
def test_an_option_that_no_op_models_is_named(case, option, value, optimize):
    model = quantized(CASES[case][0], **CASES[case][1])
    setattr(model.config, option, value)
    with pytest.warns(UserWarning, match=f"not fused.*`{option}`"):
        optimize(model).generate(**prompts([4], model.device), max_new_tokens=1)


def test_a_long_call_grows_its_cache(optimize, monkeypatch):
    monkeypatch.setattr("fp4kit.plugin.generate.fused.steps.HEADROOM", 4)
    model = quantized("qwen2", **CASES["qwen2"][1])
    compare(model, optimize, lengths=(245, 100), steps=35)


@pytest.mark.parametrize("family", ["mistral", "gpt_oss"])
@pytest.mark.parametrize("knows_windows", [True, False])
def test_a_second_turn_goes_on_from_the_first_ones_cache(family, knows_windows, optimize):
    model = quantized(family, **CASES[family][1])
    first, second = prompts([30, 7], "cpu"), prompts([2, 9], "cpu")
    tokens = torch.randint(256, (2, 40))

    def chat(model):
        cache = DynamicCache(config=model.config if knows_windows else None)
        said = forced(model, first, tokens, past_key_values=cache)
        assert cache_of(said) is cache and cache.get_seq_length() == 30 + 39
        masks = (first["attention_mask"], torch.ones_like(tokens), second["attention_mask"])
        ids = torch.cat([said.sequences.cpu(), second["input_ids"]], 1)
        inputs = {"input_ids": ids, "attention_mask": torch.cat(masks, 1)}
        return forced(model, inputs, tokens[:, :6], past_key_values=cache)

    wanted = chat(fp4kit.dequantize_model(copy.deepcopy(model).float()))
    assert step_errors(chat(optimize(model)), wanted).max() < 0.05


@pytest.mark.parametrize(
    ("settings", "format", "apart"),
    [
        ({}, {"up_proj": "mxfp4", "*": "nvfp4"}, "gate_proj"),
        ({"hidden_act": "relu"}, "nvfp4", "mlp"),
    ],
)
def test_layers_that_cannot_share_a_launch_run_by_themselves(settings, format, apart, optimize):
    with pytest.warns(UserWarning, match=f"only partly fused.*{apart} "):
        compare(quantized("llama", format, **settings), optimize, steps=8)


def test_graphs_follow_new_weights(optimize):
    model, other = optimize(quantized("llama")), quantized("llama")
    inputs, tokens = prompts([9], "cpu"), torch.randint(256, (1, 5))
    before = forced(model, inputs, tokens)
    model.load_state_dict(other.state_dict())
    bare = forced(other, inputs, tokens)
    assert step_errors(before, bare).min() > 0.5
    assert step_errors(forced(model, inputs, tokens), bare).max() < 0.05


@pytest.mark.parametrize("change", ["setting", "weight", "storage", "hook", "rope"])
def test_a_change_between_two_calls_reaches_the_prompt_and_its_cache(change, optimize, monkeypatch):
    monkeypatch.setattr(References, "is_ready", lambda *_: True)  # as graphs are by then
    model = quantized("llama", **CASES["llama-dynamic"][1])
    fast, inputs, tokens = (
        optimize(copy.deepcopy(model)),
        prompts([9], "cpu"),
        torch.arange(3)[None],
    )
    before = forced(fast, inputs, tokens)
    for each in (fast, model):
        layer = each.model.layers[0]
        flipped = -layer.input_layernorm.weight.data
        if change == "setting":
            layer.self_attn.scaling = 2.0
        elif change == "weight":
            layer.input_layernorm.weight = torch.nn.Parameter(flipped)
        elif change == "storage":
            layer.input_layernorm.weight.data = flipped
        elif change == "hook":
            layer.mlp.register_forward_hook(lambda module, inputs, y: -3 * y)
        else:
            each.model.rotary_emb.attention_scaling = 2.5
    with pytest.warns(match="has a hook") if change == "hook" else nullcontext():
        found, wanted = (forced(each, inputs, tokens) for each in (fast, model))
    assert step_errors(found, wanted).max() < 0.06 < step_errors(found, before).min()
    assert cache_of(found).get_seq_length() == 11


def test_the_model_still_saves_copies_and_pickles(optimize, tmp_path):
    model, inputs = optimize(quantized("qwen3", intermediate_size=128)), prompts([9], "cpu")
    tokens = torch.randint(256, (1, 5))
    wanted = forced(model, inputs, tokens)
    model.save_pretrained(tmp_path)
    loaded = optimize(copy.deepcopy(fp4kit.load(tmp_path)))  # out of the mapped file
    for twin in (loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert step_errors(forced(twin, inputs, tokens), wanted).max() < 0.01
        assert hooks.engine_of(twin).fused
    fp4kit.dequantize_model(model).save_pretrained(tmp_path / "dense")
    assert step_errors(forced(model, inputs, tokens), wanted).max() < 0.05


@pytest.mark.parametrize("change", ["attention", "class", "method", "function"])
def test_replaced_code_is_not_fused_away(change, optimize, any_device, monkeypatch):
    model = quantized("llama").to(any_device)
    if change == "attention":
        AttentionInterface.register("doubling", lambda _, q, *a, **k: (2 * q.transpose(1, 2), None))
        model.set_attn_implementation("doubling")
    elif change == "class":
        monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: -x)
    elif change == "method":
        model.model.norm.forward = MethodType(lambda self, x: -x, model.model.norm)
    else:
        monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: 3 * x)
    inputs, tokens = prompts([20], "cpu"), torch.randint(256, (1, 6))
    wanted = forced(model, inputs, tokens)
    with pytest.warns(UserWarning, match="fused"):
        assert step_errors(forced(optimize(model), inputs, tokens), wanted).max() < 0.05
