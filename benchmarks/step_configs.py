"""Times configs inside a decode step, for fit.py: python benchmarks/step_configs.py

One projection's config changes at a time. Its timing is the layer's, less the same amount for all
of a case's configs: that which centres them on their estimates outside a step.
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from configs import FUSIONS, Case, Timing, compile_all, ranked, report, save
from timing import random_weight

from fp4kit import kernels
from fp4kit.formats import FP4Tensor
from fp4kit.kernels.cuda import estimate
from fp4kit.kernels.cuda.gpu import Gpu
from fp4kit.kernels.cuda.kernel import Config
from fp4kit.kernels.packing import cuda_gpu
from fp4kit.kernels.step import Attention, Norm, Part, Rope, projection
from fp4kit.kernels.timing import copies_needed, microseconds
from fp4kit.runtime import Feed, Step
from fp4kit.runtime.batch import Batch, GraphSize
from fp4kit.runtime.ops import AddProjection, Attend, Embed, Head, Linear, Project

# Width, query heads, kv heads, head size, the MLP's width.
LAYERS = [
    (960, 15, 5, 64, 2560),
    (2048, 32, 32, 64, 8192),
    (2048, 32, 4, 128, 1536),
    (2560, 32, 8, 128, 9728),
    (3840, 16, 8, 256, 15360),
    (4096, 32, 8, 128, 14336),
    (5120, 40, 10, 128, 17920),
    (5376, 32, 16, 256, 21504),
    (8192, 64, 8, 128, 28672),
]
TOKENS, PAST, MOST = (1, 16, 32, 64), 192, 14


def cases_of(layer: tuple[int, ...], tokens: int) -> list[Case]:
    width, heads, kv_heads, size, inner = layer
    shapes = [
        ((heads + 2 * kv_heads) * size, width),
        (width, heads * size),
        (2 * inner, width),
        (width, inner),
    ]
    return [
        Case("nvfp4", "", tokens, *shape, role) for shape, role in zip(shapes, FUSIONS, strict=True)
    ]


def random_step(layer: tuple[int, ...], device: str) -> Step:
    width, heads, kv_heads, size, inner = layer
    table = torch.randn(max(TOKENS), width, device=device).bfloat16()
    norm, rope = Norm(torch.ones_like(table[0]), 1e-5), Rope(torch.rand(size // 2, device=device))

    def linear(rows: int, columns: int) -> Linear:
        weight = random_weight("nvfp4", rows, columns, device)
        return Linear(None, Part(kernels.pack(FP4Tensor(weight.codes, weight.scales, 1e-3))))

    def ops() -> list:
        return [
            Project(norm, *(linear(n * size, width) for n in (heads, kv_heads, kv_heads))),
            Attend(Attention(heads, kv_heads, size, size**-0.5, rope)),
            AddProjection(linear(width, heads * size), table.dtype),
            Project(norm, linear(inner, width), linear(inner, width), gate=kernels.Gate()),
            AddProjection(linear(width, inner), table.dtype),
        ]

    depth = min(16, copies_needed(sum(case.size.weight_bytes for case in cases_of(layer, 1))))
    head = Head(norm, Linear(lambda x: x @ table.T))
    return Step(Embed(table.__getitem__, table.dtype), [ops() for _ in range(depth)], head)


def measure(step: Step, work: dict[Case, list[Config]], gpu: Gpu) -> Iterator[Timing]:
    tokens = next(iter(work)).m
    cache, ones = step.new_cache(tokens), np.ones(tokens, int)
    cache.lengths += PAST
    cache.reserve(cache.lengths + 1)
    for slab in cache.slabs(0):
        slab.normal_()
    feed = Feed(cache, torch.arange(tokens, device=step.device), ones, PAST * ones, 0 * ones[None])
    size = GraphSize.of(feed)
    batch = Batch.of(size, feed.tokens, torch.from_numpy(size.encode(feed)).to(step.device))

    def layer_time(changes: dict[Case, Config]) -> float:
        chosen = {(case.n, case.k): changes.get(case, configs[0]) for case, configs in work.items()}
        with mock.patch.object(projection, "choose_step_config", lambda *sizes: chosen[sizes[3:5]]):
            return microseconds([lambda: step.launch(batch)]) / len(step.layers)

    layer_time({})  # the clock settles
    for case, configs in work.items():
        times = [layer_time({case: config}) for config in configs]
        rest = np.median(
            np.subtract(
                times,
                [
                    estimate.microseconds(each, gpu, replace(case.size, in_step=False))
                    for each in configs
                ],
            )
        )
        for config, time in zip(configs, times, strict=True):
            yield Timing(case, config, round(max(time - rest, 1), 2), 0)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build/timings.csv"))
    out = parser.parse_args().out
    gpu = cuda_gpu(torch.device("cuda", 0)) if torch.cuda.is_available() else None
    if gpu is None or not gpu.use_wgmma:
        parser.error("it needs a Hopper GPU")
    works = {
        layer: [{case: ranked(gpu, case, MOST) for case in cases_of(layer, m)} for m in TOKENS]
        for layer in LAYERS
    }
    compile_all(gpu, *chain.from_iterable(works.values()))
    timings = []
    for layer, each in works.items():
        step = random_step(layer, "cuda")
        timings += [timing for work in each for timing in measure(step, work, gpu)]
    save(out, gpu, timings)
    report(timings)


if __name__ == "__main__":
    main()
