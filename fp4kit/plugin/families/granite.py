"""Granite: Llama with factors on the embedding, on each block and on the logits."""

from typing import Any

from ...kernels.step import Branch
from ...runtime.ops import Op
from .family import Family
from .reader import Ends, Reader


def ops(read: Reader, layer: Any) -> list[Op]:
    branch = Branch(factor=layer.residual_multiplier)
    return [
        *read.attention(layer.input_layernorm, layer.self_attn, branch=branch),
        *read.mlp(layer.post_attention_layernorm, layer.mlp, branch),
    ]


def ends(read: Reader) -> Ends:
    return Ends(read.decoder.embedding_multiplier, 1 / read.config.logits_scaling)


FAMILY = Family(ops, rotates=True, ends=ends, in_vllm=True)
