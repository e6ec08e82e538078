"""OLMo 3: OLMo 2 with a window in most layers, and a rope for each type of layer."""

from typing import Any

from ...runtime.ops import Op
from . import olmo2
from .family import Family
from .reader import Reader


def ops(read: Reader, layer: Any) -> list[Op]:
    attention = read.own(layer.self_attn)
    return olmo2.ops(read, layer, read.window(attention), rope=read.rope(attention.attention_type))


FAMILY = Family(ops)
