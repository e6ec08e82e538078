"""Launches the GEMM kernels."""

import functools
import struct

import torch
from torch import Tensor

from ...formats import Format
from ..backend import Gate
from . import driver, layout
from .config import Gpu
from .kernel import Config

_PROBLEM = struct.Struct("6Q4i3f4x")  # Problem, in problem.cuh
_BAND = 8  # token blocks that run side by side


class Gemm:
    """A product of one size, ready to launch on any operands.

    Args:
        size: M, N and K. For experts, M counts pairs and N is each expert's.
        groups: the number of experts and of rows in the routing table, if it is for experts.
    """

    def __init__(
        self,
        config: Config,
        gpu: Gpu,
        device: int,
        format: Format,
        dtype: torch.dtype,
        size: tuple[int, int, int],
        groups: tuple[int, int] | None = None,
        gate: Gate | None = None,
    ) -> None:
        tokens, rows, columns = size
        experts, token_blocks = groups or (1, -(-tokens // config.tokens))
        pieces, piece_bytes = layout.count_pieces(columns), layout.piece_bytes(format)
        bands = -(-token_blocks // _BAND)
        self._launch = driver.Launcher(
            config.variant(gpu.arch, format, dtype, rows, bool(groups), bool(gate)),
            device,
            (config.split_k * -(-token_blocks // bands), config.row_blocks, bands),
            config.threads,
            config.shared_bytes(format),
            config.split_k,
        )
        self._is_wgmma, self._can_overlap = config.is_wgmma, gpu.overlaps_launches
        self._constants = (tokens, rows, pieces, config.stages, *(gate or Gate()))
        self._multipliers = layout.multipliers_offset(format, experts * rows, columns)

        # Addresses recur: a layer's weights stay put, and the allocator reuses activations'.
        remember, encode = functools.lru_cache(maxsize=256), driver.tensor_map
        stage, width = config.pieces * config.k_slices, layout.PIECE_COLUMNS
        shape, strides = (width, tokens, pieces), (2 * width * pieces, 2 * width)
        box = (width, config.tokens, stage)
        self._x_map = remember(functools.partial(encode, device, 2, shape, strides, box, True))
        shape = (piece_bytes // 4, pieces, experts * layout.count_tiles(rows))
        strides, box = (piece_bytes, piece_bytes * pieces), (shape[0], stage, config.tiles)
        self._weight_map = remember(
            functools.partial(encode, device, 4, shape, strides, box, False)
        )

    def __call__(
        self, x: Tensor, data: Tensor, bias: Tensor | None, y: Tensor, overlap: bool, table: int = 0
    ) -> None:
        """`x` is contiguous, aligned to 16 bytes and padded to whole pieces."""
        inputs, weights = x.data_ptr(), data.data_ptr()
        arguments = [
            _PROBLEM.pack(
                inputs,
                weights,
                weights + self._multipliers,
                0 if bias is None else bias.data_ptr(),
                y.data_ptr(),
                table,
                *self._constants,
            )
        ]
        if self._is_wgmma:
            arguments += self._x_map(inputs), self._weight_map(weights)
        self._launch(arguments, overlap and self._can_overlap)
