"""How close the rule comes to the best of its candidates: python benchmarks/configs.py

It adds every timing to a table, which fit.py reads. FP4KIT_BACKEND=mma times that back end.
"""

import argparse
import csv
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, fields, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import torch
from timing import LARGE, SMALL, microseconds_apart, random_weight

from fp4kit import kernels
from fp4kit.formats import FORMATS, FP8_FORMATS, get_format, narrowed, round_to_fp8
from fp4kit.kernels.cuda import compiler, estimate
from fp4kit.kernels.cuda.candidates import candidates
from fp4kit.kernels.cuda.gpu import Gpu
from fp4kit.kernels.cuda.heuristics import size_of
from fp4kit.kernels.cuda.kernel import Config, Fusion
from fp4kit.kernels.packing import cuda_gpu
from fp4kit.kernels.timing import copies_needed, microseconds

SHAPES = [  # N, K
    *LARGE,
    *dict.fromkeys(shape[1:] for shape in SMALL),
    *((1024, 4096), (1536, 8960), (2048, 2048), (3584, 18944), (5120, 8192), (8192, 1024)),
    *((8192, 3584), (8192, 8192), (11008, 4096), (14336, 4096), (18944, 3584)),
    *((5376, 21504), (21504, 5376), (576, 1536), (512, 7168)),
    *((34816, 5120), (30720, 3840), (3840, 15360), (5120, 13824)),
]
TOKENS = (4, 16, 32, 48, 64, 96, 128, 160, 192, 256, 512)
MOST_APART = 32  # tokens. Beyond them, configs rank the same apart as back to back.
SLACK = 1.4  # candidates whose estimate is worse than this times the least are not timed
FUSIONS = {
    "qkv": Fusion(3, normed=True),
    "o": Fusion(residual=True),
    "up": Fusion(2, gated=True, normed=True),
    "down": Fusion(residual=True),
}


class Case(NamedTuple):
    format: str
    activations: str
    m: int
    n: int
    k: int
    role: str = ""  # the projection of a decode step that it is, if any

    @property
    def size(self) -> estimate.Size:
        size = size_of(get_format(self.format), self.m, self.n, self.k, self.activations)
        return replace(size, ways=1 + (self.role == "up"), in_step=bool(self.role))


class Timing(NamedTuple):
    case: Case
    config: Config
    microseconds: float
    apart: float  # or 0, where that is not timed


def ranked(gpu: Gpu, case: Case, most: int) -> list[Config]:
    """The rule's choice comes first. Kinds take turns, so that the estimate hides none."""
    times = {
        each: estimate.microseconds(each, gpu, case.size) for each in candidates(gpu, case.size)
    }
    seen, turns = [], {}
    for each in sorted(times, key=times.__getitem__):
        kind = (each.kernel, each.fp8_input, bool(each.stream_k), each.shares_jobs, each.multicast)
        if times[each] <= SLACK * min(times.values()):
            turns[each] = seen.count(kind)
            seen.append(kind)
    return sorted(turns, key=turns.__getitem__)[:most]


def compile_all(gpu: Gpu, *works: dict[Case, list[Config]]) -> None:
    variants = {
        each.variant(
            gpu.arch,
            get_format(case.format),
            torch.bfloat16,
            [case.n],
            FUSIONS[case.role] if case.role else Fusion(scaled=each.fp8_input),
        )
        for work in works
        for case, configs in work.items()
        for config in configs
        for each in (config, config.finish())[: 1 + config.shares_jobs]
    }
    with ThreadPoolExecutor() as pool:
        list(pool.map(compiler.build, variants))


def measure(gpu: Gpu, work: dict[Case, list[Config]]) -> Iterator[Timing]:
    from fp4kit.kernels.cuda import activations, gemm  # they need cuda-bindings

    def call(launch: gemm.Gemm, x: torch.Tensor, data: torch.Tensor, y: torch.Tensor) -> None:
        x, scales = activations.round_to_fp8(gpu, x) if launch.config.fp8_input else (x, None)
        launch(x, data, None, y, True, 0, 0 if scales is None else scales.data_ptr())

    for (format, *shape), cases in groupby(work, lambda case: (case.format, case.n, case.k)):
        weight = random_weight(format, *shape)
        data = kernels.pack(weight).data
        copies = [data.clone() for _ in range(copies_needed(weight.nbytes))]
        for case in cases:
            x = torch.randn(case.m, case.k, device="cuda").bfloat16()
            wanted = {False: (x.float() @ weight.dequantize().T, 2e-3)}
            if case.activations:
                values, multipliers = round_to_fp8(x)
                sums = values.float() @ narrowed(weight).dequantize().T
                wanted[True] = (sums * multipliers, 2e-2)
            for config in work[case]:
                size = (case.m, (case.n,), case.k)
                launch = gemm.Gemm(config, gpu, 0, weight.spec, x.dtype, size)
                exact, tolerance = wanted[config.fp8_input]
                y = x.new_full(exact.shape, torch.nan)
                calls = [partial(call, launch, x, each, y) for each in copies]
                found = microseconds(calls)
                if not (error := (y - exact).norm() / exact.norm()) < tolerance:
                    raise RuntimeError(f"{config} is off by {error:.2g} at {case}")
                apart = microseconds_apart(calls) if case.m <= MOST_APART and gpu.use_wgmma else 0
                yield Timing(case, config, round(found, 2), round(apart, 2))
                time.sleep(
                    min(found * 1e-4, 0.02)
                )  # unbroken work would make the GPU lower its clock


def save(path: Path, gpu: Gpu, timings: list[Timing]) -> None:
    settings = [field.name for field in fields(Config)]
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        if not file.tell():
            writer.writerow(["arch", *Case._fields, *settings, *Timing._fields[2:]])
        for case, config, *times in timings:
            kernel, *numbers = astuple(config)
            writer.writerow([gpu.arch, *case, kernel, *map(int, numbers), *times])


def summary(losses: list[float]) -> str:
    return (
        f"{len(losses)} cases: the rule's choice takes {geometric_mean(losses):.3f} times the "
        f"best one's time, and {max(losses):.2f} at worst"
    )


def report(timings: list[Timing]) -> None:
    times = {
        case: [each.microseconds for each in group]
        for case, group in groupby(timings, lambda each: each.case)
    }
    print(torch.cuda.get_device_name(), summary([each[0] / min(each) for each in times.values()]))
    for tokens in sorted({case.m for case in times}):
        found = [each for case, each in times.items() if case.m == tokens]
        chosen, best = geometric_mean(each[0] for each in found), geometric_mean(map(min, found))
        print(f"M = {tokens}: {chosen:.1f} us with the rule's choices, {best:.1f} with the best")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build/timings.csv"))
    parser.add_argument("--format", choices=FORMATS | FP8_FORMATS, default="nvfp4")
    parser.add_argument("--activations", choices=["fp8"], default="")
    parser.add_argument("--large", action="store_true", help="only the five large shapes")
    parser.add_argument("--tokens", type=int, nargs="+", default=TOKENS)
    parser.add_argument("--most", type=int, default=16, help="candidates to time in each case")
    arguments = parser.parse_args()
    gpu = cuda_gpu(torch.device("cuda", 0)) if torch.cuda.is_available() else None
    if gpu is None:
        parser.error("it needs an NVIDIA GPU")
    torch.manual_seed(0)
    cases = [
        Case(arguments.format, arguments.activations, tokens, *shape)
        for shape in (LARGE if arguments.large else SHAPES)
        for tokens in arguments.tokens
    ]
    work = {case: ranked(gpu, case, arguments.most) for case in cases}
    compile_all(gpu, work)
    results = list(measure(gpu, work))
    save(arguments.out, gpu, results)
    report(results)


if __name__ == "__main__":
    main()
