"""Launches the GEMM kernels."""

import struct

import torch
from torch import Tensor

from ...formats import Format
from . import driver, layout
from .config import Gpu
from .kernel import Config

_PROBLEM = struct.Struct("5Q4i")  # Problem, in problem.cuh
_BAND = 8  # token blocks that run side by side


class Gemm:
    """A product of one size, ready to launch on any operands."""

    def __init__(
        self,
        config: Config,
        gpu: Gpu,
        device: int,
        format: Format,
        dtype: torch.dtype,
        size: tuple[int, int, int],
    ) -> None:
        tokens, rows, columns = size
        pieces, piece_bytes = layout.count_pieces(columns), layout.piece_bytes(format)
        token_blocks = -(-tokens // config.tokens)
        bands = -(-token_blocks // _BAND)
        self._launch = driver.Launcher(
            config.variant(gpu.arch, format, dtype, rows),
            device,
            (config.split_k * -(-token_blocks // bands), config.row_blocks, bands),
            config.threads,
            config.shared_bytes(format),
            config.split_k,
        )
        self._device, self._is_wgmma = device, config.is_wgmma
        self._can_overlap = gpu.overlaps_launches
        self._sizes = (tokens, rows, pieces, config.stages)
        self._multipliers = layout.multipliers_offset(format, rows, columns)
        stage, width = config.pieces * config.k_slices, layout.PIECE_COLUMNS
        # Item size, shape, strides, box and swizzle, as driver.tensor_map takes them.
        self._x_map = (
            2,
            (width, tokens, pieces),
            (2 * width * pieces, 2 * width),
            (width, config.tokens, stage),
            True,
        )
        self._weight_map = (
            4,
            (piece_bytes // 4, pieces, layout.count_tiles(rows)),
            (piece_bytes, piece_bytes * pieces),
            (piece_bytes // 4, stage, config.tiles),
            False,
        )

    def __call__(
        self, x: Tensor, data: Tensor, bias: Tensor | None, y: Tensor, overlap: bool
    ) -> None:
        """`x` is contiguous, aligned to 16 bytes and padded to whole pieces."""
        inputs, weights = x.data_ptr(), data.data_ptr()
        problem = _PROBLEM.pack(
            inputs,
            weights,
            weights + self._multipliers,
            0 if bias is None else bias.data_ptr(),
            y.data_ptr(),
            *self._sizes,
        )
        if self._is_wgmma:
            x_map = driver.tensor_map(self._device, inputs, *self._x_map)
            weight_map = driver.tensor_map(self._device, weights, *self._weight_map)
            self._launch(problem, x_map, weight_map, overlap=overlap)
        else:
            self._launch(problem, overlap=overlap and self._can_overlap)
