"""Gemma 2: norms on both sides of each block, windows in some layers, and soft caps."""

from typing import Any

from ...kernels.step import Branch
from ...runtime.ops import Op
from .family import Family
from .reader import Ends, Reader


def ops(read: Reader, layer: Any) -> list[Op]:
    return sandwich(read, layer, cap=read.own(layer.self_attn).attn_logit_softcapping)


def sandwich(read: Reader, layer: Any, **extras: Any) -> list[Op]:
    read.refuse("use_bidirectional_attention")
    attention = layer.self_attn
    after = Branch(read.norm(layer.post_attention_layernorm))
    last = Branch(read.norm(layer.post_feedforward_layernorm))
    return [
        *read.attention(layer.input_layernorm, attention, read.window(attention), after, **extras),
        *read.mlp(layer.pre_feedforward_layernorm, layer.mlp, last),
    ]


def ends(read: Reader) -> Ends:
    return Ends(logit_cap=read.config.final_logit_softcapping)


FAMILY = Family(ops, norm_offset=1.0, ends=ends, in_vllm=True)
