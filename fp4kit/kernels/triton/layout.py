"""The order in which the Triton kernels want a weight's bytes.

    | codes | scales | a float32 multiplier for each row |

Codes are in AITER's tiles of 16 rows by 16 bytes, so that a lane's 32 values are one load and a
wave's lie together. Scales are in tiles of 16 rows by 128 columns. N and K are padded with zeros to
those. The multiplier is NVFP4's global scale, the row's largest MX scale, 1 for block FP8, or the
scale of a row that has only one.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...formats import (
    Format,
    QuantizedTensor,
    from_aiter_codes,
    get_format,
    numbers,
    quantized_tensor,
    to_aiter_codes,
)
from ..backend import PackedWeight
from ..limits import float16_binades

TILE_ROWS, TILE_COLUMNS = 16, 128


def padded_size(rows: int, columns: int) -> tuple[int, int]:
    return rows + -rows % TILE_ROWS, columns + -columns % TILE_COLUMNS


def _scale_bytes(format: Format, columns: int) -> int:
    return format.blocks(columns) * format.scale_dtype.itemsize if format.block_size else 0


def split(weight: PackedWeight) -> tuple[Tensor, Tensor | None, Tensor]:
    """Views of the codes and scales, each a row for a padded row's worth, and the multipliers."""
    format, (rows, columns) = get_format(weight.format), padded_size(weight.rows, weight.columns)
    sizes = (rows * format.code_bytes(columns), rows * _scale_bytes(format, columns))
    codes, scales, multipliers = weight.data.split([*sizes, 4 * weight.rows])
    if format.has_float_blocks:
        scales = scales.view(torch.float32)
    by_row = scales.view(rows, -1) if format.block_size else None
    return codes.view(rows, -1), by_row, multipliers.view(torch.float32)


def shuffle(weight: QuantizedTensor) -> tuple[Tensor, bool]:
    """The bytes, and whether they fit float16."""
    format, (rows, columns) = weight.spec, weight.shape
    height, width = padded_size(rows, columns)
    codes = weight.codes.view(torch.uint8)
    codes = pad(codes, (0, format.code_bytes(width - columns), 0, height - rows))
    parts = [to_aiter_codes(codes).flatten()]
    if format.block_size:
        scales = weight.scales.flatten().contiguous().view(torch.uint8).view(rows, -1)
        scales = pad(scales, (0, _scale_bytes(format, width) - scales.shape[1], 0, height - rows))
        tiled = (height // TILE_ROWS, TILE_ROWS, -1, _scale_bytes(format, TILE_COLUMNS))
        parts.append(scales.reshape(tiled).transpose(1, 2).flatten())
    multipliers, fits = _multipliers(weight)
    parts.append(multipliers.new_empty(rows).copy_(multipliers.flatten()).view(torch.uint8))
    return torch.cat(parts), fits


def _multipliers(weight: QuantizedTensor) -> tuple[Tensor, bool]:
    scales = weight.scales
    if weight.global_scale is not None:
        return weight.global_scale, True
    if scales.dtype == torch.float32:
        return scales.new_ones(1) if weight.spec.block_size else scales, True
    live = weight.live_blocks()
    largest = scales.where(live, 0).amax(1, keepdim=True)
    fits = bool((largest - scales).where(live, 0).max() <= float16_binades(weight.spec))
    return numbers.decode_scales(largest), fits


def unshuffle(weight: PackedWeight, rows: slice) -> QuantizedTensor:
    """A copy of some rows, from a multiple of 16 on."""
    format, count = get_format(weight.format), rows.stop - rows.start
    codes, scales, multipliers = split(weight)
    tiles = slice(rows.start, rows.stop + -rows.stop % TILE_ROWS)
    codes, multipliers = codes[tiles], multipliers[rows, None].clone()
    codes = from_aiter_codes(codes, (len(codes), codes.shape[1]))
    codes = codes[:count, : format.code_bytes(weight.columns)].contiguous().view(format.code_dtype)
    if scales is None:
        return quantized_tensor(codes, multipliers)
    scales = scales[tiles]
    shape = (len(scales) // TILE_ROWS, -1, TILE_ROWS, TILE_COLUMNS // format.block_size)
    scales = scales.view(shape).transpose(1, 2).reshape(scales.shape)
    scales = scales[:count, : format.blocks(weight.columns)].clone().view(format.scale_dtype)
    return quantized_tensor(codes, scales, multipliers if format.has_global_scale else None)
