"""Products of many tokens through cuBLAS, on GPUs where it has instructions that mma.sync lacks."""

import torch
from torch import Tensor

from ...formats import Format
from . import driver, layout
from .arguments import pack
from .convert import expand
from .gpu import Gpu
from .kernel import SCALE_THREADS, scale_variant

_CHUNK_BYTES = 2**28  # of decoded rows, or of their sums


def multiply(
    gpu: Gpu,
    format: Format,
    shape: tuple[int, int],
    x: Tensor,
    data: Tensor,
    bias: Tensor | None,
    y: Tensor,
    overlap: bool,
    table: int = 0,
    multipliers: int = 0,
) -> None:
    """A `Launch`, given the first three. cuBLAS returns float32, so there is still one rounding."""
    x, y, total = x.view(-1, x.shape[-1]), y.view(-1, shape[0]), shape[0]
    chunks = -(-total * max(2 * shape[1], 4 * len(x)) // _CHUNK_BYTES)
    step = -(-total // (256 * chunks)) * 256
    variant = scale_variant(gpu.arch, y.dtype, total % 4 == 0)
    correction = layout.CORRECTIONS[format][x.dtype == torch.float16]
    for start in range(0, total, step):
        rows = slice(start, min(start + step, total))
        dense, of_rows = expand(gpu.arch, data, format, shape, rows, x.dtype)
        with torch.autocast("cuda", enabled=False):
            sums = torch.mm(x, dense.T, out_dtype=torch.float32)
        argument = pack(
            "scale_sums",
            sums=sums,
            multipliers=of_rows,
            bias=None if bias is None else bias[rows],
            token_multipliers=multipliers,
            y=y[:, rows],
            tokens=len(x),
            rows=len(of_rows),
            quads=len(dense) // 4,
            stride=total,
            correction=correction,
        )
        blocks = -(-len(of_rows) // (4 * SCALE_THREADS))
        grid = (blocks, min(len(x), max(1, 8 * gpu.sms // blocks)), 1)
        driver.launcher(variant, x.get_device(), grid, SCALE_THREADS)([argument])
