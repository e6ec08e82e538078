"""E2M1 and E4M3 codes, and the block scales that each format puts over them."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
LARGEST_CODE = MAGNITUDES[-1]
LARGEST_E4M3 = 448.0
RUN_ROWS = 8  # of packed block FP8, which have two rows of scales between them (row_groups.py)


@dataclass(frozen=True)
class Format:
    """A weight is worth its code, times its block's scale, times a global scale if there is one."""

    name: str
    block_size: int  # the columns that share a scale, or 0 for a whole row
    scale_dtype: torch.dtype  # uint8 holds an exponent
    code_bits: int = 4
    has_global_scale: bool = False

    @property
    def code_dtype(self) -> torch.dtype:
        return torch.uint8 if self.code_bits == 4 else torch.float8_e4m3fn

    @property
    def has_row_scales(self) -> bool:
        return self.block_size == 0

    @property
    def has_exponent_scales(self) -> bool:
        """Whether its scales are powers of two, in E8M0, as in the MX formats."""
        return self.scale_dtype == torch.uint8

    @property
    def has_float_blocks(self) -> bool:
        """Whether blocks have float32 scales, whose product with a code does not fit 16 bits."""
        return self.block_size > 0 and self.scale_dtype == torch.float32

    def code_bytes(self, columns: int) -> int:
        return columns * self.code_bits // 8

    def blocks(self, columns: int) -> int:
        return -(-columns // self.block_size) if self.block_size else 1

    def row_bytes(self, columns: int) -> int:
        """Packed, and so with only its share of scales that several rows have."""
        sharers = RUN_ROWS // 2 if self.has_float_blocks else 1
        scale_bytes = self.blocks(columns) * self.scale_dtype.itemsize
        return self.code_bytes(columns) + scale_bytes // sharers

    def misfit(self, columns: int) -> str | None:
        """Why a row of this length is no whole number of blocks, if it is not."""
        if self.block_size and columns % self.block_size:
            return f"K = {columns} is not a multiple of {self.name}'s block of {self.block_size}"
        return None


MXFP4 = Format("mxfp4", 32, torch.uint8)
NVFP4 = Format("nvfp4", 16, torch.float8_e4m3fn, has_global_scale=True)
FP8 = Format("fp8", 0, torch.float32, code_bits=8)
MXFP8 = Format("mxfp8", 32, torch.uint8, code_bits=8)
# Checkpoints give 128 rows one scale. An FP8Tensor has a copy for each row, until it is packed.
BLOCK_FP8 = Format("block-fp8", 128, torch.float32, code_bits=8)

FORMATS = {format.name: format for format in (MXFP4, NVFP4)}  # the FP4 ones
FP8_FORMATS = {format.name: format for format in (FP8, MXFP8, BLOCK_FP8)}
_ALL = FORMATS | FP8_FORMATS
# Blocks of 128 by 128 serve FP8 tensor cores, which we do not use, so they are only loaded.
_TARGETS = {name: format for name, format in _ALL.items() if not format.has_float_blocks}


def get_format(name: str) -> Format:
    return _find(name, _ALL)


def target_format(name: str) -> Format:
    """One that weights can be quantized to."""
    return _find(name, _TARGETS)


def fp4_format(name: str) -> Format:
    return _find(name, FORMATS)


def _find(name: str, formats: dict[str, Format]) -> Format:
    if not isinstance(name, str) or name.lower() not in formats:
        raise ValueError(f"unknown format {name!r}: choose {' or '.join(map(repr, formats))}")
    return formats[name.lower()]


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
    """uint8 [..., K/2], or E4M3 [..., K], to float32 [..., K]."""
    if codes.dtype != torch.uint8:
        return codes.float()
    pairs = _pair_table(codes.device).index_select(0, codes.flatten().int())
    return pairs.view(torch.float32).view(*codes.shape[:-1], 2 * codes.shape[-1])


@functools.cache
def _pair_table(device: torch.device) -> Tensor:
    """Both float32 values of each byte, as one int64 so that a look-up moves them together."""
    values = [*MAGNITUDES, *(-value for value in MAGNITUDES)]
    pairs = [(values[byte & 15], values[byte >> 4]) for byte in range(256)]
    return torch.tensor(pairs, dtype=torch.float32, device=device).view(torch.int64).flatten()


def decode_scales(scales: Tensor) -> Tensor:
    """Block scales of any format as float32."""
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
