"""How packed layouts hold block FP8's scales, where an FP8Tensor has a copy for each row.

Of each run of 8 rows, the even ones are a group with one row of scales, and the odd ones another.
They are apart because experts interleave their gate and up rows.

    row     0 1 2 3 4 5 6 7 8 9 ...
    group   0 1 0 1 0 1 0 1 2 3 ...

In every other format, each row is a group of its own.
"""

import torch
from torch import Tensor

from .numbers import RUN_ROWS, Format
from .tensor import QuantizedTensor


def count(format: Format, rows: int) -> int:
    return 2 * -(-rows // RUN_ROWS) if format.has_float_blocks else rows


def shared_scales(weight: QuantizedTensor) -> Tensor:
    """A row for each group. Refuses a weight whose groups do not share their scales."""
    format, rows, scales = weight.spec, weight.shape[0], weight.scales
    if not format.has_float_blocks:
        return scales
    groups = torch.arange(count(format, rows), device=weight.device)
    shared = scales[(groups // 2 * RUN_ROWS + groups % 2).clamp_(max=rows - 1)]
    differs = spread(format, shared, slice(0, rows)).view(torch.int32) != scales.view(torch.int32)
    if not scales.is_meta and differs.any():
        row = int(differs.any(1).nonzero()[0])
        raise ValueError(
            f"rows {row - row % RUN_ROWS + row % 2} and {row} have different scales, but packed "
            f"{format.name} holds one for the even and one for the odd rows of each {RUN_ROWS}. "
            f"Cut and join such weights at multiples of {RUN_ROWS} rows, or dequantize this one."
        )
    return shared


def spread(format: Format, shared: Tensor, rows: slice) -> Tensor:
    """The scales of these rows, from those of the groups."""
    if not format.has_float_blocks:
        return shared[rows]
    row = torch.arange(rows.start, rows.stop, device=shared.device)
    return shared[row // RUN_ROWS * 2 + row % 2]
