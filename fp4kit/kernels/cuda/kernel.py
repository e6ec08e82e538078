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
SCALE_THREADS = 256
FINISH_TOKENS = 16  # that a block of finish_gemm takes
MAX_EXPERTS = 4096
MOST_STAGES = 16  # kMaxStages, in wgmma_ring.cuh
_AT_ONCE = 2**16  # a lead longer than any K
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

    kernel: str  # "mma_gemm", "tiled_gemm" or "wgmma_gemm"
    tokens: int  # that each block takes
    tiles: int  # of 16 rows, the most that a block takes
    k_slices: int  # how many ways a block's warps split K
    split_k: int  # split-K: the blocks of a cluster, each with a part of K
    stages: int
    row_blocks: int
    blocks_per_sm: int  # the occupancy to reach, which caps the registers
    pieces: int = 1  # of 64 columns, that a warp takes from each stage
    in_flight: int = MOST_STAGES  # stages that mma_gemm requests early, wgmma_gemm at a time
    lead: int = _AT_ONCE  # stages left to request when the next kernel may start
    stream_k: int = 0  # Stream-K's persistent blocks or pairs, or 0 for a block a job
    shares_jobs: bool = False  # whether those split the jobs that fill no whole wave
    fp8_input: bool = False  # W4A8
    multicast: int = 1  # row blocks that share their loads of x: 1, or 2 for a pair
    prefetched: int = 0  # pieces of each tile that wgmma_gemm sends to L2 as it starts

    @property
    def is_wgmma(self) -> bool:
        return self.kernel == "wgmma_gemm"

    @property
    def cluster_blocks(self) -> int:
        return self.split_k * self.multicast

    @property
    def stage_pieces(self) -> int:
        return self.k_slices * self.pieces

    @property
    def token_bytes(self) -> int:
        """Of one piece's columns."""
        return PIECE_COLUMNS * (1 if self.fp8_input else 2)

    def share_out(self, jobs: int, stages: int) -> tuple[int, int, int]:
        """Stream-K's whole jobs, its shared jobs, and the blocks that share those."""
        shared = jobs % self.stream_k if self.shares_jobs else 0
        # Shorter parts would cost more to add up than they save.
        sharers = min(self.stream_k, shared * min(stages // 2, 16))
        return (jobs - shared, shared, sharers) if sharers > shared else (jobs, 0, 0)

    @property
    def batch_steps(self) -> int:
        """Multiplies that wgmma commits together: a whole piece's, where registers allow."""
        roomy = self.blocks_per_sm == 1 or self.tiles * self.k_slices <= 8
        return 4 if self.pieces > 1 + self.fp8_input and roomy else 2

    @property
    def producer_registers(self) -> int:
        return 32 if self.stream_k else 24

    @property
    def consumer_registers(self) -> int:
        """What wgmma's consumers get by taking the producer's registers, or 0 if they need not."""
        groups = self.tiles * self.k_slices // 4
        at_launch = 512 // ((groups + 1) * self.blocks_per_sm) // 8 * 8
        if not self.is_wgmma or self.blocks_per_sm > 1 or self.tokens // 2 + 64 <= at_launch:
            return 0
        return min(240, (at_launch * (groups + 1) - self.producer_registers) // groups // 8 * 8)

    @property
    def threads(self) -> int:
        if not self.is_wgmma:
            return 32 * (self.k_slices if self.kernel == "mma_gemm" else self.tiles)
        return 32 * self.tiles * self.k_slices + (128 if self.consumer_registers else 64)

    def stage_bytes(self, format: Format | None) -> int:
        column = self.tiles * piece_bytes(format) + self.tokens * self.token_bytes
        rings = self.k_slices if self.kernel == "mma_gemm" else 1
        alignment = 1024 if self.is_wgmma else 128 * rings
        return -(-self.stage_pieces * column // alignment) * alignment

    def shared_bytes(self, format: Format | None) -> int:
        """The ring, or the epilogue's inbox that overlays it if that is larger."""
        slices = self.k_slices * self.split_k
        owned = -(-self.tiles * -(-self.tokens // 8) // self.split_k)
        has_inbox = slices > 1 or self.kernel == "tiled_gemm"
        inbox = owned * slices * _FRAGMENT_BYTES if has_inbox else 0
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
            **type_macros(format, torch.float16 if self.fp8_input else dtype),
            **{name: int(value) for name, value in fusion._asdict().items()},
            "even_rows": int(all(each % 2 == 0 for each in rows)),
            "tokens": self.tokens,
            "tiles": self.tiles,
            "k_slices": self.k_slices,
            "split_k": self.split_k,
            "blocks_per_sm": self.blocks_per_sm,
            "pieces": self.pieces,
            "stream_k": int(self.stream_k > 0),
            "fp8_input": int(self.fp8_input),
            "multicast": self.multicast,
        }
        if self.is_wgmma:
            macros |= _wgmma_macros(self.tokens, dtype, format if self.fp8_input else None) | {
                "batch_steps": self.batch_steps,
                "threads": self.threads,
                "consumer_registers": self.consumer_registers,
                "producer_registers": self.producer_registers,
            }
        else:
            macros |= {
                "stages": self.stages,
                "early_stages": min(self.stages, self.in_flight),
                "shared_bytes": self.shared_bytes(format),
            }
        return Variant.of(self.kernel, arch, **macros)

    def finish(self) -> "Config":
        """That of the kernel which adds up Stream-K's shared jobs."""
        sizes = (FINISH_TOKENS, self.tiles, 1, 1, 0, 0, 1)
        return Config("finish_gemm", *sizes, fp8_input=self.fp8_input, multicast=self.multicast)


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
def fp8_rounding_variant(arch: str, dtype: torch.dtype, threads: int, turns: int) -> Variant:
    macros = {"activation": ACTIVATIONS[dtype], "threads": threads, "turns": turns}
    return Variant.of("round_to_fp8", arch, **macros)


@functools.cache
def scale_variant(arch: str, dtype: torch.dtype, whole_quads: bool) -> Variant:
    macros = {"output": ACTIVATIONS[dtype], "whole_quads": int(whole_quads)}
    return Variant.of("scale_sums", arch, **macros, threads=SCALE_THREADS)


@functools.cache
def transform_variant(arch: str, dtype: torch.dtype, size: int) -> Variant:
    macros = {"activation": ACTIVATIONS[dtype], "size": size, "threads": TRANSFORM_THREADS}
    return Variant.of("transform", arch, **macros)


def type_macros(format: Format | None, dtype: torch.dtype) -> dict[str, object]:
    name = format.name.title().replace("-", "") if format else "Dense"
    return {"format": name, "activation": ACTIVATIONS[dtype]}


def _wgmma_macros(tokens: int, dtype: torch.dtype, narrowed: Format | None) -> dict[str, object]:
    """`narrowed` is the format of weights that are decoded to FP8."""
    count, kind = tokens // 2, "bf16" if dtype == torch.bfloat16 else "f16"
    *operands, b = (f"%{i}" for i in range(count + 5))
    sums, a = ", ".join(operands[:count]), ", ".join(operands[count:])
    kinds, flags = f"k16.f32.{kind}.{kind}", "1, 1, 1, 0"
    if narrowed:
        kinds, flags = f"k32.f32.{'e4m3' if narrowed.has_global_scale else 'e5m2'}.e4m3", "1, 1, 1"
    name = f"wgmma.mma_async.sync.aligned.m64n{tokens}{kinds}"
    return {
        "wgmma_instruction": f'"{name} {{{sums}}}, {{{a}}}, {b}, {flags};"',
        "wgmma_sums": ", ".join(f'"+f"(sums[{i // 4}][{i % 4}])' for i in range(count)),
    }
