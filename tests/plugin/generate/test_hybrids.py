"""Families with recurrent layers, latent attention, shared experts or shared keys."""

import copy
from contextlib import nullcontext

import models
import pytest
import torch
from decoding import (
    assert_alike,
    cache_of,
    compare,
    enliven,
    forced,
    lively,
    next_turn,
    prompts,
    quantized,
    step_errors,
    twins_of,
)
from families import DELTA_RULE, ROUTERS, SHAPES, shape

import fp4kit
from fp4kit.plugin.generate import hooks

pytestmark = pytest.mark.filterwarnings("error:fp4kit.*(decode|generate|a prompt)")


@pytest.mark.parametrize("name", SHAPES)
def test_each_family_matches_the_plain_model_in_fp4(name, optimize):
    compare(quantized(**shape(name)), optimize, steps=6)


@pytest.mark.parametrize("name", SHAPES)
def test_turns_go_on_from_a_cache_of_either_loop(name, optimize, any_device):
    """The first turn is padded, and ends past every window."""
    fast, plain = twins_of(lively(**shape(name)), optimize, any_device)
    eager = copy.deepcopy(plain).to(fast.device, fast.dtype)
    turns = [prompts(lengths, "cpu") for lengths in ([62, 3], [5, 5], [1, 1], [4, 4])]
    tokens = torch.randint(256, (2, 4))

    def chat(*speakers):
        inputs, cache = turns[0], None
        for model, more in zip(speakers, (*turns[1:], turns[0]), strict=True):
            yield (said := forced(model, inputs, tokens, past_key_values=cache))
            inputs, cache = next_turn(inputs, said, more), cache_of(said)

    engines = set()
    for found, wanted in zip(chat(fast, fast, eager, fast), chat(*[plain] * 4), strict=True):
        assert_alike(found, wanted)
        engines.add(hooks.engine_of(fast).fused)
    assert len(engines) == 1 and all(engines)


@pytest.mark.parametrize("name", ROUTERS)
def test_routers_choose_as_the_plain_model_does_but_for_near_ties(name, optimize):
    model = quantized(**shape(name, **ROUTERS[name]), dtype=torch.float16)
    compare(model, optimize, lengths=(9, 2, 5, 4), steps=8, quantile=0.8)


@pytest.mark.parametrize("dense", ["in_proj_a", "in_proj_qkv"])
def test_layers_that_are_left_dense_stay_fused(dense, optimize):
    compare(quantized(**shape("qwen3_5"), format={dense: None, "*": "nvfp4"}), optimize, steps=4)


@pytest.mark.parametrize("has_image", [False, True])
def test_a_multimodal_qwen_decodes_at_the_positions_after_its_image(
    has_image, optimize, any_device
):
    model = enliven(models.qwen3_5(**copy.deepcopy(DELTA_RULE)), torch.float32)
    fast, plain = twins_of(model, optimize, any_device)
    first, more, tokens = (
        prompts([30, 16], "cpu"),
        prompts([3, 3], "cpu"),
        torch.randint(256, (2, 5)),
    )
    first["mm_token_type_ids"] = torch.zeros_like(first["input_ids"])
    if has_image:  # of nine tokens, which take three positions
        first["input_ids"][:, -12:-3], first["mm_token_type_ids"][:, -12:-3] = 300, 1
        first["pixel_values"] = torch.randn(72, 48)
        first["image_grid_thw"] = torch.tensor([[1, 6, 6]] * 2)
    with pytest.warns(match="a prompt is not fused") if has_image else nullcontext():
        found, wanted = (forced(each, first, tokens) for each in (fast, plain))
    assert_alike(found, wanted)
    executor, inputs = hooks.engine_of(fast).fused, next_turn(first, found, more)
    pairs = ((fast, found), (plain, wanted))
    assert_alike(*(forced(m, inputs, tokens, past_key_values=cache_of(said)) for m, said in pairs))
    assert type(cache_of(found).layers[1]).__name__ == "PagedLayer"
    assert hooks.engine_of(fast).fused is executor


@pytest.mark.parametrize("has_image", [False, True])
def test_a_multimodal_gemma_4_decodes_in_the_fused_step(has_image, optimize, any_device):
    """It embeds a placeholder that no image replaces as padding."""
    settings = shape("gemma4_shared", use_bidirectional_attention="vision")
    del settings["family"], settings["tie_word_embeddings"]
    twins = twins_of(enliven(models.gemma4(**settings), torch.float32), optimize, any_device)
    inputs, tokens = prompts([30, 12], "cpu"), torch.tensor([[5, 200, 7]] * 2)
    ids = inputs["input_ids"].clamp_(max=199)
    inputs["mm_token_type_ids"] = torch.zeros_like(ids)
    if has_image:
        ids[:, -8:-4], inputs["mm_token_type_ids"][:, -8:-4] = 200, 1
        inputs["pixel_values"] = torch.rand(2, 16, 48)
        inputs["image_position_ids"] = torch.cartesian_prod(*[torch.arange(4)] * 2).repeat(2, 1, 1)
    with pytest.warns(match="a prompt is not fused") if has_image else nullcontext():
        found, wanted = (forced(model, inputs, tokens) for model in twins)
    assert_alike(found, wanted)
    assert type(cache_of(found).layers[1]).__name__ == "PagedLayer"


def test_a_loaded_qwen_with_fp8_attention_is_fused(optimize, tmp_path):
    """In the class and the mix of formats that NVIDIA publishes."""
    model = enliven(models.qwen3_5(**copy.deepcopy(DELTA_RULE)), torch.bfloat16)
    formats = {"in_proj_[ab]": None, "*_attn": "fp8", "layers.*.mlp": "nvfp4", "lm_head": "nvfp4"}
    fp4kit.patch_model(model, formats, method="nearest")
    model.save_pretrained(tmp_path)
    compare(copy.deepcopy(fp4kit.load(tmp_path)), optimize, steps=4)  # out of the mapped file


def test_embeddings_go_through_transformers_where_each_layer_needs_the_ids(optimize):
    model = optimize(lively(**shape("gemma4_shared"), dtype=torch.float16))
    # transformers finds the ids by comparing, so these must be its own products.
    embeddings = (model.get_input_embeddings().weight * 8)[None, 1:6].detach()
    with pytest.warns(UserWarning, match="prompt is not fused.*`inputs_embeds`"):
        model.generate(inputs_embeds=embeddings, max_new_tokens=3)


@pytest.mark.parametrize(
    ("name", "format"), [("gemma4", "nvfp4"), ("deepseek_v3", "nvfp4"), ("deepseek_v3", None)]
)
def test_what_a_step_has_copied_follows_a_write(name, format, optimize):
    """That is a layer's factor, or the matrices that latent attention takes apart."""
    formats = {"kv_b_proj": format, "*": "nvfp4"} if name == "deepseek_v3" else format
    model, other = (quantized(**shape(name), format=formats, dtype=torch.float16) for _ in "ab")
    inputs, tokens = prompts([9], "cpu"), torch.randint(256, (1, 3))
    forced(optimize(model), inputs, tokens)
    model.load_state_dict(other.state_dict())
    assert step_errors(*(forced(each, inputs, tokens) for each in (model, other))).max() < 0.01


def test_mamba_limits_a_prompts_time_steps(optimize, any_device):
    model = lively(**shape("nemotron_h"))
    model.model.layers[0].mixer.time_step_limit = (0.1, 0.5)
    inputs, tokens = prompts([9], "cpu"), torch.randint(256, (1, 1))
    assert_alike(*(forced(each, inputs, tokens) for each in twins_of(model, optimize, any_device)))


def test_experts_of_a_narrower_width_run_by_themselves(optimize):
    with pytest.warns(UserWarning, match="only partly fused.*layers.1.mixer"):
        compare(quantized(**shape("nemotron_h", moe_latent_size=32)), optimize, steps=3)


def test_positions_that_differ_between_the_axes_are_not_ignored(optimize, any_device):
    inputs, tokens = prompts([9], "cpu"), torch.randint(256, (1, 1))
    inputs["position_ids"] = torch.arange(9) * torch.tensor([1, 1, 2, 3])[:, None, None]
    twins = twins_of(lively(**shape("qwen3_5")), optimize, any_device)
    with pytest.warns(UserWarning, match="`position_ids`"):
        assert_alike(*(forced(model, inputs, tokens) for model in twins))


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("qwen3_5", "hidden_act", "gelu_pytorch_tanh"),
        ("nemotron_h", "mamba_hidden_act", "gelu"),
        ("gemma4_moe", "hidden_activation", "relu"),
        ("olmoe", "clip_qkv", 0.5),
    ],
)
def test_an_option_that_no_op_models_is_named(name, option, value, optimize):
    model = optimize(lively(**shape(name, **{option: value}), dtype=torch.bfloat16))
    with pytest.warns(UserWarning, match=f"not fused.*`{option}`"):
        model.generate(**prompts([4], model.device), max_new_tokens=1)
