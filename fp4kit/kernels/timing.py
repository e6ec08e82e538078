"""How fp4kit times a kernel, for `fp4kit info --benchmark` and the benchmarks."""

import statistics
import time
from collections.abc import Callable, Sequence
from itertools import cycle, islice, pairwise

import torch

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


def host_race(
    contenders: Sequence[Sequence[Callable[[], object]]], per_round: int, rounds: int = 15
) -> list[float]:
    """Each contender's median seconds for a call, going round its calls.

    They take turns, so that a machine's drift falls on all alike.
    """
    queues, times = list(map(cycle, contenders)), [list[float]() for _ in contenders]
    for _ in range(rounds + 1):
        for queue, found in zip(queues, times, strict=True):
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            start = time.perf_counter()
            for call in islice(queue, per_round):
                call()
            found.append((time.perf_counter() - start) / per_round)
    return [statistics.median(found[1:]) for found in times]
