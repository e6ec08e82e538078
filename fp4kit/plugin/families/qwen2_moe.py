"""Qwen2 with routed experts, and a shared one."""

from typing import Any

from ...runtime.ops import Op
from .family import Family
from .mixtures import softmax_mixture
from .reader import Reader


def ops(read: Reader, layer: Any) -> list[Op]:
    attention = layer.self_attn
    return [
        *read.attention(layer.input_layernorm, attention, window=read.window(attention)),
        *softmax_mixture(read, layer.post_attention_layernorm, layer.mlp),
    ]


FAMILY = Family(ops, rotates=True)
