"""FP4 and FP8 decoding in NumPy and float64, sharing no code with the package, and test data."""

import numpy as np
import torch

import fp4kit
from fp4kit import FP4Tensor
from fp4kit.formats import FP8Tensor

BLOCK = {"nvfp4": 16, "mxfp4": 32}
LAYER = {"nvfp4": fp4kit.NVFP4GemvLinear, "mxfp4": fp4kit.MXFP4Linear}
FORMATS = list(BLOCK)
FP8_BLOCK = {"fp8": 1 << 20, "mxfp8": 32, "block-fp8": 128}
# Relative L2 error over 1,000 outputs or more. One bf16 rounding alone costs 1.7e-3.
TOLERANCE = {torch.bfloat16: 2e-3, torch.float16: 5e-4, torch.float32: 2e-6, torch.float64: 1e-12}
# Hopper's FP8 tensor cores cut their sums to about 14 bits.
W4A8_TOLERANCE = 6e-3


def minifloat(bits, exponent_bits, mantissa_bits):
    """A sign, a biased exponent with subnormals, and a mantissa."""
    bits = np.asarray(bits, dtype=np.int64)
    mantissa = bits % 2**mantissa_bits / 2**mantissa_bits
    exponent = bits // 2**mantissa_bits % 2**exponent_bits
    sign = 1 - 2 * (bits >> (exponent_bits + mantissa_bits))
    bias = 2 ** (exponent_bits - 1) - 1
    return sign * (mantissa + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - bias)


def block_scales(weight):
    scale_bytes = weight.scales.view(torch.uint8).cpu().numpy()
    if weight.format == "mxfp4":
        return 2.0 ** (scale_bytes.astype(np.int64) - 127)
    return minifloat(scale_bytes, 4, 3) * weight.global_scale.item()


def dense(weight):
    if weight.format in FP8_BLOCK:
        return dense_fp8(weight)
    packed = weight.codes.cpu().numpy()
    codes = np.stack([packed % 16, packed // 16], -1).reshape(len(packed), -1)
    scales = np.repeat(block_scales(weight), BLOCK[weight.format], axis=1)
    return torch.from_numpy(minifloat(np.arange(16), 2, 1)[codes] * scales)


def dense_fp8(weight):
    scales = weight.scales.cpu().numpy().astype(np.float64)
    if weight.format == "mxfp8":
        scales = 2.0 ** (scales - 127)
    values = minifloat(weight.codes.view(torch.uint8).cpu().numpy(), 4, 3)
    return torch.from_numpy(
        values * scales[:, np.arange(values.shape[1]) // FP8_BLOCK[weight.format]]
    )


def random_fp8(format, rows, columns):
    """Every code but NaN. Block FP8's scales differ wherever packing lets them."""
    codes = torch.randint(127, (rows, columns)) + 128 * torch.randint(2, (rows, columns))
    shape = (rows, -(-columns // FP8_BLOCK[format]))
    scales = torch.randint(112, 120, shape).byte() if format == "mxfp8" else torch.rand(shape) / 99
    weight = FP8Tensor(codes.byte().view(torch.float8_e4m3fn), scales)
    share_scales(weight)
    return weight


def share_scales(weight: FP8Tensor) -> None:
    """In block FP8, the first two of each 8 rows give their scales to the even and odd ones."""
    if weight.format == "block-fp8":
        row = torch.arange(weight.shape[0])
        weight.scales[:] = weight.scales[row - row % 8 + row % 2]


def product(x, matrix, bias=None):
    y = x.detach().double() @ matrix.to(x.device).T
    return y if bias is None else y + bias.detach().to(y)


def nearest_e4m3(values):
    """By a search among all its values. Ties go to the even code."""
    grid, size = minifloat(np.arange(127), 4, 3), np.abs(values.numpy())
    above = np.searchsorted(grid, size).clip(1, 126)
    down, up = size - grid[above - 1], grid[above] - size
    index = above - ((down < up) | ((down == up) & (above % 2 == 1)))
    return torch.from_numpy(np.copysign(grid[index], values.numpy()))


def w4a8_operands(x, weight):
    """x and the weight as FP8 tensor cores get them, in float64."""
    x = x.detach().cpu().float()
    multipliers = (x.abs().amax(1, keepdim=True) / 448).clamp(min=2.0**-126)
    x, matrix = nearest_e4m3((x * (1 / multipliers)).double()) * multipliers, dense(weight)
    if weight.format == "nvfp4":
        unit = 128 * weight.global_scale.item()
        matrix = nearest_e4m3((matrix / unit).float().double()) * unit
    return x, matrix


def error(found, wanted):
    found, wanted = found.detach().double().cpu(), wanted.detach().double().cpu()
    assert found.shape == wanted.shape
    return ((found - wanted).norm() / wanted.norm()).item()


def assert_accurate(found, wanted):
    # A few outputs can all be unlucky, up to half a unit in the last place.
    assert error(found, wanted) < TOLERANCE[found.dtype] * (1 if found.numel() >= 1000 else 2)


def random_weight(format, rows, columns, scale_bytes=None, global_scale=0.013):
    """All 16 codes, under scale bytes drawn from a range, or given."""
    shape = (rows, columns // BLOCK[format])
    if scale_bytes is None:
        scale_bytes = range(32, 96) if format == "nvfp4" else range(116, 124)
    if isinstance(scale_bytes, range):
        scale_bytes = torch.randint(scale_bytes.start, scale_bytes.stop, shape)
    scales = scale_bytes.expand(shape).to(torch.uint8).contiguous()
    codes = torch.randint(256, (rows, columns // 2), dtype=torch.uint8)
    if format == "mxfp4":
        return FP4Tensor(codes, scales)
    return FP4Tensor(codes, scales.view(torch.float8_e4m3fn), global_scale)


def any_weight(format, rows, columns, global_scale=0.013):
    """FP4 or FP8, with small values that float16 can sum."""
    if format in BLOCK:
        return random_weight(format, rows, columns, global_scale=global_scale)
    weight = random_fp8(format, rows, columns)
    scales = weight.scales - 4 if format == "mxfp8" else (weight.scales + 1e-4) / 16
    return FP8Tensor(weight.codes, scales)


def make_layer(weight, device, bias=None):
    return LAYER[weight.format](weight.to(device), bias)


def assert_same_bytes(found, wanted):
    assert torch.equal(found.codes.view(torch.uint8).cpu(), wanted.codes.view(torch.uint8).cpu())
    assert found.scales.dtype == wanted.scales.dtype
    assert torch.equal(found.scales.view(torch.uint8).cpu(), wanted.scales.view(torch.uint8).cpu())
    if wanted.global_scale is not None:
        assert found.global_scale.dtype == torch.float32
        assert found.global_scale.item() == wanted.global_scale.item()
