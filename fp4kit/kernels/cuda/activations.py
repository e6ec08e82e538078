"""Launches the kernels that prepare a GEMM's input: a transform, and the rounding to FP4."""

import struct

import torch
from torch import Tensor

from ...formats import NVFP4, Format
from ..memory import aligned
from . import driver, layout
from .config import Gpu
from .kernel import TRANSFORM_THREADS, rounding_variant, transform_variant

_ROUND = struct.Struct("4Q3i4x")  # Task, in round_activations.cu
_TRANSFORM = struct.Struct("3Q2if4x")  # Task, in transform.cu


def round_activations(
    gpu: Gpu, x: Tensor, format: Format, global_scales: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """x [M, K] to bf16 values, padded to whole pieces, and NVFP4's multipliers [M, 1]."""
    x, (tokens, columns) = aligned(x), x.shape
    width = layout.count_pieces(columns) * layout.PIECE_COLUMNS
    values = x.new_empty(tokens, width, dtype=torch.bfloat16)
    multipliers = x.new_empty(tokens, 1, dtype=torch.float32) if format is NVFP4 else None
    task = _ROUND.pack(
        x.data_ptr(),
        0 if global_scales is None else global_scales.data_ptr(),
        values.data_ptr(),
        0 if multipliers is None else multipliers.data_ptr(),
        columns // 8,
        width // 8,
        0 if global_scales is None or global_scales.numel() == 1 else global_scales.stride(0),
    )
    variant, threads = rounding_variant(gpu.arch, format, x.dtype), min(-(-width // 256) * 32, 1024)
    driver.launcher(variant, x.get_device(), (tokens, 1, 1), threads)([task], gpu.overlaps_launches)
    return values, multipliers


def transform(gpu: Gpu, x: Tensor, matrices: Tensor) -> Tensor:
    x, matrices, size, octets = aligned(x), aligned(matrices), matrices.shape[-1], x.shape[-1] // 8
    y, stride = torch.empty_like(x), 0 if matrices.ndim == 2 else size * size // 4
    task = _TRANSFORM.pack(
        x.data_ptr(), matrices.data_ptr(), y.data_ptr(), octets, stride, size**-0.5
    )
    grid = (x.numel() // x.shape[-1], -(-octets // TRANSFORM_THREADS), 1)
    variant = transform_variant(gpu.arch, x.dtype, size)
    driver.launcher(variant, x.get_device(), grid, TRANSFORM_THREADS)([task], gpu.overlaps_launches)
    return y
