"""Gemma 3: Gemma 2 with a norm on each query and key head, and a rope for each type of layer."""

from typing import Any

from ...runtime.ops import Op
from . import gemma2
from .family import Family
from .reader import Ends, Reader


def ops(read: Reader, layer: Any) -> list[Op]:
    attention = read.own(layer.self_attn)
    read.refuse("attn_logit_softcapping")  # which transformers reads and does not apply
    rope = read.rope(attention.layer_type)
    return gemma2.sandwich(read, layer, rope=rope, **read.head_norms(attention))


def ends(read: Reader) -> Ends:
    if read.is_multimodal:  # that class applies no cap
        read.refuse("final_logit_softcapping")
    return gemma2.ends(read)


FAMILY = Family(ops, norm_offset=1.0, ends=ends, in_vllm=True)
