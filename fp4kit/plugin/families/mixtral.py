"""Mixtral: Mistral with routed experts."""

from typing import Any

from ...runtime.ops import Op
from .family import Family
from .reader import Reader


def ops(read: Reader, layer: Any) -> list[Op]:
    return [
        *read.attention(layer.input_layernorm, layer.self_attn, window=read.config.sliding_window),
        *read.mixture(layer.post_attention_layernorm, layer.mlp, "gate"),
    ]


FAMILY = Family(ops, rotates=True, in_vllm=True)
