"""The settings of the kernels, and what follows from them: threads, memory and macros."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ...formats import Format
from .compiler import Variant
from .layout import PIECE_COLUMNS, piece_bytes

ACTIVATIONS = {torch.bfloat16: "Bfloat16", torch.float16: "Float16"}
EXPAND_THREADS = 256
ROUTE_THREADS = 256
COMBINE_THREADS = 128
TRANSFORM_THREADS = 128
MAX_EXPERTS = 4096
MOST_STAGES = 16  # kMaxStages, in wgmma_ring.cuh
_AT_ONCE = 2**16  # a lead longer than any K
_TOKEN_BYTES = 2 * PIECE_COLUMNS
_FRAGMENT_BYTES = 512

Residual = dict[str, object]  # the fields of the struct in residual.cuh


class Fusion(NamedTuple):
    """What a GEMM does besides one product. problem.cuh explains each."""

    parts: int = 1
    grouped: bool = False
    gated: bool = False
    normed: bool = False
    residual: bool = False
    scaled: bool = False
    rotation: int = 0
    adapted: bool = False

    @property
    def is_paired(self) -> bool:
        return self.gated and self.parts == 2


@dataclass(frozen=True)
class Config:
    """How a product is cut up. The kernels' headers draw what these count."""

    kernel: str  # "mma_gemm" or "wgmma_gemm"
    tokens: int  # that each block takes
    tiles: int  # of 16 rows, the most that a block takes
    k_slices: int  # how many ways a block's warps split K
    split_k: int  # split-K: the blocks of a cluster, each with a part of K
    stages: int
    row_blocks: int
    blocks_per_sm: int  # the occupancy to reach, which caps the registers
    pieces: int = 1  # of 64 columns, that a warp takes from each stage
    in_flight: int = MOST_STAGES  # stages requested early, and by wgmma_gemm at any one time
    lead: int = _AT_ONCE  # stages left to request when the next kernel may start

    @property
    def is_wgmma(self) -> bool:
        return self.kernel == "wgmma_gemm"

    @property
    def batch_steps(self) -> int:
        """Multiplies that wgmma commits together: a whole piece's, where registers allow."""
        roomy = self.blocks_per_sm == 1 or self.tiles * self.k_slices <= 8
        return 4 if self.pieces > 1 and roomy else 2

    @property
    def consumer_registers(self) -> int:
        """What wgmma's consumers get by taking the producer's registers, or 0 if they need not."""
        groups = self.tiles * self.k_slices // 4
        at_launch = 512 // ((groups + 1) * self.blocks_per_sm) // 8 * 8
        if not self.is_wgmma or self.blocks_per_sm > 1 or self.tokens // 2 + 64 <= at_launch:
            return 0
        return min(240, (at_launch * (groups + 1) - 24) // groups // 8 * 8)

    @property
    def threads(self) -> int:
        if not self.is_wgmma:
            return 32 * self.k_slices
        return 32 * self.tiles * self.k_slices + (128 if self.consumer_registers else 32)

    def stage_bytes(self, format: Format | None) -> int:
        column = self.tiles * piece_bytes(format) + self.tokens * _TOKEN_BYTES
        size = self.k_slices * self.pieces * column
        return -(-size // 1024) * 1024 if self.is_wgmma else size

    def shared_bytes(self, format: Format | None) -> int:
        """The ring, or the epilogue's inbox that overlays it if that is larger."""
        slices = self.k_slices * self.split_k
        owned = -(-self.tiles * -(-self.tokens // 8) // self.split_k)
        inbox = owned * slices * _FRAGMENT_BYTES if slices > 1 else 0
        return max(self.stages * self.stage_bytes(format), inbox)

    def variant(
        self,
        arch: str,
        format: Format | None,
        dtype: torch.dtype,
        rows: Sequence[int],
        fusion: Fusion = Fusion(),  # noqa: B008
        output: torch.dtype | None = None,
    ) -> Variant:
        macros: dict[str, object] = {
            "output": ACTIVATIONS[output or dtype],
            **type_macros(format, dtype),
            **{name: int(value) for name, value in fusion._asdict().items()},
            "even_rows": int(all(each % 2 == 0 for each in rows)),
            "tokens": self.tokens,
            "tiles": self.tiles,
            "k_slices": self.k_slices,
            "split_k": self.split_k,
            "blocks_per_sm": self.blocks_per_sm,
        }
        if self.is_wgmma:
            macros |= _wgmma_macros(self.tokens, dtype) | {
                "pieces": self.pieces,
                "batch_steps": self.batch_steps,
                "threads": self.threads,
                "consumer_registers": self.consumer_registers,
            }
        else:
            macros |= {
                "stages": self.stages,
                "early_stages": min(self.stages, self.in_flight),
                "shared_bytes": self.shared_bytes(format),
            }
        return Variant.of(self.kernel, arch, **macros)


@functools.cache
def shuffle_variant(arch: str, format: Format) -> Variant:
    return Variant.of("shuffle", arch, format=format.name.title())


@functools.cache
def expand_variant(arch: str, format: Format, dtype: torch.dtype) -> Variant:
    return Variant.of("expand", arch, **type_macros(format, dtype), threads=EXPAND_THREADS)


@functools.cache
def route_variant(arch: str) -> Variant:
    return Variant.of("route", arch, threads=ROUTE_THREADS, max_experts=MAX_EXPERTS)


@functools.cache
def combine_variant(arch: str, dtype: torch.dtype, wide_weights: bool) -> Variant:
    macros = {"wide_weights": int(wide_weights)}
    return Variant.of(
        "combine", arch, activation=ACTIVATIONS[dtype], **macros, threads=COMBINE_THREADS
    )


@functools.cache
def rounding_variant(
    arch: str, format: Format, dtype: torch.dtype, threads: int, in_flight: int
) -> Variant:
    macros = {"threads": threads, "in_flight": in_flight}
    return Variant.of("round_activations", arch, **type_macros(format, dtype), **macros)


@functools.cache
def transform_variant(arch: str, dtype: torch.dtype, size: int) -> Variant:
    macros = {"activation": ACTIVATIONS[dtype], "size": size, "threads": TRANSFORM_THREADS}
    return Variant.of("transform", arch, **macros)


def type_macros(format: Format | None, dtype: torch.dtype) -> dict[str, object]:
    name = format.name.title().replace("-", "") if format else "Dense"
    return {"format": name, "activation": ACTIVATIONS[dtype]}


def _wgmma_macros(tokens: int, dtype: torch.dtype) -> dict[str, object]:
    count, kind = tokens // 2, "bf16" if dtype == torch.bfloat16 else "f16"
    *operands, b = (f"%{i}" for i in range(count + 5))
    sums, a = ", ".join(operands[:count]), ", ".join(operands[count:])
    name = f"wgmma.mma_async.sync.aligned.m64n{tokens}k16.f32.{kind}.{kind}"
    return {
        "wgmma_instruction": f'"{name} {{{sums}}}, {{{a}}}, {b}, 1, 1, 1, 0;"',
        "wgmma_sums": ", ".join(f'"+f"(sums[{i // 4}][{i % 4}])' for i in range(count)),
    }
