"""What the benchmarks share: shapes, random weights, and the timing of calls apart."""

import functools
from collections.abc import Callable, Sequence

import torch

from fp4kit.formats import FP4Tensor, FP8Tensor, QuantizedTensor, get_format
from fp4kit.kernels.timing import microseconds

LARGE = [(4096, 4096), (6144, 4096), (28672, 4096), (4096, 14336), (8192, 28672)]  # N, K
# N and K of real layers. The estimate is fitted to 14 of them inside a step, but to only
# (5376, 21504) as a plain product.
REAL = [
    *((4608, 3584), (3584, 3584), (37888, 3584)),  # Qwen2.5-7B
    *((6144, 2560), (2560, 4096), (19456, 2560), (2560, 9728)),  # Qwen3-4B
    *((7680, 5120), (5120, 5120), (35840, 5120), (5120, 17920)),  # Phi-4
    *((16384, 5376), (5376, 8192), (5376, 21504)),  # Gemma-4-31B
    *((3072, 2048), (16384, 2048), (2048, 8192)),  # Llama-3.2-1B
    *((5120, 3072), (3072, 8192)),  # Llama-3.2-3B
    *((1536, 7168), (7168, 16384)),  # DeepSeek-V3
]
SMALL = [  # M, N, K
    (4, 2880, 512),
    (16, 2112, 7168),
    (32, 4096, 512),
    (32, 2880, 512),
    (64, 7168, 2048),
    (256, 3072, 1536),
]


def microseconds_apart(calls: Sequence[Callable[[], object]]) -> float:
    """The same with a one-block torch kernel after each call, less the time of those alone."""
    foreign, alone = _foreign_kernel()
    return 2 * microseconds([each for call in calls for each in (call, foreign)]) - alone


@functools.cache
def _foreign_kernel() -> tuple[Callable[[], object], float]:
    call = torch.ones(32, device="cuda").neg_
    return call, microseconds([call] * 200)


def random_weight(format: str, rows: int, columns: int, device: str = "cuda") -> QuantizedTensor:
    """All 16 codes of FP4 or normally distributed ones of FP8, under scales of four binades."""
    spec = get_format(format)
    if spec.code_bits == 8:
        codes = torch.randn(rows, columns, device=device).mul_(100).clamp_(-448, 448)
        exponents = 113 + 4 * torch.rand(rows, spec.blocks(columns), device=device)
        if spec.has_float_blocks:  # as in a checkpoint, 128 rows share them
            exponents = exponents[torch.arange(rows, device=device) // 128]
        scales = exponents.byte() if spec.has_exponent_scales else 2 ** (exponents - 127)
        return FP8Tensor(codes.to(spec.code_dtype), scales)
    low, high, global_scale = (48, 80, 0.01) if format == "nvfp4" else (119, 123, None)
    codes = torch.randint(256, (rows, columns // 2), dtype=torch.uint8, device=device)
    shape = (rows, columns // spec.block_size)
    scales = torch.randint(low, high, shape, dtype=torch.uint8, device=device)
    return FP4Tensor(codes, scales.view(spec.scale_dtype), global_scale)
