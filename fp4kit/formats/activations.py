"""Rounds activations to FP4. Every step is one IEEE float32 operation, on any device."""

import torch
from torch import Tensor

from . import numbers
from .numbers import fp4_format


def round_activations(
    x: Tensor, format: str, global_scale: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """x [..., K] as it is after a trip through FP4: `values * multipliers`.

    A block that holds NaN or infinity becomes NaN, and no other token is affected.

    Args:
        global_scale: NVFP4's float32 multiplier, one number or [..., 1]. By default each token's
            own, which puts its largest value on the largest code and scale.

    Returns:
        values: code * block scale, which bfloat16 holds exactly, [..., K].
        multipliers: each token's global scale, float32 [..., 1]. None for MXFP4.
    """
    spec = fp4_format(format)
    if x.ndim == 0 or x.shape[-1] % spec.block_size:
        raise ValueError(f"{list(x.shape)} does not end in whole blocks of {spec.block_size}")
    blocks = x.float().unflatten(-1, (-1, spec.block_size))
    largest = blocks.abs().amax(-1)
    if not spec.has_global_scale:
        if global_scale is not None:
            raise ValueError(f"{spec.name} has no global scale")
        multipliers = None
        scales = divisors = numbers.decode_scales(numbers.nearest_mx_scales(largest))
    else:
        multipliers = _multipliers(largest, global_scale)
        wanted = _divide(largest, numbers.LARGEST_CODE) / multipliers
        scales = wanted.clamp_(max=numbers.LARGEST_E4M3).to(spec.scale_dtype).float()
        divisors = (scales * multipliers).masked_fill_(scales == 0, 1)
    codes = numbers.round_to_codes(blocks / divisors[..., None])
    values = codes.mul_(scales.where(largest.isfinite(), torch.nan)[..., None])
    return values.flatten(-2).bfloat16(), multipliers


def _multipliers(largest: Tensor, global_scale: Tensor | None) -> Tensor:
    if global_scale is not None:
        return global_scale.to(largest).expand(*largest.shape[:-1], 1)
    return own_multipliers(largest, numbers.LARGEST_CODE * numbers.LARGEST_E4M3)


def own_multipliers(magnitudes: Tensor, limit: float) -> Tensor:
    """Those that put each token's largest magnitude on `limit`."""
    own = _divide(magnitudes.amax(-1, keepdim=True), limit)
    return own.clamp_(min=torch.finfo(torch.float32).tiny)


def _divide(values: Tensor, divisor: float) -> Tensor:
    """On a GPU, torch would multiply by a plain number's reciprocal, which rounds twice."""
    return values / values.new_full((), divisor)
