"""The first Gemma: Llama with GELU, and norms that add 1 to their weights."""

from typing import Any

from ...runtime.ops import Op
from . import llama
from .family import Family
from .reader import Reader


def ops(read: Reader, layer: Any) -> list[Op]:
    read.refuse("use_bidirectional_attention")
    return llama.ops(read, layer)


FAMILY = Family(ops, rotates=True, norm_offset=1.0, in_vllm=True)
