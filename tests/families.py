"""Tiny shapes of the families with more than plain attention, in sizes that the kernels take."""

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
    "rope_parameters": _ROPE | {"mrope_section": [3, 3, 2]},
}
# With every expert chosen, no near-tie can make two right answers differ.
_QWEN_MOE = _WIDE | {"num_experts": 2, "shared_expert_intermediate_size": 128}
_TWO = {"num_experts_per_tok": 2}
SHAPES = {
    "qwen3_5": ("qwen3_5_text", DELTA_RULE),
    "qwen3_5_moe": ("qwen3_5_moe_text", DELTA_RULE | _QWEN_MOE | _TWO),
    "qwen3_next": (
        "qwen3_next",
        DELTA_RULE | _QWEN_MOE | _TWO | {"mlp_only_layers": [1], "rope_parameters": _ROPE},
    ),
}
RECURRENT = ["qwen3_5", "qwen3_next"]
# What makes a router choose among more experts.
ROUTERS = {
    "qwen3_5_moe": {"num_experts": 8},
    "qwen3_next": {"num_experts": 8, "norm_topk_prob": False},
}


def shape(name, **changes):
    """The arguments of `lively` or `quantized`."""
    family, settings = SHAPES[name]
    return copy.deepcopy({"family": family, **settings, **changes})
