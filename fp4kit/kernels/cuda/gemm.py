"""Launches the GEMM kernels."""

import functools
import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ...formats import Format
from ..backend import Gate
from . import driver, layout
from .arguments import fill, structure
from .gpu import Gpu
from .kernel import Config, Fusion, Residual

_BAND = 8  # token blocks that run side by side
_MOST_BOX_ITEMS = 256  # TMA's limit, along each axis


class Gemm:
    """A product of one size, ready to launch on any operands.

    Args:
        format: None for dense weights of the activations' type.
        size: M, each part's N, and K. For experts, M counts pairs and N is each expert's.
        groups: the number of experts and of rows in the routing table, if it is for experts.
        epsilon: that of the norm, if one is folded in.
        rotation: the size of the blocks of x that the kernel rotates, if it does.
        rounded: whether x is rounded already, and so bf16 whatever the result's `dtype`.
        in_step: whether it is part of a fused step.
        adapted: whether its parts have LoRAs.
        width: y's, if that holds other results too.
    """

    def __init__(
        self,
        config: Config,
        gpu: Gpu,
        device: int,
        format: Format | None,
        dtype: torch.dtype,
        size: tuple[int, tuple[int, ...], int],
        groups: tuple[int, int] | None = None,
        gate: Gate | None = None,
        epsilon: float | None = None,
        residual: bool = False,
        rotation: int = 0,
        rounded: bool = False,
        in_step: bool = False,
        adapted: bool = False,
        width: int = 0,
    ) -> None:
        tokens, parts, columns = size
        has_token_scales = rounded and format is not None and format.has_global_scale
        extras = (epsilon is not None, residual, has_token_scales, rotation, adapted)
        fusion = Fusion(len(parts), bool(groups), bool(gate), *extras)
        experts, token_blocks = groups or (1, -(-tokens // config.tokens))
        pieces, piece_bytes = layout.count_pieces(columns), layout.piece_bytes(format)
        bands, ways = -(-token_blocks // _BAND), 2 if fusion.is_paired else 1
        rows = parts[::ways]
        blocks = _share_blocks(config.row_blocks, config.tiles // ways, rows)
        grid = (config.split_k * -(-token_blocks // bands), sum(blocks), bands)
        shared_bytes = config.shared_bytes(format)
        # These follow a kernel of another shape, which frees the SMs unevenly. After the rounding,
        # clusters lose more by starting late than by sharing an SM.
        if (in_step or (rounded and config.split_k == 1)) and math.prod(grid) <= gpu.sms:
            shared_bytes = max(shared_bytes, gpu.exclusive_shared_bytes)
        self._launch = driver.Launcher(
            config.variant(
                gpu.arch, format, torch.bfloat16 if rounded else dtype, parts, fusion, dtype
            ),
            device,
            grid,
            config.threads,
            shared_bytes,
            config.split_k,
        )
        self._is_wgmma, self._can_overlap = config.is_wgmma, gpu.overlaps_launches
        self._multipliers = layout.multipliers_offset(format, experts * parts[0], columns)
        starts = (accumulate(counts, initial=0) for counts in (rows, blocks))
        shares = zip(rows, next(starts), blocks, next(starts), strict=False)
        names = ("rows", "first_column", "blocks", "first_block")
        self._kind = structure(config.kernel, PARTS=len(parts))
        self._constants = {
            "shares": [dict(zip(names, share, strict=True)) for share in shares] * ways,
            "tokens": tokens,
            "width": width or sum(rows),
            "pieces": pieces,
            "stages": config.stages,
            "in_flight": min(config.stages, config.in_flight),
            "lead": config.lead,
            "epsilon": epsilon or 0,
            "gate": (gate or Gate())._asdict(),
        }
        self._blank = bytes(fill(self._kind, self._constants))

        # Addresses recur: a layer's weights stay put, and the allocator reuses activations'.
        remember, encode = functools.lru_cache(maxsize=256), driver.tensor_map
        stage, width = config.pieces * config.k_slices, layout.PIECE_COLUMNS
        shape, strides = (width, tokens, pieces), (2 * width * pieces, 2 * width)
        box = (width, config.tokens, stage)
        self._x_map = remember(functools.partial(encode, device, 2, shape, strides, box, True))
        strides = (piece_bytes, piece_bytes * pieces)
        item = 4 if piece_bytes <= 4 * _MOST_BOX_ITEMS else 8
        box = (piece_bytes // item, stage, config.tiles // ways)
        self._weight_maps = [
            remember(functools.partial(encode, device, item, shape, strides, box, False))
            for shape in ((box[0], pieces, experts * layout.count_tiles(n)) for n in parts)
        ]

    def __call__(
        self,
        x: Tensor,
        data: Tensor,
        bias: Tensor | None,
        y: Tensor,
        overlap: bool,
        table: int = 0,
        multipliers: int = 0,
    ) -> None:
        """For a single weight. `x` is contiguous, aligned to 16 bytes and padded to pieces."""
        inputs, weights = x.data_ptr(), data.data_ptr()
        problem = self._kind.from_buffer_copy(self._blank)
        problem.x, problem.y = inputs, y.data_ptr()
        problem.table, problem.token_data = table, multipliers
        part = problem.parts[0]
        part.weights, part.multipliers = weights, weights + self._multipliers
        if bias is not None:
            part.bias = bias.data_ptr()
        arguments = [bytes(problem)]
        if self._is_wgmma:
            arguments.append(self._x_map(inputs) + self._weight_maps[0](weights))
        self._launch(arguments, overlap and self._can_overlap)

    def fused(
        self,
        x: Tensor,
        parts: list[dict[str, Any]],
        y: Tensor | None,
        squares: Tensor | None = None,
        rotation: Tensor | None = None,
        residual: Residual | None = None,
        reduced: Tensor | None = None,
    ) -> None:
        """For any fusion, given each part's addresses. It overlaps the launch before."""
        operands = {"x": x, "y": y, "token_data": squares, "rotation": rotation}
        fields = {**self._constants, **operands, "parts": parts, "residual": residual or {}}
        if reduced is not None:
            fields |= {"reduced": reduced, "ranks": reduced.shape[1]}
        arguments = [bytes(fill(self._kind, fields))]
        if self._is_wgmma:
            maps = zip(self._weight_maps, parts, strict=True)
            weights = b"".join(describe(part["weights"]) for describe, part in maps)
            arguments.append(self._x_map(x.data_ptr()) + weights)
        self._launch(arguments, self._can_overlap)


prepared = functools.lru_cache(maxsize=1024)(Gemm)


def _share_blocks(blocks: int, most_tiles: int, parts: Sequence[int]) -> list[int]:
    """Each part's row blocks: its share, or more if a block would otherwise get too many tiles."""
    tiles = [layout.count_tiles(rows) for rows in parts]
    return [max(-(-each // most_tiles), min(each, blocks * each // sum(tiles))) for each in tiles]
