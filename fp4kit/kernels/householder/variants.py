"""The builds of the QR's kernels, and how a panel is cut up."""

import functools
from typing import NamedTuple

from ..cuda.compiler import Variant
from ..cuda.gpu import Gpu

PANEL = 32
BLOCK_ROWS = 1024  # of a panel: as many as a block's registers hold
_MOST_CLUSTERED = 8  # blocks
_MOST_ROWS_ALONE = 512
_FEWEST_UPDATE_ROWS = 256  # of a block
_FEWEST_AHEAD_ROWS = 100  # for each SM


class Cut(NamedTuple):
    """How a panel's rows are dealt."""

    blocks: int
    warps: int  # of each
    warp_rows: int
    is_cluster: bool = False

    @property
    def is_spread(self) -> bool:
        return self.blocks > 1 and not self.is_cluster


@functools.lru_cache(maxsize=4096)
def cut_panel(gpu: Gpu, rows: int, batch: int) -> Cut:
    """Smaller blocks are faster, while each has an SM and a warp for each of the others."""
    if rows > (_MOST_ROWS_ALONE if gpu.use_wgmma else BLOCK_ROWS):
        for warps, warp_rows in ((8, 32), (8, 64), (16, 32), (16, 64)):
            blocks = -(-rows // (warps * warp_rows))
            is_cluster = gpu.use_wgmma and blocks <= _MOST_CLUSTERED
            if 1 < blocks <= warps and blocks * batch <= gpu.sms // (1 + (rows <= BLOCK_ROWS)):
                return Cut(blocks, warps, warp_rows, is_cluster)
    if rows > BLOCK_ROWS:
        blocks = -(-rows // BLOCK_ROWS)
        return Cut(blocks, 16, 64, gpu.use_wgmma and blocks <= _MOST_CLUSTERED)
    warp_rows = 32 if rows <= 256 else 64
    warps = -(-rows // warp_rows)
    return Cut(1, warps + warps % 2 * (warps > 1), warp_rows)  # even, for fewer builds


def cut_update(gpu: Gpu, rows: int, panels: int) -> tuple[int, int]:
    """Blocks for each of so many panels of columns, and warps a block."""
    blocks = 1
    while gpu.use_wgmma and blocks < _MOST_CLUSTERED and rows > blocks * _FEWEST_UPDATE_ROWS:
        if 2 * blocks * panels > 3 * gpu.sms:  # the GPU is full
            break
        blocks *= 2
    return blocks, 8 if blocks * panels <= gpu.sms else 4


def looks_ahead(gpu: Gpu, rows: int, columns: int, batch: int) -> bool:
    """Whether an update is long enough to hide the next panel's factoring, and has SMs for that."""
    is_long = rows * (columns // PANEL) * batch >= _FEWEST_AHEAD_ROWS * gpu.sms
    return gpu.use_wgmma and columns > PANEL and is_long and batch <= gpu.sms


@functools.cache
def copy_variant(arch: str, name: str) -> Variant:
    return Variant.of(name, arch)


@functools.cache
def panel_variant(arch: str, cut: Cut, name: str = "qr_panel") -> Variant:
    way = {"spread": int(cut.is_spread), "cluster": cut.blocks if cut.is_cluster else 1}
    return Variant.of(name, arch, warps=cut.warps, warp_rows=cut.warp_rows, **way)


@functools.cache
def update_variant(arch: str, blocks: int, warps: int, is_backward: bool) -> Variant:
    return Variant.of("qr_update", arch, cluster=blocks, warps=warps, backward=int(is_backward))
