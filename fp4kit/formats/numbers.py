"""E2M1 codes, and the block scales that MXFP4 and NVFP4 put over them."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
LARGEST_CODE = MAGNITUDES[-1]
LARGEST_E4M3 = 448.0


@dataclass(frozen=True)
class Format:
    name: str
    block_size: int
    scale_dtype: torch.dtype


MXFP4 = Format("mxfp4", 32, torch.uint8)
NVFP4 = Format("nvfp4", 16, torch.float8_e4m3fn)
FORMATS = {format.name: format for format in (MXFP4, NVFP4)}


def get_format(name: str) -> Format:
    if not isinstance(name, str) or name.lower() not in FORMATS:
        raise ValueError(f"unknown format {name!r}: choose {' or '.join(map(repr, FORMATS))}")
    return FORMATS[name.lower()]


def round_to_codes(values: Tensor) -> Tensor:
    """The nearest E2M1 value to each float32 one: ties to even, saturating at 6. No minus zero."""
    clamped = values.clamp(-LARGEST_CODE, LARGEST_CODE)
    binade = (clamped.view(torch.int32) & 0x7F800000).view(torch.float32).clamp_(min=1)
    # Beside 2^22 binades, float32 keeps just one mantissa bit of the value, so the sum rounds it.
    # Half as many again keep the sum in that binade for either sign.
    return clamped.add_(binade, alpha=1.5 * 2**22).sub_(binade, alpha=1.5 * 2**22)


def encode(values: Tensor) -> Tensor:
    """float32 [..., K] to the nearest codes, uint8 [..., K/2]."""
    rounded = round_to_codes(values.abs())
    # The index of a magnitude is the lowest of three lines: 2v up to 2, v + 2 up to 4, v/2 + 4.
    index = torch.minimum(rounded * 2, rounded + 2).minimum(rounded / 2 + 4).to(torch.uint8)
    codes = index | ((values < 0).to(torch.uint8) << 3)
    return codes[..., 0::2] | (codes[..., 1::2] << 4)


def decode(codes: Tensor) -> Tensor:
    """uint8 [..., K/2] to float32 [..., K]."""
    pairs = _pair_table(codes.device).index_select(0, codes.flatten().int())
    return pairs.view(torch.float32).view(*codes.shape[:-1], 2 * codes.shape[-1])


@functools.cache
def _pair_table(device: torch.device) -> Tensor:
    """Both float32 values of each byte, as one int64 so that a look-up moves them together."""
    values = [*MAGNITUDES, *(-value for value in MAGNITUDES)]
    pairs = [(values[byte & 15], values[byte >> 4]) for byte in range(256)]
    return torch.tensor(pairs, dtype=torch.float32, device=device).view(torch.int64).flatten()


def decode_scales(scales: Tensor) -> Tensor:
    """Block scales of either format as float32."""
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()


def nearest_mx_scales(largest: Tensor) -> Tensor:
    """Scale bytes for blocks with these float32 maxima, by compressed-tensors' rule.

    The exponent is floor(log2(largest)) - 2, plus one from a mantissa of 1.75.
    """
    exponents = (largest.view(torch.int32) + (1 << 21)) >> 23
    return (exponents - 2).clamp_(0, 254).to(torch.uint8)


def nearest_nv_scales(largest: Tensor) -> Tensor:
    """E4M3 scales for blocks with these maxima, already divided by the global scale."""
    return (largest / LARGEST_CODE).clamp_(2.0**-9, LARGEST_E4M3).to(torch.float8_e4m3fn)
