"""Tiny shapes of fused families, in sizes that the kernels take."""

import copy

_WIDE = {"intermediate_size": 128, "moe_intermediate_size": 64}
_ROPE = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
DELTA_RULE = {
    "intermediate_size": 128,
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "attention_bias": True,
    "rms_norm_eps": 2e-3,  # or the norm blows up the rounding in a head that gives nearly 0
    "rope_parameters": _ROPE | {"mrope_section": [3, 3, 2]},
}
# With every expert chosen, no near-tie can make two right answers differ.
_QWEN_MOE = _WIDE | {"num_experts": 2, "shared_expert_intermediate_size": 128}
_TWO = {"num_experts_per_tok": 2}
_SIGMOID = _WIDE | _TWO | {"n_routed_experts": 2, "n_group": 1, "topk_group": 1}
_SIGMOID |= {"routed_scaling_factor": 1.7, "first_k_dense_replace": 1}
_LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 48,
}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}
_YARN |= {"original_max_position_embeddings": 32}
_WINDOW = {"sliding_window": 19, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA4 = (
    _WIDE | _WINDOW | {"head_dim": 32, "global_head_dim": 64, "vocab_size_per_layer_input": 256}
)
_GEMMA4 |= {"hidden_size_per_layer_input": 0, "tie_word_embeddings": False}
_KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
SHAPES = {
    "qwen3_5": ("qwen3_5_text", DELTA_RULE),
    "qwen3_5_moe": ("qwen3_5_moe_text", DELTA_RULE | _QWEN_MOE | _TWO),
    "qwen3_next": (
        "qwen3_next",
        DELTA_RULE | _QWEN_MOE | _TWO | {"mlp_only_layers": [1], "rope_parameters": _ROPE},
    ),
    "qwen2_moe": ("qwen2_moe", _QWEN_MOE | _WINDOW | {"use_sliding_window": True}),
    "glm4_moe_lite": (
        "glm4_moe_lite",
        _SIGMOID | _LATENT | {"q_lora_rank": 64, "attention_bias": True},
    ),
    "deepseek_v3": (
        "deepseek_v3",
        (_SIGMOID | _LATENT | {"q_lora_rank": None, "rope_interleave": False})
        | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.5}}
        | {"max_position_embeddings": 128, "n_shared_experts": 2},
    ),
    "glm4_moe": (
        "glm4_moe",
        _SIGMOID | {"head_dim": 32, "use_qk_norm": True, "attention_bias": True},
    ),
    "gemma4": (
        "gemma4_text",
        _GEMMA4 | _KEYS_AS_VALUES | {"global_head_dim": 512, "final_logit_softcapping": 3.0},
    ),
    "gemma4_moe": (
        "gemma4_text",
        _GEMMA4 | {"enable_moe_block": True, "num_experts": 2, "top_k_experts": 2},
    ),
    "gemma4_shared": (
        "gemma4_text",
        (_GEMMA4 | {"num_hidden_layers": 4, "layer_types": 2 * _WINDOW["layer_types"]})
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 64},
    ),
    "olmo2": ("olmo2", {"intermediate_size": 128, "attention_bias": True}),
    "olmo3": (
        "olmo3",
        (_WINDOW | {"intermediate_size": 128, "max_position_embeddings": 128})
        | {"rope_parameters": {"full_attention": _YARN, "sliding_attention": {"rope_theta": 50.0}}},
    ),
    "olmoe": ("olmoe", {"intermediate_size": 64, "num_experts": 2}),
    "nemotron_h": (
        "nemotron_h",
        (_SIGMOID | {"layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"]})
        | {"head_dim": 32, "moe_shared_expert_intermediate_size": 128, "num_hidden_layers": 4}
        | {"mamba_num_heads": 4, "mamba_head_dim": 32, "ssm_state_size": 16, "n_groups": 2}
        # transformers 5.17 holds a prompt's time steps above this, and not a decode step's.
        | {"time_step_min": 1e-9},
    ),
}
RECURRENT = ["qwen3_5", "qwen3_next", "nemotron_h"]
# What makes a router choose among more experts.
ROUTERS = {
    "qwen3_next": {"num_experts": 8, "norm_topk_prob": False},
    "deepseek_v3": {
        "n_routed_experts": 16,
        "n_group": 4,
        "topk_group": 2,
        "num_experts_per_tok": 4,
    },
    "glm4_moe": {"n_routed_experts": 8, "norm_topk_prob": False, "use_qk_norm": False},
    "gemma4_moe": {"num_experts": 8},
    "nemotron_h": {"n_routed_experts": 8},
}


def shape(name, **changes):
    """The arguments of `lively` or `quantized`."""
    family, settings = SHAPES[name]
    return copy.deepcopy({"family": family, **settings, **changes})
