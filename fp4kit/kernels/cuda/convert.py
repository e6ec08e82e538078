"""Launches the kernels that convert into and out of the shuffled layout."""

import torch
from torch import Tensor

from ...formats import Format, FP8Tensor, QuantizedTensor
from ..limits import float16_binades
from ..memory import aligned
from . import driver, fp8_layout, layout
from .arguments import pack
from .kernel import EXPAND_THREADS, expand_variant, shuffle_variant


def shuffle(arch: str, weight: QuantizedTensor) -> tuple[Tensor, bool]:
    """The shuffled bytes, and whether they fit float16. Refuses NaN, and waits for the GPU."""
    if isinstance(weight, FP8Tensor):
        weight.check_finite()
        return fp8_layout.shuffle(weight)
    format, (rows, columns) = weight.spec, weight.shape
    codes, scales = aligned(weight.codes), weight.scales.contiguous()
    offset = layout.multipliers_offset(format, rows, columns)
    data, findings = codes.new_empty(offset + 4 * rows), codes.new_zeros(2, dtype=torch.int32)
    shared = weight.global_scale
    step = shared.stride(0) if shared is not None and shared.ndim else 0
    argument = pack(
        "shuffle",
        codes=codes,
        scales=scales,
        global_scales=shared,
        pieces=data,
        multipliers=data.data_ptr() + offset,
        findings=findings,
        rows=rows,
        blocks=scales.shape[1],
        global_scale_stride=step,
    )
    variant, tiles = shuffle_variant(arch, format), layout.count_tiles(rows)
    driver.launcher(variant, data.get_device(), (tiles, 1, 1), 32 * layout.TILE_ROWS)([argument])
    has_nan, widest_span = findings.tolist()
    if has_nan:
        weight.check_finite()
    return data, widest_span <= float16_binades(format)


def expand(
    arch: str,
    data: Tensor,
    format: Format,
    shape: tuple[int, int],
    rows: slice,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Some rows, exactly: a 16-bit matrix, and a float32 multiplier for each of its rows.

    Block FP8's significands and `layout.CORRECTIONS` are in neither. The matrix is padded to whole
    pieces.
    """
    all_pieces, multipliers = layout.split(data, format, *shape)
    pieces = all_pieces[rows.start // layout.TILE_ROWS : layout.count_tiles(rows.stop)]
    tiles, count, _ = pieces.shape
    dense = data.new_empty((tiles * layout.TILE_ROWS, count * layout.PIECE_COLUMNS), dtype=dtype)
    variant, blocks = expand_variant(arch, format, dtype), -(-tiles * count * 32 // EXPAND_THREADS)
    launch = driver.launcher(variant, data.get_device(), (blocks, 1, 1), EXPAND_THREADS)
    launch([pack("expand", weights=pieces, dense=dense, tiles=tiles, pieces=count)])
    return dense, multipliers[rows]
