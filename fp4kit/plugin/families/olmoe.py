"""OLMoE: routed experts, and one norm over all queries and one over all keys."""

from typing import Any

from ...runtime.ops import Op
from .family import Family
from .reader import Reader


def ops(read: Reader, layer: Any) -> list[Op]:
    read.refuse("clip_qkv", "sliding_window")
    attention = read.own(layer.self_attn)
    norms = read.norm(attention.q_norm), read.norm(attention.k_norm)
    return [
        *read.attention(layer.input_layernorm, attention, spanning_norms=norms),
        *read.mixture(layer.post_attention_layernorm, layer.mlp, "gate"),
    ]


FAMILY = Family(ops, rotates=True)
