"""Blocked Householder QR of a batch on the GPU, in float32.

    qr_load -> for each panel of 32 columns: qr_panel, then qr_update on the rest -> qr_store

A long update takes the next panel's columns first, and the others while that panel is factored.
Q comes from the same updates, run backwards over the identity. For one short panel, geqrf is the
single launch of qr_whole.
"""

import functools
from collections.abc import Callable
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..cuda import driver
from ..cuda.arguments import fill, structure
from ..cuda.compiler import Variant
from ..cuda.gpu import Gpu
from .variants import (
    PANEL,
    copy_variant,
    cut_panel,
    cut_update,
    looks_ahead,
    panel_variant,
    update_variant,
)

_WORKSPACE_BYTES = 2**30  # a larger batch goes in several rounds
_MOST_MATRICES = 2**16 - 2  # a grid's second axis, less qr_update's spare row
_REFLECTORS = 2 * PANEL * PANEL  # floats, in qr.cuh
_MOST_POLISHED_COLUMNS = 256


def geqrf(gpu: Gpu, a: Tensor) -> tuple[Tensor, Tensor]:
    """For [batch, rows, columns], with no more columns than rows and no empty axis."""
    batch, rows, columns = a.shape
    h, tau = a.new_empty_strided(a.shape, (rows * columns, 1, rows)), a.new_empty(batch, columns)
    for plan, some in _rounds(gpu, a.get_device(), batch, rows, columns):
        plan.geqrf(some(a), some(h), some(tau))
    return h, tau


def qr(gpu: Gpu, a: Tensor) -> tuple[Tensor, Tensor]:
    batch, rows, columns = a.shape
    q, r = a.new_empty(batch, columns, rows), a.new_empty(batch, columns, columns)
    for plan, some in _rounds(gpu, a.get_device(), batch, rows, columns):
        some_a, some_q, some_r = map(some, (a, q, r))
        workspace = plan.factor(some_a, a.new_empty(len(some_a), columns))
        plan.store(workspace, some_r, is_triangle=True)
        plan.form_q(workspace, some_q)
        del workspace
        if columns <= _MOST_POLISHED_COLUMNS:
            _polish(some_q)
    return q.mT, r.mT


def _polish(rows: Tensor) -> None:
    """One Newton step in float64 makes them orthonormal up to their own rounding."""
    wide = rows.double()
    rows.copy_(torch.baddbmm(wide, wide @ wide.mT, wide, beta=1.5, alpha=-0.5))


def _padded(size: int) -> int:
    return -(-size // PANEL) * PANEL


@functools.lru_cache(maxsize=64)
def _rounds(
    gpu: Gpu, device: int, batch: int, rows: int, columns: int
) -> list[tuple["_Plan", Callable[[Tensor], Tensor]]]:
    """Each round's plan, and what takes its part of a batch. A lone round makes no views."""
    count = _count_rounds(gpu, batch, rows, columns)
    parts = list(pairwise(batch * each // count for each in range(count + 1)))
    plans = {n: _Plan(gpu, device, n, rows, columns) for n in {b - a for a, b in parts}}
    return [
        (plans[end - start], itemgetter(slice(start, end)) if count > 1 else lambda x: x)
        for start, end in parts
    ]


def _count_rounds(gpu: Gpu, batch: int, rows: int, columns: int) -> int:
    most = min(_MOST_MATRICES, _WORKSPACE_BYTES // (4 * _padded(rows) * _padded(columns)))
    if (cut := cut_panel(gpu, _padded(rows), gpu.sms)).is_spread:
        most = min(most, gpu.sms // cut.blocks)  # they wait for each other, so all must be resident
    return -(-batch // max(1, most))


class _Plan:
    """The launches for one size. The workspace holds the matrices, their scales and reflectors."""

    def __init__(self, gpu: Gpu, device: int, batch: int, rows: int, columns: int) -> None:
        self._gpu, self._device, self._batch, self._size = gpu, device, batch, (rows, columns)
        self._padded = height, width = _padded(rows), _padded(columns)
        floats = (height * width, width, width // PANEL * _REFLECTORS)
        self._scales, self._reflectors, self._bytes = accumulate(4 * batch * n for n in floats)
        self._firsts, self._overlap = range(0, width, PANEL), gpu.overlaps_launches
        is_spread = any(cut_panel(gpu, height - first, batch).is_spread for first in self._firsts)
        self._boxes = gpu.sms // batch if is_spread else 0
        self._is_one_block = width == PANEL and cut_panel(gpu, height, batch).blocks == 1

        # For small matrices the host is the limit, so a call only adds its addresses to these.
        work, sizes = {"rows": height, "columns": width}, {"rows": rows, "columns": columns}
        fields: dict[str, dict[str, object]] = {
            "qr_whole": {"source": sizes},
            "qr_load": {"target": work, "source": sizes},
            "qr_panel": {"matrices": work, "columns": columns, "most_blocks": self._boxes},
            "qr_update": {"factored": work, "target": work},
            "qr_store": {"source": work, "columns": columns},
        }
        self._blanks = {name: fill(structure(name), each) for name, each in fields.items()}

    def geqrf(self, a: Tensor, h: Tensor, tau: Tensor) -> None:
        if not self._is_one_block:
            return self.store(self.factor(a, tau), h, is_triangle=False)
        task = self._reading("qr_whole", a)
        task.target, task.taus = h.data_ptr(), tau.data_ptr()
        return self._whole([bytes(task)], self._overlap)

    def factor(self, a: Tensor, tau: Tensor) -> Tensor:
        workspace = a.new_empty(self._bytes // 4)
        start, shape = workspace.data_ptr(), (self._batch, 2, self._boxes + 1, PANEL)
        letters = a.new_zeros(shape, dtype=torch.long) if self._boxes else None
        load = self._reading("qr_load", a)
        load.target.values, load.scales = start, start + self._scales
        self._load([bytes(load)], self._overlap)

        task = self._task("qr_panel")
        task.matrices.values, task.reflectors = start, start + self._reflectors
        task.taus, task.letters = tau.data_ptr(), 0 if letters is None else letters.data_ptr()
        update = self._update_task(start, start) if len(self._steps) > 1 else None
        for first, (before, panel, is_spread, beside) in zip(
            self._firsts, self._steps, strict=True
        ):
            if update and before:
                update.first, update.first_target, update.runs_beside = first - PANEL, first, 0
                before([bytes(update)], self._overlap)
            task.first = first
            panel([bytes(task)], self._overlap and not is_spread)
            if update and beside:
                update.first_target, update.runs_beside = first + PANEL, 1
                beside([bytes(update)], self._overlap)
        return workspace

    def store(self, workspace: Tensor, target: Tensor, is_triangle: bool) -> None:
        self._copy_out(workspace, workspace.data_ptr() + self._scales, target, is_triangle)

    def form_q(self, workspace: Tensor, target: Tensor) -> None:
        is_whole = self._size == self._padded
        q = target if is_whole else target.new_empty(self._batch, *self._padded[::-1])
        q.zero_().diagonal(dim1=1, dim2=2).fill_(1)
        task = self._update_task(workspace.data_ptr(), q.data_ptr())
        for first, update in zip(self._firsts[::-1], self._backward_updates, strict=True):
            task.first = task.first_target = first
            update([bytes(task)], self._overlap)
        if not is_whole:
            self._copy_out(q, 0, target, False)

    def _copy_out(self, source: Tensor, scales: int, target: Tensor, is_triangle: bool) -> None:
        task = self._task("qr_store")
        task.source.values, task.scales, task.target = source.data_ptr(), scales, target.data_ptr()
        task.rows, task.is_triangle = self._size[is_triangle], is_triangle  # R is square
        self._store([bytes(task)], self._overlap)

    def _task(self, kernel: str) -> Any:
        blank = self._blanks[kernel]
        return type(blank).from_buffer_copy(blank)

    def _reading(self, kernel: str, a: Tensor) -> Any:
        task = self._task(kernel)
        source = task.source
        source.values = a.data_ptr()
        source.matrix_stride, source.row_stride, source.column_stride = a.stride()
        return task

    def _update_task(self, workspace: int, target: int) -> Any:
        task = self._task("qr_update")
        task.factored.values, task.target.values = workspace, target
        task.reflectors = workspace + self._reflectors
        return task

    def _step(self, first: int) -> "_Step":
        rows, left = (size - first for size in self._padded)
        cut = cut_panel(self._gpu, rows, self._batch)
        way = {"cooperative": cut.is_spread, "cluster": cut.blocks if cut.is_cluster else 1}
        panel = self._launcher(
            panel_variant(self._gpu.arch, cut), cut.blocks, 32 * cut.warps, **way
        )
        update = functools.partial(self._update, rows + PANEL)
        if first and looks_ahead(self._gpu, rows, left, self._batch):
            return _Step(update(PANEL), panel, cut.is_spread, update(left - PANEL, beside=True))
        return _Step(update(left) if first else None, panel, cut.is_spread, None)

    @functools.cached_property
    def _load(self) -> driver.Launcher:
        (height, width), variant = self._padded, copy_variant(self._gpu.arch, "qr_load")
        return self._launcher(variant, width // PANEL, min(height, 256))

    @functools.cached_property
    def _store(self) -> driver.Launcher:
        return self._launcher(copy_variant(self._gpu.arch, "qr_store"), -(-self._size[1] // 8), 256)

    @functools.cached_property
    def _steps(self) -> list["_Step"]:
        return [self._step(first) for first in self._firsts]

    @functools.cached_property
    def _whole(self) -> driver.Launcher:
        cut = cut_panel(self._gpu, self._padded[0], self._batch)
        return self._launcher(panel_variant(self._gpu.arch, cut, "qr_whole"), 1, 32 * cut.warps)

    @functools.cached_property
    def _backward_updates(self) -> list[driver.Launcher]:
        height, width = self._padded
        return [self._update(height - first, width - first, True) for first in self._firsts[::-1]]

    def _update(
        self, rows: int, columns: int, is_backward: bool = False, beside: bool = False
    ) -> driver.Launcher:
        blocks, warps = cut_update(self._gpu, rows, columns // PANEL * self._batch)
        variant = update_variant(self._gpu.arch, blocks, warps, is_backward)
        grid = (columns // PANEL * blocks, self._batch + beside, 1)
        return driver.launcher(variant, self._device, grid, 32 * warps, cluster=blocks)

    def _launcher(self, variant: Variant, blocks: int, threads: int, **way: Any) -> driver.Launcher:
        return driver.launcher(variant, self._device, (blocks, self._batch, 1), threads, **way)


class _Step(NamedTuple):
    """A panel, and the updates by the panel before it."""

    before: driver.Launcher | None
    panel: driver.Launcher
    is_spread: bool
    beside: driver.Launcher | None
