"""How the benchmarks time a kernel, and the shapes and random weights that they share."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from itertools import cycle, islice, pairwise

import torch

from fp4kit.formats import FP4Tensor, FP8Tensor, QuantizedTensor, get_format

LARGE = [(4096, 4096), (6144, 4096), (28672, 4096), (4096, 14336), (8192, 28672)]  # N, K
SMALL = [  # M, N, K
    (4, 2880, 512),
    (16, 2112, 7168),
    (32, 4096, 512),
    (32, 2880, 512),
    (64, 7168, 2048),
    (256, 3072, 1536),
]
COLD_BYTES = 200_000_000  # four times an H100's L2
REPLAYS = 9


def copies_needed(nbytes: int) -> int:
    """How many copies of a weight to go round, so that none is still in L2 at its next turn."""
    return max(8, COLD_BYTES // nbytes + 1)


def microseconds(calls: Sequence[Callable[[], object]]) -> float:
    """Time for one call: all of them back to back in a CUDA graph, median of the replays."""
    calls[0]()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        calls[0]()  # cuBLAS sets up a workspace for each new stream
        graph.capture_begin()
        for call in calls:
            call()
        graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 3)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    times = [start.elapsed_time(end) for start, end in pairwise(events[2:])]
    return statistics.median(times) * 1e3 / len(calls)


def microseconds_apart(calls: Sequence[Callable[[], object]]) -> float:
    """The same with a one-block torch kernel after each call, less the time of those alone."""
    foreign, alone = _foreign_kernel()
    return 2 * microseconds([each for call in calls for each in (call, foreign)]) - alone


@functools.cache
def _foreign_kernel() -> tuple[Callable[[], object], float]:
    call = torch.ones(32, device="cuda").neg_
    return call, microseconds([call] * 200)


def host_race(
    contenders: Sequence[Sequence[Callable[[], object]]], per_round: int, rounds: int = 15
) -> list[float]:
    """Each contender's median seconds for a call, going round its calls.

    They take turns, so that a machine's drift falls on all alike.
    """
    queues, times = list(map(cycle, contenders)), [[] for _ in contenders]
    for _ in range(rounds + 1):
        for queue, found in zip(queues, times, strict=True):
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            start = time.perf_counter()
            for call in islice(queue, per_round):
                call()
            found.append((time.perf_counter() - start) / per_round)
    return [statistics.median(found[1:]) for found in times]


def random_weight(format: str, rows: int, columns: int, device: str = "cuda") -> QuantizedTensor:
    """All 16 codes of FP4 or normally distributed ones of FP8, under scales of four binades."""
    spec = get_format(format)
    if spec.code_bits == 8:
        codes = torch.randn(rows, columns, device=device).mul_(100).clamp_(-448, 448)
        exponents = 113 + 4 * torch.rand(rows, spec.blocks(columns), device=device)
        if spec.has_float_blocks:  # as in a checkpoint, 128 rows share them
            exponents = exponents[torch.arange(rows, device=device) // 128]
        scales = exponents.byte() if spec.scale_dtype == torch.uint8 else 2 ** (exponents - 127)
        return FP8Tensor(codes.to(spec.code_dtype), scales)
    low, high, global_scale = (48, 80, 0.01) if format == "nvfp4" else (119, 123, None)
    codes = torch.randint(256, (rows, columns // 2), dtype=torch.uint8, device=device)
    shape = (rows, columns // spec.block_size)
    scales = torch.randint(low, high, shape, dtype=torch.uint8, device=device)
    return FP4Tensor(codes, scales.view(spec.scale_dtype), global_scale)
