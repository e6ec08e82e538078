"""What fp4kit saves of the families with the most layers of their own runs in vLLM's engine."""

import contextlib
import os

import models
import pytest
import torch
import transformers
from ranks import Ranks
from vllm_engines import (
    QWEN,
    answers,
    engine,
    errors,
    import_image_processors,
    is_fused,
    prompts,
)

import fp4kit

pytestmark = pytest.mark.filterwarnings("ignore:fp4kit")
GEMMA = {
    "layer_types": ["sliding_attention", "full_attention"],
    "head_dim": 32,
    "global_head_dim": 64,
    "sliding_window": 8,
    "vocab_size_per_layer_input": 256,
    "pad_token_id": 0,
}


def qwen3_5():
    return models.causal_lm("qwen3_5_text", **QWEN)


def qwen3_5_moe():
    sizes = {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 64}
    return models.causal_lm(
        "qwen3_5_moe_text", num_experts=4, num_experts_per_tok=2, **sizes, **QWEN
    )


def qwen3_5_with_vision():
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    config = transformers.Qwen3_5Config(
        text_config=qwen3_5().config.to_dict(), vision_config=vision | {"out_hidden_size": 64}
    )
    return transformers.Qwen3_5ForConditionalGeneration(config).eval()


def gemma4():
    """As E2B and E4B: an input for each layer, and last layers that read others' caches."""
    kinds = {"layer_types": 2 * GEMMA["layer_types"], "num_hidden_layers": 4}
    extras = {"hidden_size_per_layer_input": 16, "num_kv_shared_layers": 2}
    return models.causal_lm("gemma4_text", **GEMMA | kinds | extras)


def gemma4_moe():
    """As 26B-A4B: experts with GELU, and global layers whose keys are their values."""
    sizes = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
    shared = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    return models.causal_lm(
        "gemma4_text",
        hidden_size_per_layer_input=0,
        enable_moe_block=True,
        **sizes | shared | GEMMA,
    )


def gemma4_with_vision():
    vision = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "head_dim": 16}
    vision |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 16}
    config = transformers.Gemma4Config(
        text_config=gemma4_moe().config.to_dict(), vision_config=vision
    )
    return transformers.Gemma4ForConditionalGeneration(config).eval()


def largest_error(folder, takes_the_step=False):
    import_image_processors()
    with engine(folder, enable_prefix_caching=False, language_model_only=True) as llm:
        assert is_fused(llm) == takes_the_step
        return errors(folder, answers(llm, prompts(3, 30), 3)).max().item()


def saved(build, folder):
    model = build()
    with torch.no_grad():
        for parameter in model.parameters():  # so that norms and experts matter too
            parameter += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder / "dense")
    fp4kit.load(folder / "dense", "nvfp4").save_pretrained(folder / "fp4")
    return folder / "fp4"


@pytest.mark.parametrize("build", [qwen3_5_moe, qwen3_5_with_vision, gemma4, gemma4_with_vision])
def test_with_the_plugin(one_rank, build, tmp_path):
    assert max(one_rank(largest_error, saved(build, tmp_path), build is qwen3_5_with_vision)) < 1e-4


def test_qwen3_5_takes_the_step_on_two_ranks(two_ranks, tmp_path):
    assert max(two_ranks(largest_error, saved(qwen3_5, tmp_path), True)) < 1e-4


def obstacle_with_images(folder):
    import_image_processors()
    from vllm.config import ModelConfig

    from fp4kit.plugin.vllm import obstacles

    return obstacles._in_model(ModelConfig(str(folder), skip_tokenizer_init=True))


def test_a_model_that_takes_images_keeps_the_swap(one_rank, tmp_path):
    """Their positions differ between the rope's axes, of which the step reads one."""
    (cause,) = one_rank(obstacle_with_images, saved(qwen3_5_with_vision, tmp_path))
    assert "--language-model-only" in cause


def largest_error_alone(folder):
    os.environ["FP4KIT_VLLM"] = "0"  # here, as a rank is forked from a server with the old value
    return largest_error(folder)


def test_without_the_plugin(tmp_path):
    """vLLM's own FP4 experts need a GPU."""
    with contextlib.closing(Ranks(1)) as rank:
        for build in (qwen3_5_with_vision, gemma4):
            assert max(rank(largest_error_alone, saved(build, tmp_path / build.__name__))) < 1e-4
