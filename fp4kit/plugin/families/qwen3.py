"""Qwen3: Qwen2 with an RMS norm on each query and key head."""

from typing import Any

from ...runtime.ops import Op
from .family import Family
from .reader import Reader


def ops(read: Reader, layer: Any) -> list[Op]:
    return [*attention_ops(read, layer), *read.mlp(layer.post_attention_layernorm, layer.mlp)]


def attention_ops(read: Reader, layer: Any) -> list[Op]:
    attention = read.own(layer.self_attn)
    norms = read.head_norms(attention)
    return read.attention(layer.input_layernorm, attention, read.window(attention), **norms)


FAMILY = Family(ops, rotates=True, in_vllm=True)
