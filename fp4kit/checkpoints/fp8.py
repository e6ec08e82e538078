"""FP8 scales as checkpoints hold them: one for the tensor, for each row, or for each block."""

import math

import torch
from torch import Tensor

from ..formats import BLOCK_FP8, FP8, MXFP8, Format, FP8Tensor, QuantizedTensor, numbers

BLOCK = (BLOCK_FP8.block_size, BLOCK_FP8.block_size)
Extent = tuple[int, int]


def scale_grid(shape: tuple[int, ...]) -> Extent:
    return (shape[0], math.prod(shape[1:])) if shape else (1, 1)


def covered(shape: tuple[int, ...], grid: Extent, block: Extent | None = None) -> Extent:
    """The rows and columns under each scale. `block` is what the config says, if it does."""
    (rows, columns), (down, across) = shape, grid
    if block is None and down not in (1, rows):
        return BLOCK
    return block or (rows // down, columns // across)


def packed_format(across: int, width: int, are_exponents: bool) -> Format | None:
    """The one that can hold so many scales a row, each over `width` columns, if any."""
    if are_exponents and width == MXFP8.block_size:
        return MXFP8
    return FP8 if across == 1 else BLOCK_FP8 if width == BLOCK_FP8.block_size else None


def read_weight(codes: Tensor, scales: Tensor, block: Extent | None = None) -> FP8Tensor:
    """Gives each row its own copy of its scales."""
    grid = scale_grid(tuple(scales.shape))
    height, width = covered(tuple(codes.shape), grid, block)
    are_exponents = scales.element_size() == 1
    if are_exponents:
        scales = scales.view(torch.uint8)
    format = packed_format(grid[1], width, are_exponents)
    if not (format and format.has_exponent_scales):
        scales = numbers.decode_scales(scales)
    return FP8Tensor(codes, scales.view(grid).repeat_interleave(height, 0)[: len(codes)])


def stored_scales(weight: QuantizedTensor, has_input_scale: bool) -> tuple[str, Tensor]:
    """compressed-tensors' strategy, and the scales in it.

    Engines pair one input scale with one weight scale, and each token's own with each row's.
    """
    scales = weight.scales
    if weight.spec.has_row_scales:
        is_shared = has_input_scale and bool((scales == scales[0]).all())
        return ("tensor", scales[0]) if is_shared else ("channel", scales)
    if weight.spec.has_float_blocks:
        first = scales[:: BLOCK[0]]
        if first.repeat_interleave(BLOCK[0], 0)[: len(scales)].equal(scales):
            return "block", first
    return "group", scales
