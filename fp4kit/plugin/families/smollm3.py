"""SmolLM3: Qwen2 with no rope in some layers."""

from typing import Any

from ...runtime.ops import Op
from .family import Family
from .reader import Reader


def ops(read: Reader, layer: Any) -> list[Op]:
    attention = read.own(layer.self_attn)
    rope = read.rope() if attention.use_rope else None
    return [
        *read.attention(layer.input_layernorm, attention, read.window(attention), rope=rope),
        *read.mlp(layer.post_attention_layernorm, layer.mlp),
    ]


FAMILY = Family(ops, rotates=True, in_vllm=True)
