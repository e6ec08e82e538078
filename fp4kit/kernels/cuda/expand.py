"""Launches the kernel that decodes shuffled tiles into a dense matrix."""

import functools
import struct

import torch
from torch import Tensor

from ...formats import MXFP4, Format
from . import driver, layout
from .kernel import EXPAND_THREADS, expand_variant

_EXPANSION = struct.Struct("2Q2i")  # Expansion, in expand.cu


def expand(
    arch: str,
    data: Tensor,
    format: Format,
    shape: tuple[int, int],
    rows: slice,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Some rows, exactly: a 16-bit matrix, and a float32 multiplier for each of its rows."""
    all_pieces, multipliers = layout.split(data, format, *shape)
    pieces = all_pieces[rows.start // layout.TILE_ROWS : layout.count_tiles(rows.stop)]
    tiles, count, _ = pieces.shape
    dense = data.new_empty((tiles * layout.TILE_ROWS, count * layout.PIECE_COLUMNS), dtype=dtype)
    launch = _launcher(arch, data.get_device(), format, dtype, tiles * count)
    launch([_EXPANSION.pack(pieces.data_ptr(), dense.data_ptr(), tiles, count)])
    # kCorrection, in decode.cuh.
    correction = 0.5 if format == MXFP4 else 256.0 if dtype == torch.bfloat16 else 128.0
    return dense[: rows.stop - rows.start, : shape[1]], multipliers[rows] * correction


@functools.cache
def _launcher(
    arch: str, device: int, format: Format, dtype: torch.dtype, pieces: int
) -> driver.Launcher:
    blocks = -(-pieces * 32 // EXPAND_THREADS)
    return driver.Launcher(
        expand_variant(arch, format, dtype), device, (blocks, 1, 1), EXPAND_THREADS
    )
