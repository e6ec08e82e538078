"""Launches the kernels that sort tokens by expert and sum their results."""

import torch
from torch import Tensor

from ..memory import padded
from ..routing import Routing, table_length
from . import driver
from .arguments import pack
from .gpu import Gpu
from .heuristics import tokens_per_expert_block
from .kernel import COMBINE_THREADS, ROUTE_THREADS, combine_variant, route_variant

_CHUNK_VALUES = 8  # a thread moves 16 bytes at a time


def route(gpu: Gpu, x: Tensor, chosen: Tensor, experts: int) -> tuple[Tensor, Routing]:
    columns = x.shape[1]  # which FP8 allows to be any number
    x = padded(x, columns, _CHUNK_VALUES)
    (tokens, top_k), width = chosen.shape, x.shape[1]
    pairs, block = tokens * top_k, tokens_per_expert_block(gpu, tokens, top_k, experts)
    length = table_length(pairs, experts, block)
    ordered = x.new_empty(pairs, width)
    table, positions = (
        x.new_empty(shape, dtype=torch.int32) for shape in ((length, 4), chosen.shape)
    )
    argument = pack(
        "route",
        x=x,
        chosen=chosen,
        sorted=ordered,
        table=table,
        positions=positions,
        pairs=pairs,
        top_k=top_k,
        experts=experts,
        chunks=width // _CHUNK_VALUES,
        block_tokens=block,
        table_length=length,
    )
    # More blocks for each expert once a block's warps would have several rows each to copy.
    helpers = max(1, min(pairs // (8 * experts), 4 * gpu.sms // experts))
    launch = driver.launcher(
        route_variant(gpu.arch), x.get_device(), (experts, helpers, 1), ROUTE_THREADS
    )
    launch([argument], gpu.overlaps_launches)
    return _unpadded(ordered, columns), Routing(table, positions, experts)


def combine(gpu: Gpu, y: Tensor, routing: Routing, weights: Tensor) -> Tensor:
    columns = y.shape[1]
    y = padded(y, columns, _CHUNK_VALUES)
    sums = y.new_empty(len(weights), y.shape[1])
    combine_into(gpu, y, routing, weights, {"sums": sums})
    return _unpadded(sums, columns)


def _unpadded(matrix: Tensor, columns: int) -> Tensor:
    return matrix if matrix.shape[1] == columns else matrix[:, :columns].contiguous()


def combine_into(
    gpu: Gpu, y: Tensor, routing: Routing, weights: Tensor, total: dict[str, object]
) -> None:
    """`total` holds the fields of a Sum, in moe/sum.cuh."""
    (tokens, top_k), chunks = weights.shape, y.shape[1] // _CHUNK_VALUES
    grid = (tokens, -(-chunks // COMBINE_THREADS), 1)
    variant = combine_variant(gpu.arch, y.dtype, weights.dtype != y.dtype)
    launch = driver.launcher(variant, y.get_device(), grid, COMBINE_THREADS)
    operands = {"y": y, "positions": routing.positions, "weights": weights, "sum": total}
    argument = pack("combine", **operands, top_k=top_k, chunks=chunks)
    launch([argument], gpu.overlaps_launches)
