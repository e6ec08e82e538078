"""What W4A8 multiplies: activations in E4M3 with a scale for each token, by FP4 weights as FP8."""

import torch
from torch import Tensor

from . import numbers
from .activations import own_multipliers
from .tensor import FP8Tensor, QuantizedTensor

FEWEST_FP8_TOKENS = 65  # below which reading the weights bounds a product, so rounding cannot pay
_NVFP4_UNIT = 128.0  # the kernels' decoding leaves a code times its scale this much smaller
_MXFP4_BINADES = 16  # below a row's largest scale, down to which E5M2 holds every code


def round_to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """x [..., K] as E4M3 values and float32 multipliers [..., 1], by IEEE float32 operations."""
    wide, limit = x.float(), numbers.LARGEST_E4M3
    multipliers = own_multipliers(wide.abs(), limit)
    values = (wide * multipliers.reciprocal()).clamp_(-limit, limit)
    return values.to(torch.float8_e4m3fn), multipliers


def narrowed(weight: QuantizedTensor) -> QuantizedTensor:
    """The weight as FP8 tensor cores get it. MXFP4 is exact in E5M2, and NVFP4 rounds to E4M3."""
    if weight.global_scale is None:
        return weight
    values = type(weight)(weight.codes, weight.scales, 1 / _NVFP4_UNIT).dequantize()  # type: ignore[arg-type]
    scales = (weight.global_scale * _NVFP4_UNIT).expand(len(values), 1)
    return FP8Tensor(values.to(torch.float8_e4m3fn), scales)


def fp8_obstacle(weight: QuantizedTensor) -> str | None:
    """Why a weight would lose more in FP8 than `narrowed` promises, if it would."""
    live = weight.live_blocks()
    if weight.global_scale is None:
        span = weight.scales.where(live, 0).amax(1, keepdim=True) - weight.scales
        if span.where(live, 0).max() > _MXFP4_BINADES:
            return f"a row's scales lie over {_MXFP4_BINADES} binades apart"
    elif (numbers.decode_scales(weight.scales).abs().where(live, 0).sum(1) < live.sum(1)).any():
        return "a row's block scales are below 1 on average, where E4M3 is too coarse"
    return None
