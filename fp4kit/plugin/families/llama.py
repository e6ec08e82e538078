"""Llama, and the many models that share its code."""

from typing import Any

from ...runtime.ops import Op
from .family import Family
from .reader import Reader


def ops(read: Reader, layer: Any) -> list[Op]:
    return [
        *read.attention(layer.input_layernorm, layer.self_attn),
        *read.mlp(layer.post_attention_layernorm, layer.mlp),
    ]


FAMILY = Family(ops, rotates=True, in_vllm=True)
