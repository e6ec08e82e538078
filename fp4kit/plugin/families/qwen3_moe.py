"""Qwen3 with routed experts in most layers."""

from typing import Any

from ...runtime.ops import Op
from .family import Family
from .qwen3 import attention_ops
from .reader import Reader


def ops(read: Reader, layer: Any) -> list[Op]:
    norm, mlp = layer.post_attention_layernorm, layer.mlp
    feed_forward = (
        read.mixture(norm, mlp, "gate") if hasattr(mlp, "experts") else read.mlp(norm, mlp)
    )
    return [*attention_ops(read, layer), *feed_forward]


FAMILY = Family(ops, rotates=True, in_vllm=True)
