"""The order in which the Triton kernels want a weight's bytes.

    | codes | scales | a float32 multiplier for each row |

Codes are in AITER's tiles of 16 rows by 16 bytes, so that a lane's 32 values are one load and a
wave's lie together. Scales are in tiles of 16 rows by 128 columns. N and K are padded with zeros to
those. The multiplier is NVFP4's global scale, the row's largest MX scale, 1 for block FP8, or the
scale of a row that has only one. A tile of block FP8 has four scales, one for each group of rows.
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
    row_groups,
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
    """Views of the codes and scales, by padded rows and their groups, and the multipliers."""
    format, (rows, columns) = get_format(weight.format), padded_size(weight.rows, weight.columns)
    groups = row_groups.count(format, rows)
    sizes = (rows * format.code_bytes(columns), groups * _scale_bytes(format, columns))
    codes, scales, multipliers = weight.data.split([*sizes, 4 * weight.rows])
    if format.has_float_blocks:
        scales = scales.view(torch.float32)
    by_group = scales.view(groups, -1) if format.block_size else None
    return codes.view(rows, -1), by_group, multipliers.view(torch.float32)


def shuffle(weight: QuantizedTensor) -> tuple[Tensor, bool]:
    """The bytes, and whether they fit float16."""
    format, (rows, columns) = weight.spec, weight.shape
    height, width = padded_size(rows, columns)
    codes = weight.codes.view(torch.uint8)
    codes = pad(codes, (0, format.code_bytes(width - columns), 0, height - rows))
    parts = [to_aiter_codes(codes).flatten()]
    if format.block_size:
        shared = row_groups.shared_scales(weight)
        scales = shared.flatten().contiguous().view(torch.uint8).view(len(shared), -1)
        spare = row_groups.count(format, height) - len(shared)
        scales = pad(scales, (0, _scale_bytes(format, width) - scales.shape[1], 0, spare))
        groups = row_groups.count(format, TILE_ROWS)
        tiled = (height // TILE_ROWS, groups, -1, _scale_bytes(format, TILE_COLUMNS))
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
    scales = scales[row_groups.count(format, tiles.start) : row_groups.count(format, tiles.stop)]
    groups = row_groups.count(format, TILE_ROWS)
    shape = (len(scales) // groups, -1, groups, TILE_COLUMNS // format.block_size)
    scales = scales.view(shape).transpose(1, 2).reshape(scales.shape)
    scales = row_groups.spread(format, scales, slice(0, count))
    scales = scales[:, : format.blocks(weight.columns)].clone().view(format.scale_dtype)
    return quantized_tensor(codes, scales, multipliers if format.has_global_scale else None)
