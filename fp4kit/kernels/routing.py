"""Sorts tokens by expert and sums their results, in plain torch: traceable and differentiable."""

from typing import NamedTuple

import torch
from torch import Tensor

# Positions of pairs that name no expert here. Index E is transformers' mark for another rank's.
ELSEWHERE, INVALID = -1, -2


class Routing(NamedTuple):
    """Pairs of a token and one of its experts, sorted by expert."""

    table: Tensor  # int32 [blocks, 4]: an expert, a first pair, a count that may be 0, padding
    positions: Tensor  # int32 [tokens, top k]: where each pair went
    experts: int


def table_length(pairs: int, experts: int, block: int) -> int:
    """Enough rows for any routing, in whole bands of the GEMM's grid."""
    most = (pairs + min(experts, pairs) * (block - 1)) // block
    return most if most <= 8 else -(-most // 8) * 8


def sort_by_expert(x: Tensor, chosen: Tensor, experts: int, block: int) -> tuple[Tensor, Routing]:
    flat = chosen.flatten().long()
    is_here = (flat >= 0) & (flat < experts)
    keys, order = flat.where(is_here, experts).sort(stable=True)
    positions = order.argsort().where(is_here, torch.where(flat == experts, ELSEWHERE, INVALID))

    starts = torch.searchsorted(keys, torch.arange(experts + 1, device=x.device))
    blocks = (starts.diff() + block - 1) // block
    ends = blocks.cumsum(0)
    row = torch.arange(table_length(len(flat), experts, block), device=x.device)
    expert = torch.searchsorted(ends, row, right=True).clamp(max=experts - 1)
    first = starts[expert] + (row - (ends - blocks)[expert]) * block
    count = (starts[expert + 1] - first).clamp(0, block)
    table = torch.stack([expert, first, count, count], 1).int()
    return x[order // chosen.shape[1]], Routing(table, positions.int().view(chosen.shape), experts)


def weighted_sum(y: Tensor, routing: Routing, weights: Tensor) -> Tensor:
    positions = routing.positions[..., None]
    dtype = torch.promote_types(y.dtype, torch.float32)
    parts = y[routing.positions.clamp(min=0)].where(positions >= 0, 0).to(dtype)
    parts = parts.masked_fill(positions == INVALID, torch.nan)
    return (parts * weights[..., None]).sum(1).to(y.dtype)


def owners(routing: Routing, pairs: int) -> Tensor:
    """Each sorted pair's expert. Those of no block get the index after the last."""
    counts, indices = routing.table[:, 2], torch.arange(pairs, device=routing.table.device)
    block = torch.searchsorted(counts.cumsum(0), indices, right=True)
    return torch.nn.functional.pad(routing.table[:, 0], (0, 1), value=routing.experts)[block]


def pair_scales(scales: Tensor | None, routing: Routing, pairs: int) -> Tensor | None:
    """From a number for each expert to one for each sorted pair, [pairs, 1]."""
    if scales is None:
        return None
    return scales[owners(routing, pairs).clamp_(max=routing.experts - 1), None]
