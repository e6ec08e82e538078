"""The Triton kernel's tiles, from the GPU and the product's size."""

from typing import NamedTuple

from ...formats import Format
from .layout import padded_size

TOKEN_BLOCKS = (16, 32, 64, 128)
_MOST_SPLITS = 16


class Target(NamedTuple):
    arch: str  # "gfx950" or "sm_100", say
    units: int  # SMs, or AMD's compute units

    @property
    def is_blackwell(self) -> bool:
        return self.arch.startswith("sm_") and int(self.arch[3:]) >= 100


class TritonConfig(NamedTuple):
    """What one program takes at a time."""

    tokens: int
    rows: int
    columns: int
    split_k: int
    dot_scaled: bool  # whether FP4 goes into the multiply as it is, rather than decoded
    warps: int
    stages: int


def token_block(tokens: int) -> int:
    return next((size for size in TOKEN_BLOCKS if size >= tokens), TOKEN_BLOCKS[-1])


def choose_config(
    target: Target,
    format: Format,
    size: tuple[int, int, int],
    rounded: bool,
    expert_block: int | None = None,
) -> TritonConfig:
    """`size` is M, N and K. For experts, the routing has fixed the tokens a block."""
    tokens, (rows, columns) = size[0], padded_size(*size[1:])
    # Triton emulates MXFP4 where the hardware lacks it, but compiles NVFP4 for Blackwell alone.
    dot_scaled = rounded and (not format.has_global_scale or target.is_blackwell)
    # Each block of rows rounds its tokens anew, so W4A4 wants more rows and fewer tokens.
    block = expert_block or token_block(min(tokens, 64) if rounded else tokens)
    # Blackwell's tensor cores take FP4 only in tiles of 128 rows.
    block_rows = 128 if block >= 64 or rounded else 64
    # 128 columns of FP8 are as many bytes as 256 of FP4, and one block of block FP8.
    block_columns = 256 if columns % 256 == 0 and block <= 32 and format.code_bits == 4 else 128
    programs = -(-tokens // block) * -(-rows // block_rows)
    split_k = min(2 * target.units // programs, columns // block_columns // 2, _MOST_SPLITS)
    warps, stages = (8 if block == 128 else 4), (3 if target.arch.startswith("sm_") else 2)
    return TritonConfig(
        block,
        block_rows,
        block_columns,
        1 if expert_block else max(1, split_k),
        dot_scaled,
        warps,
        stages,
    )


Config = TritonConfig  # its name in 0.2.0
