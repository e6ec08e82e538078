"""Launches the GEMM kernels."""

import functools
import math
from collections.abc import Callable, Sequence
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
_Axes = tuple[int, ...]


class Gemm:
    """A product of one size, ready to launch on any operands.

    Args:
        format: None for dense weights of the activations' type.
        size: M, each part's N, and K. For experts, M counts pairs and N is each expert's.
        groups: the number of experts and of rows in the routing table, if it is for experts.
        epsilon: that of the norm, if one is folded in.
        rotation: the size of the blocks of x that the kernel rotates, if it does.
        rounded: whether x is rounded to FP4, and so bf16 whatever the result's `dtype`.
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
        has_token_scales = config.fp8_input or bool(rounded and format and format.has_global_scale)
        extras = (epsilon is not None, residual, has_token_scales, rotation, adapted)
        fusion = Fusion(len(parts), bool(groups), bool(gate), *extras)
        experts, token_blocks = groups or (1, -(-tokens // config.tokens))
        pieces, piece_bytes = layout.count_pieces(columns), layout.piece_bytes(format)
        bands, ways = -(-token_blocks // _BAND), 2 if fusion.is_paired else 1
        rows = parts[::ways]
        blocks = _share_blocks(config.row_blocks, config.tiles // ways, rows)
        blocks[-1] += -sum(blocks) % config.multicast
        band = -(-token_blocks // bands)
        grid, plan = (config.split_k * band, sum(blocks), bands), {}
        if config.stream_k:
            stages = -(-pieces // config.stage_pieces)
            row_blocks = sum(blocks) // config.multicast
            whole, shared, sharers = config.share_out(row_blocks * token_blocks, stages)
            grid = (max(min(whole, config.stream_k), sharers), config.multicast, 1)
            plan = {"whole_jobs": whole, "shared_jobs": shared, "sharers": sharers, "band": band}
            plan |= {"row_blocks": row_blocks, "token_blocks": token_blocks}
            plan |= {"job_tokens": config.tokens, "job_stages": stages}
        shared_bytes = config.shared_bytes(format)
        # These follow a kernel of another shape, which frees the SMs unevenly. After the rounding,
        # clusters lose more by starting late than by sharing an SM.
        if (in_step or (rounded and config.split_k == 1)) and math.prod(grid) <= gpu.sms:
            shared_bytes = max(shared_bytes, gpu.exclusive_shared_bytes)
        kind = (gpu.arch, format, torch.bfloat16 if rounded else dtype, parts, fusion, dtype)
        cluster = (config.split_k, config.multicast)
        self._launch = driver.Launcher(
            config.variant(*kind), device, grid, config.threads, shared_bytes, *cluster
        )
        self._finish = None
        if plan.get("shared_jobs"):
            last = config.finish()
            grid = (-(-config.tokens // last.tokens), shared * config.multicast, 1)
            self._finish = driver.Launcher(last.variant(*kind), device, grid, last.threads)
            self._sums = (
                (shared + sharers) * config.multicast,
                config.tiles * layout.TILE_ROWS,
                config.tokens,
            )
        self.config, self._is_wgmma = config, config.is_wgmma
        self._can_overlap = gpu.overlaps_launches
        self._multipliers = layout.multipliers_offset(format, experts * parts[0], columns)
        starts = (accumulate(counts, initial=0) for counts in (rows, blocks))
        shares = zip(rows, next(starts), blocks, next(starts), strict=False)
        names = ("rows", "first_column", "blocks", "first_block")
        self._kind = structure(config.kernel, PARTS=len(parts))
        self._constants = {
            "shares": [dict(zip(names, share, strict=True)) for share in shares] * ways,
            "stream_k": plan,
            "tokens": tokens,
            "width": width or sum(rows),
            "pieces": pieces,
            "stages": config.stages,
            "in_flight": min(config.stages, config.in_flight),
            "lead": config.lead,
            "prefetched": config.prefetched,
            "epsilon": epsilon or 0,
            "gate": (gate or Gate())._asdict(),
        }
        self._blank = bytes(fill(self._kind, self._constants))

        row = 2 * layout.PIECE_COLUMNS  # bytes, in either type of x
        count, stage = (-(-n * config.token_bytes // row) for n in (pieces, config.stage_pieces))
        shape, last_tokens = (row // 2, tokens, count), (tokens - 1) % config.tokens + 1
        boxes = ((row // 2, config.tokens, stage), (row // 2, last_tokens, 1))
        self._x_map = _tensor_maps(device, 2, shape, (row * count, row), boxes, True)
        strides = (piece_bytes, piece_bytes * pieces)
        item = 4 if piece_bytes <= 4 * _MOST_BOX_ITEMS else 8
        box = (piece_bytes // item, config.stage_pieces, config.tiles // ways)
        self._weight_maps = [
            _tensor_maps(device, item, shape, strides, (box,), False)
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
        maps = self._x_map(inputs) + self._weight_maps[0](weights) if self._is_wgmma else b""
        self._run(problem, maps, x, overlap)

    def fused(
        self,
        x: Tensor,
        parts: list[dict[str, Any]],
        y: Tensor | None,
        token_data: Tensor | None = None,
        rotation: Tensor | None = None,
        residual: Residual | None = None,
        reduced: Tensor | None = None,
    ) -> None:
        """For any fusion, given each part's addresses. It overlaps the launch before."""
        operands = {"x": x, "y": y, "token_data": token_data, "rotation": rotation}
        fields = {**self._constants, **operands, "parts": parts, "residual": residual or {}}
        if reduced is not None:
            fields |= {"reduced": reduced, "ranks": reduced.shape[1]}
        maps = b""
        if self._is_wgmma:
            pairs = zip(self._weight_maps, parts, strict=True)
            weights = (describe(part["weights"]) for describe, part in pairs)
            maps = b"".join((self._x_map(x.data_ptr()), *weights))
        self._run(fill(self._kind, fields), maps, x, True)

    def _run(self, problem: Any, maps: bytes, x: Tensor, overlap: bool) -> None:
        if self._finish:
            sums = x.new_empty(self._sums, dtype=torch.float32)
            problem.stream_k.sums = sums.data_ptr()
        argument = bytes(problem)
        self._launch([argument, maps], overlap and self._can_overlap)
        if self._finish:
            self._finish([argument], self._can_overlap)


prepared = functools.lru_cache(maxsize=1024)(Gemm)


@functools.lru_cache(maxsize=1024)
def _tensor_maps(
    device: int,
    item_bytes: int,
    shape: _Axes,
    strides: _Axes,
    boxes: tuple[_Axes, ...],
    swizzle: bool,
) -> Callable[[int], bytes]:
    """Addresses recur: a layer's weights stay put, and the allocator reuses activations'."""

    @functools.lru_cache(maxsize=256)
    def describe(address: int) -> bytes:
        tensor = (device, item_bytes, shape, strides)
        return b"".join(driver.tensor_map(*tensor, box, swizzle, address) for box in boxes)

    return describe


def _share_blocks(blocks: int, most_tiles: int, parts: Sequence[int]) -> list[int]:
    """Each part's row blocks: its share, or more if a block would otherwise get too many tiles."""
    tiles = [layout.count_tiles(rows) for rows in parts]
    return [max(-(-each // most_tiles), min(each, blocks * each // sum(tiles))) for each in tiles]
