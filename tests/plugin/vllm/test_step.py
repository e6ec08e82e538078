"""The fused step in vLLM's engine, through its references, against transformers' logits."""

import os
from unittest import mock

import models
import pytest
import torch
from vllm_engines import answers, engine, errors, import_vllm, messages, prompts

import fp4kit

pytestmark = pytest.mark.filterwarnings("ignore:fp4kit")
FUSED = f"Using the fused step of fp4kit {fp4kit.__version__}"
APART = "The fused step calls vLLM's modules for "
SWAPPED = "fp4kit swaps products but runs no fused step, because "
WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 64,
}
# What makes each family's options matter. Mixtral and gpt-oss are in test_experts.py.
SETTINGS = {
    "llama": {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True},
    "gemma": {},
    "gemma2": WINDOWS | {"attn_logit_softcapping": None, "query_pre_attn_scalar": 20},
    "gemma3_text": WINDOWS,
    "granite": {
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.5,
        "attention_multiplier": 0.3,
        "logits_scaling": 2.0,
    },
    "ministral": WINDOWS,
    "mistral": {"sliding_window": 8},
    "phi3": {"partial_rotary_factor": 0.5, "hidden_size": 128},
    "qwen2": WINDOWS | {"use_sliding_window": True},
    "qwen3": {"rope_parameters": YARN, "max_position_embeddings": 256},
    "qwen3_moe": {"mlp_only_layers": [0], "norm_topk_prob": False},
    "smollm3": {"no_rope_layers": [1, 0]},
}


def saved(folder, family, **changes):
    build = models.moe if family in models.MOE_FAMILIES else models.causal_lm
    model = build(family, head_dim=32, **SETTINGS.get(family, {}) | changes)
    with torch.no_grad():
        for parameter in model.parameters():  # so that norms, biases and positions matter
            parameter += 0.1 * torch.randn_like(parameter)
    fp4kit.patch_model(model, "nvfp4", method="nearest")
    model.save_pretrained(folder)
    return folder


def run(folder, settings=None, environment=None):
    """The largest error, the log, and the classes of vLLM's modules that ran."""
    ran = set()
    with (
        mock.patch.dict(os.environ, environment or {}),
        messages() as log,
        engine(folder, **settings or {}) as llm,
        torch.nn.modules.module.register_module_forward_pre_hook(
            lambda module, _: ran.add(type(module).__name__)
        ),
    ):
        found = answers(llm, prompts(3, 30), 3)
    return errors(folder, found).max().item(), log, " ".join(ran)


@pytest.mark.parametrize("family", SETTINGS)
def test_each_family_runs_our_ops_in_place_of_its_layers(one_rank, family, tmp_path):
    ((error, log, ran),) = one_rank(run, saved(tmp_path, family))
    assert FUSED in log and not any(line.startswith(APART) for line in log)
    assert "Attention" in ran.split() and "Layer" not in ran and "Linear" not in ran
    assert error < 1e-4


@pytest.mark.parametrize(
    ("family", "apart"),
    [("qwen3_moe", "o_proj, down_proj, experts"), ("phi3", "o_proj, gate_up_proj, down_proj")],
)
def test_layers_that_join_the_ranks_results_run_apart(two_ranks, family, apart, tmp_path):
    error, log, ran = two_ranks(run, saved(tmp_path, family))[0]
    assert FUSED in log and APART + apart in log and "Layer" not in ran
    assert error < 1e-4


def test_an_activation_that_no_kernel_has_runs_apart(one_rank, tmp_path):
    ((error, log, _),) = one_rank(run, saved(tmp_path, "llama", hidden_act="relu"))
    assert APART + "mlp" in log and error < 1e-4


def test_the_switch_keeps_the_swap(one_rank, tmp_path):
    ((error, log, ran),) = one_rank(run, saved(tmp_path, "llama"), {}, {"FP4KIT_VLLM_STEP": "0"})
    assert SWAPPED + "FP4KIT_VLLM_STEP is 0" in log and "LlamaDecoderLayer" in ran
    assert error < 1e-4


def test_a_model_that_differs_from_its_twin_keeps_the_swap(one_rank, tmp_path):
    """vLLM's class reads this option, and transformers' does not."""
    settings = {"hf_overrides": {"qk_norm": False}, "load_format": "dummy"}
    ((_, log, ran),) = one_rank(run, saved(tmp_path, "qwen3"), settings)
    cause = "vLLM's model has no model.layers.0.self_attn.q_norm"
    assert any(line.startswith(SWAPPED + cause) for line in log) and "Qwen3DecoderLayer" in ran


def refuses_what_it_does_not_know(folder):
    with engine(folder) as llm:
        from fp4kit.plugin.families import FAMILIES, Family, UnfusableError, llama
        from fp4kit.plugin.vllm.forward import Forward
        from fp4kit.runtime.ops import Attend

        (model,), config = llm.apply_model(lambda model: model), llm.llm_engine.vllm_config
        families = {
            "the op Attend": lambda read, layer: [*llama.ops(read, layer), Attend(None)],
            "has a `novelty`": lambda read, layer: read.attention(None, None, novelty=1),
            "features, not": lambda read, layer: read.attention(
                None, layer.self_attn, is_gated=True
            ),
            "no op reads its model.layers.0.mlp": lambda read, layer: read.attention(
                layer.input_layernorm, layer.self_attn
            ),
        }
        for cause, ops in families.items():
            with (
                mock.patch.dict(FAMILIES, llama=Family(ops)),
                pytest.raises(UnfusableError, match=cause),
            ):
                Forward(model, config)


def test_an_unknown_op_or_an_unread_weight_is_refused_by_name(one_rank, tmp_path):
    one_rank(refuses_what_it_does_not_know, saved(tmp_path, "llama"))


def choose(folder, cases):
    """For each case, the obstacle, and whether a GPU would get graphs without torch.compile."""
    import_vllm()
    from vllm.config import CompilationMode
    from vllm.engine.arg_utils import EngineArgs

    from fp4kit.plugin.vllm import hooks, obstacles

    found = []
    for settings in cases:
        config = EngineArgs(
            str(folder), skip_tokenizer_init=True, **settings
        ).create_engine_config()
        # As it stands when vLLM asks, before the CPU's own default.
        asked = settings.get("compilation_config", {}).get("mode")
        config.compilation_config.mode = asked and CompilationMode(asked)
        with mock.patch.object(hooks.current_platform, "is_cuda", return_value=True):
            found.append((obstacles.obstacle(config), config._maybe_enable_breakable_cudagraph()))
    return found


def test_torch_compile_stays_on_where_the_step_cannot_run(one_rank, tmp_path):
    folder = saved(tmp_path, "llama")
    draft = {"method": "draft_model", "model": str(folder), "num_speculative_tokens": 2}
    dynamic = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    cases = {
        None: {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
        "LoRA is on": {"enable_lora": True},
        "speculation by draft_model is on": {"speculative_config": draft},
        "pipeline parallelism is on": {"pipeline_parallel_size": 2},
        "weights are offloaded": {"cpu_offload_gb": 1},
        "torch.compile is on": {"compilation_config": {"mode": 3}},
        "it does not generate text": {"runner": "pooling"},
        "its rope changes with the length": {"hf_overrides": {"rope_parameters": dynamic}},
        "it has no FP4 layers that fp4kit runs here": {
            "hf_overrides": {"quantization_config": None}
        },
    }
    (found,) = one_rank(choose, folder, list(cases.values()))
    assert found == [(cause, cause is None) for cause in cases]
