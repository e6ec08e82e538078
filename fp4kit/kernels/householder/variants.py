"""The builds of the QR's kernels, and how a panel is cut up."""

import functools

from ..cuda.compiler import Variant
from ..cuda.gpu import Gpu

PANEL = 32
BLOCK_ROWS = 1024  # of a panel: as many as a block's registers hold


@functools.lru_cache(maxsize=4096)
def panel_block(gpu: Gpu, rows: int, batch: int) -> tuple[int, int, int]:
    """Blocks a matrix, warps a block, and rows a warp."""
    if rows <= BLOCK_ROWS:
        warp_rows = 32 if rows <= 256 else 64
        return 1, -(-rows // warp_rows), warp_rows
    # Smaller blocks are faster, while each has an SM and each warp waits for one of the others.
    for warps, warp_rows in ((8, 32), (8, 64), (16, 32)):
        blocks = -(-rows // (warps * warp_rows))
        if blocks <= warps and blocks * batch <= gpu.sms:
            return blocks, warps, warp_rows
    return -(-rows // BLOCK_ROWS), 16, 64


@functools.cache
def copy_variant(arch: str, name: str) -> Variant:
    return Variant.of(name, arch)


@functools.cache
def panel_variant(arch: str, warp_rows: int, is_spread: bool) -> Variant:
    return Variant.of("qr_panel", arch, warp_rows=warp_rows, spread=int(is_spread))


@functools.cache
def update_variant(arch: str, warps: int, is_backward: bool) -> Variant:
    return Variant.of("qr_update", arch, warps=warps, backward=int(is_backward))
