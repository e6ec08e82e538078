"""OLMo 2: a norm after each block and none before, and one over all queries and over all keys."""

from typing import Any

from ...kernels.step import Branch
from ...runtime.ops import Op
from .family import Family
from .reader import Reader


def ops(read: Reader, layer: Any, window: int | None = None, **extras: Any) -> list[Op]:
    attention = read.own(layer.self_attn)
    norms = read.norm(attention.q_norm), read.norm(attention.k_norm)
    after = Branch(read.norm(layer.post_attention_layernorm))
    return [
        *read.attention(None, attention, window, after, spanning_norms=norms, **extras),
        *read.mlp(None, layer.mlp, Branch(read.norm(layer.post_feedforward_layernorm))),
    ]


FAMILY = Family(ops)
