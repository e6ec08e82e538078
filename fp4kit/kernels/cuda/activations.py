"""Launches the kernels that prepare a GEMM's input: a transform, and the roundings."""

import torch
from torch import Tensor

from ...formats import Format
from ..memory import aligned, is_settled
from . import driver, layout
from .arguments import pack
from .gpu import Gpu
from .heuristics import choose_fp8_rounding, choose_rounding
from .kernel import TRANSFORM_THREADS, fp8_rounding_variant, rounding_variant, transform_variant


def round_activations(
    gpu: Gpu, x: Tensor, format: Format, global_scales: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """x [M, K] to bf16 values, padded to whole pieces, and NVFP4's multipliers [M, 1]."""
    x, (tokens, columns) = aligned(x), x.shape
    width = layout.count_pieces(columns) * layout.PIECE_COLUMNS
    values = x.new_empty(tokens, width, dtype=torch.bfloat16)
    multipliers = x.new_empty(tokens, 1, dtype=torch.float32) if format.has_global_scale else None
    step = 0 if global_scales is None or global_scales.numel() == 1 else global_scales.stride(0)
    argument = pack(
        "round_activations",
        x=x,
        global_scales=global_scales,
        values=values,
        multipliers=multipliers,
        octets=columns // 8,
        padded_octets=width // 8,
        scale_stride=step,
    )
    threads, in_flight = choose_rounding(width)
    variant = rounding_variant(gpu.arch, format, x.dtype, threads, in_flight)
    grid = (tokens, -(-width // (8 * threads)), 1)
    driver.launcher(variant, x.get_device(), grid, threads)([argument], gpu.overlaps_launches)
    return values, multipliers


def round_to_fp8(gpu: Gpu, x: Tensor) -> tuple[Tensor, Tensor]:
    """x [M, K] to E4M3 in the GEMMs' order, padded to pairs of pieces, and multipliers [M, 1]."""
    x, (tokens, columns) = aligned(x), x.shape
    width = columns + -columns % (2 * layout.PIECE_COLUMNS)
    values = x.new_empty(tokens, width, dtype=torch.float8_e4m3fn)
    multipliers = x.new_empty(tokens, 1, dtype=torch.float32)
    sizes = {"runs": columns // 16, "padded_runs": width // 16}
    argument = pack("round_to_fp8", x=x, values=values, multipliers=multipliers, **sizes)
    threads, turns = choose_fp8_rounding(width)
    variant = fp8_rounding_variant(gpu.arch, x.dtype, threads, turns)
    launch = driver.launcher(variant, x.get_device(), (tokens, 1, 1), threads)
    launch([argument], gpu.overlaps_launches)
    return values, multipliers


def transform(gpu: Gpu, x: Tensor, matrices: Tensor) -> Tensor:
    x, matrices, size, features = aligned(x), matrices.contiguous(), matrices.shape[-1], x.shape[-1]
    y, tokens = torch.empty_like(x), x.numel() // features
    stride = size * size if matrices.ndim == 3 else 0
    sizes = {"tokens": tokens, "features": features, "matrix_stride": stride}
    argument = pack("transform", x=x, matrices=matrices, y=y, **sizes, factor=size**-0.5)
    blocks = -(-features // TRANSFORM_THREADS)
    grid = (min(tokens, -(-8 * gpu.sms // blocks)), blocks, 1)
    launch = driver.launcher(
        transform_variant(gpu.arch, x.dtype, size), x.get_device(), grid, TRANSFORM_THREADS
    )
    launch([argument], gpu.overlaps_launches and is_settled(matrices))
    return y
