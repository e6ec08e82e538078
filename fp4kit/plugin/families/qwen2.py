"""Qwen2: Llama with a window in some layers."""

from typing import Any

from ...runtime.ops import Op
from .family import Family
from .reader import Reader


def ops(read: Reader, layer: Any) -> list[Op]:
    attention = layer.self_attn
    return [
        *read.attention(layer.input_layernorm, attention, window=read.window(attention)),
        *read.mlp(layer.post_attention_layernorm, layer.mlp),
    ]


FAMILY = Family(ops, rotates=True, in_vllm=True)
