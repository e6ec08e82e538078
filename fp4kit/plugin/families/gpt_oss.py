"""gpt-oss: attention sinks, a window in every other layer, and routed experts."""

from typing import Any

from ...runtime.ops import Op
from .family import Family
from .reader import Reader


def ops(read: Reader, layer: Any) -> list[Op]:
    attention = read.own(layer.self_attn)
    window, sinks = read.window(attention), read.vector(attention, "sinks")
    return [
        *read.attention(layer.input_layernorm, attention, window, sinks=sinks),
        *read.mixture(layer.post_attention_layernorm, layer.mlp, "router"),
    ]


FAMILY = Family(ops, rotates=True, in_vllm=True)
