"""Attention for a serving engine, whose cache is one tensor of pages for each layer."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..cuda.compiler import Variant
from ..cuda.gpu import Gpu
from .attention import (
    _MOST_WHOLE_VALUES,
    _TILE_KEYS,
    Attention,
    Inputs,
    attend_variant,
    head_fields,
    launch_attend,
    launch_by_head,
)
from .launch import gpu_of


class Pool(NamedTuple):
    """A layer's cache, and where a decode step stands in it. None comes from the launch before."""

    data: Tensor  # [pages, kv heads, tokens in a page, key then value], with any outer strides
    table: Tensor  # int32 [sequences, most pages]: indices into `data`
    lengths: Tensor  # int32 [sequences], the new token included
    slots: Tensor  # int64 [sequences]: negative for padding, which stores nothing and gets zeros
    window: int | None = None

    def suits(self, heads: Attention, dtype: torch.dtype) -> bool:
        """Whether `attend_pooled` can read it."""
        data, kinds = self.data, [each.dtype for each in self[:4]]
        return (
            kinds == [dtype, torch.int32, torch.int32, torch.int64]
            and data.shape[1::2] == (heads.kv_heads, 2 * heads.size)
            and data.shape[2] % _TILE_KEYS == 0
            and heads.size <= _MOST_WHOLE_VALUES
            and all(each.stride(-1) == 1 for each in self[:4])
            and data.data_ptr() % 16 == 0
            and all(stride % 8 == 0 for stride in data.stride()[:3])
        )


def attend_pooled(
    qkv: Inputs, heads: Attention, positions: Tensor, pool: Pool, arrivals: Tensor
) -> Tensor:
    """As `attend`. No sequence may read a key that another stores in this launch."""
    data = pool.data
    output = data.new_empty(len(positions), heads.query_heads * heads.size)
    strides = {"page_stride": data.stride(0), "head_stride": data.stride(1)}
    fields = pool._asdict() | {"table_stride": pool.table.stride(0), "window": pool.window or 0}
    task = {"positions": positions, "output": output, "pool": fields | strides}
    variant = pooled_variant(gpu_of(data), heads, data)
    launch_attend(variant, head_fields(qkv, heads) | task, heads, arrivals)
    return output


def prepare_pooled(heads: Attention, pool: Pool) -> None:
    """Loads the kernel, so that a graph's capture need not."""
    from ..cuda import driver  # it needs cuda-bindings

    variant = pooled_variant(gpu_of(pool.data), heads, pool.data)
    driver.launcher(variant, pool.data.get_device(), (1, 1, 1), 1)


def pooled_variant(gpu: Gpu, heads: Attention, data: Tensor) -> Variant:
    layout = {"page_tokens": data.shape[2], "pool_key_stride": data.stride(2)}
    return attend_variant(gpu, data.dtype, heads, **layout)


def rotate_heads(qkv: Inputs, heads: Attention, positions: Tensor) -> None:
    """Norms and rotates the queries and keys in place, for the engine's own attention."""
    launch_by_head("rotate_heads", head_fields(qkv, heads) | {"positions": positions}, heads)
