"""GLM-4.5: plain attention with a partial rope, and DeepSeek's experts."""

from typing import Any

from ...runtime.ops import Op
from .family import Family
from .mixtures import sigmoid_mixture
from .reader import Reader


def ops(read: Reader, layer: Any) -> list[Op]:
    attention = read.own(layer.self_attn)
    norms = read.head_norms(attention) if attention.use_qk_norm else {}
    return [
        *read.attention(layer.input_layernorm, attention, **norms),
        *sigmoid_mixture(read, layer.post_attention_layernorm, layer.mlp),
    ]


FAMILY = Family(ops)
