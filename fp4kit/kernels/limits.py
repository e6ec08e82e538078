"""The sizes and activations that the GPU kernels take."""

import warnings

import torch

from ..formats import Format, get_format
from .backend import PackedWeight

# A grid's second axis counts row blocks, and offsets within a block are 32 bits.
MAX_FEATURES = 1_000_000


def float16_binades(format: Format) -> int:
    """How far below its row's largest a block's exponent may lie, and decode exactly in float16."""
    return 24 if format.code_bits == 4 else 22


def check_features(rows: int, columns: int) -> None:
    if max(rows, columns) > MAX_FEATURES:
        raise ValueError(f"N and K may be at most {MAX_FEATURES:,}, not {rows} and {columns}")


def has_kernel(dtype: torch.dtype, weight: PackedWeight) -> bool:
    """Warns if not."""
    if dtype is torch.bfloat16 or (dtype is torch.float16 and weight.fits_16_bits):
        return True
    cause = f"{dtype} activations"
    if dtype is torch.float16:
        binades = float16_binades(get_format(weight.format))
        cause += f" with a row of {weight.format.upper()} scales over {binades} binades apart"
    warnings.warn(
        f"fp4kit: {cause} take an exact but slow path. Use bfloat16 for speed.", stacklevel=1
    )
    return False


def has_whole_tiles(weight: PackedWeight, experts: int) -> bool:
    """Whether each expert starts a tile of 16 rows, as a grouped kernel needs. Warns if not."""
    rows = weight.rows // experts
    if rows % 16:
        warnings.warn(
            f"fp4kit: experts of {rows} rows take an exact but slow path. Pad them to a multiple "
            "of 16 for speed.",
            stacklevel=1,
        )
    return rows % 16 == 0
