"""Multi-head latent attention (MLA), with the keys' and values' projection absorbed.

Each head's query is carried into the latent space, where all heads share one key a token, and its
result is carried back out.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..cuda.arguments import pack
from ..cuda.compiler import Variant
from ..cuda.kernel import ACTIVATIONS
from .attention import (
    HEAD_SIZES,
    Attention,
    Rope,
    Sequences,
    attend_stored,
    new_task,
    prompt_variant,
)
from .launch import gpu_of, launch
from .residual import Norm

_THREADS = 128
_MOST_ROTATED = 64
_MOST_TOKENS = 32  # beyond which cuBLAS is faster than per_head.cu


class Latent(NamedTuple):
    """A query head has its plain features, then those that the rope rotates."""

    to_latent: Tensor  # [heads, rank, plain features]
    to_values: Tensor  # [heads, value size, rank]
    norm: Norm  # of the latent
    rope: Rope
    is_interleaved: bool  # whether the rope's pairs come as neighbours. They are stored apart.
    scaling: float

    @property
    def heads(self) -> Attention:
        """What it comes to in the latent space."""
        heads, rank, _ = self.to_latent.shape
        size = rank + 2 * len(self.rope.frequencies)
        return Attention(heads, 1, size, self.scaling, self.rope, None, self.norm, latent_size=rank)

    @property
    def has_kernels(self) -> bool:
        (_, rank, plain), rotated = self.to_latent.shape, 2 * len(self.rope.frequencies)
        are_whole = rank % 32 == plain % 32 == rotated % 16 == self.to_values.shape[1] % 16 == 0
        return are_whole and rank in HEAD_SIZES and plain <= 512 and rotated <= _MOST_ROTATED


def attend_latent(
    queries: Tensor, keys: Tensor, latent: Latent, at: Sequences, layer: int, is_decode: bool
) -> Tensor:
    """`keys` are each token's latent and rotary key, before their norm and rope."""
    heads, (count, rank, plain_size) = latent.heads, latent.to_latent.shape
    plain, rotary = queries.unflatten(1, (count, -1)).tensor_split([plain_size], 2)
    absorbed = queries.new_empty(len(queries), count, heads.size)
    _per_head(plain, latent.to_latent, absorbed[..., :rank])

    sums, task = new_task((absorbed.flatten(1), keys, keys), heads, at, layer)
    rotary_fields = {"data": rotary, "stride": rotary.stride(0)}
    extras = {"head_stride": rotary.stride(1), "is_interleaved": latent.is_interleaved}
    argument = pack("store_latent", task=task, rotary=rotary_fields, **extras)
    variant = prompt_variant("store_latent", gpu_of(sums).arch, sums.dtype, heads)
    launch(variant, sums, (len(sums), 2, 1), _THREADS, argument)
    attend_stored(sums, task, heads, is_decode)

    results = sums.new_empty(len(sums), *latent.to_values.shape[:2])
    _per_head(sums.unflatten(1, (count, -1)), latent.to_values, results)
    return results.flatten(1)


def per_head_variant(arch: str, dtype: torch.dtype, columns: int) -> Variant:
    return Variant.of(
        "per_head", arch, activation=ACTIVATIONS[dtype], columns=columns, threads=_THREADS
    )


def _per_head(x: Tensor, weights: Tensor, y: Tensor) -> None:
    """y [tokens, heads, N] = x [tokens, heads, K] times each head's weights [N, K]."""
    heads, rows, columns = weights.shape
    if len(x) > _MOST_TOKENS:
        y.copy_(torch.bmm(x.transpose(0, 1), weights.mT).transpose(0, 1))
        return
    operands = {
        name: {"data": each, "token_stride": each.stride(0), "head_stride": each.stride(1)}
        for name, each in (("x", x), ("y", y))
    }
    argument = pack("per_head", **operands, weights=weights, tokens=len(x), rows=rows)
    variant = per_head_variant(gpu_of(x).arch, x.dtype, columns)
    launch(variant, x, (-(-rows // (_THREADS // 2)), heads, 1), _THREADS, argument)
