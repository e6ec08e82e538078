"""Rounds a matrix to FP8. With three mantissa bits, a search for scales gains next to nothing."""

import torch
from torch import Tensor

from ..formats import Format, FP8Tensor, numbers, row_chunks


def round_to_fp8(dense: Tensor, spec: Format) -> FP8Tensor:
    rows, columns = dense.shape
    codes = dense.new_empty((rows, columns), dtype=spec.code_dtype)
    scales = dense.new_empty((rows, spec.blocks(columns)), dtype=spec.scale_dtype)
    for chunk in row_chunks(rows, columns, dense.device, parts=16):
        blocks = dense[chunk].float().unflatten(1, (scales.shape[1], -1))
        least = blocks.abs().amax(-1).div_(numbers.LARGEST_E4M3)
        least.clamp_(min=torch.finfo(torch.float32).tiny)
        scales[chunk] = _exponents_above(least) if spec.has_exponent_scales else least
        scaled = blocks / numbers.decode_scales(scales[chunk])[..., None]
        codes[chunk] = scaled.flatten(1)
    return FP8Tensor(codes, scales)


def _exponents_above(values: Tensor) -> Tensor:
    """The biased exponent of the least power of two that reaches each, so that nothing clips."""
    return (values.view(torch.int32) + (1 << 23) - 1) >> 23
