"""Times packed layers beside dense ones, and on a GPU beside Humming: python benchmarks/linear.py

Every result is checked before it is timed. docs/performance.md has the method.
"""

import argparse
import copy
import json
import multiprocessing
import os
import random
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import linear_cpu
import torch
from linear_report import APART, GROUPS, Result, closest, plot, tables
from timing import LARGE, REAL, SMALL, microseconds_apart, random_weight
from torch import Tensor, nn
from tqdm import tqdm

from fp4kit.formats import FEWEST_FP8_TOKENS, FORMATS, QuantizedTensor
from fp4kit.kernels.timing import copies_needed, host_race, microseconds
from fp4kit.plugin.layers.linear import LAYERS

Layer = Callable[[Tensor], Tensor]
# Given M, the ways to run a weight, each over enough copies to keep L2 cold.
Contender = Callable[[int], list[list[Layer]]]
HUMMING_TOKENS = 256  # above this, cuBLAS is the one to match
# bf16 rounds the weights, Humming its partial sums, and W4A8 the activations.
TOLERANCES = {"fp4kit": 2e-3, "bf16": 5e-3, "humming": 1e-2, "w4a8": 5e-2, "mma": 2e-3}
Job = tuple[str, tuple[int, int], dict[int, str]]  # a format, a shape, and the group of each M


def copies(layer: nn.Module, nbytes: int) -> list[Layer]:
    return [copy.deepcopy(layer) for _ in range(copies_needed(nbytes))]


def ours(weight: QuantizedTensor, activations: str | None = None) -> Contender:
    layers = copies(LAYERS[weight.format](weight, None, activations), weight.nbytes)
    return lambda _: [layers]


def portable(weight: QuantizedTensor) -> Contender:
    """The back end that every NVIDIA card gets."""
    with mock.patch.dict(os.environ, FP4KIT_BACKEND="mma"):
        return ours(weight)


def cublas(weight: QuantizedTensor) -> Contender:
    layer = linear_cpu.dense_layer(weight.dequantize(torch.bfloat16))
    layers = copies(layer, layer.weight.nbytes)
    return lambda _: [layers]


def humming_form(weight: QuantizedTensor) -> tuple[dict[str, object], dict[str, Tensor]]:
    """Its weight config, and its tensors."""
    spec, scales = weight.spec, weight.scales
    scheme: dict[str, object] = {"dtype": "float4e2m1" if spec.code_bits == 4 else "float8e4m3"}
    scheme["group_size"], tensors = spec.block_size, {"weight": weight.codes.view(torch.int32)}
    if weight.global_scale is not None:
        scheme |= {"scale_dtype": "float8e4m3", "scale_2_type": "tensor"}
        tensors["weight_scale_2"] = weight.global_scale.reshape(1)
    elif scales.dtype == torch.uint8:
        scheme["scale_dtype"], scales = "float8e8m0", scales.view(torch.float8_e8m0fnu)
    elif spec.has_float_blocks:
        scheme["group_size_n"], scales = 128, scales[::128]
    else:
        scales = scales.bfloat16()
    return scheme, tensors | {"weight_scale": scales}


def humming(weight: QuantizedTensor) -> Contender:
    from humming.forward import humming_forward
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    scheme, tensors = humming_form(weight)
    layer = HummingLayer(
        shape_n=weight.shape[0],
        shape_k=weight.shape[1],
        weight_config=scheme,
        torch_dtype=torch.bfloat16,
        pad_n_to_multiple=256,
        pad_k_to_multiple=128,
    ).cuda()
    layer.load_from_tensors(tensors)
    layer.transform()
    operands = [
        {name: getattr(layer, name).clone() for name in tensors}
        for _ in range(copies_needed(weight.nbytes))
    ]

    def run(parts: dict[str, Tensor], tuning: str, x: Tensor) -> Tensor:
        config = layer.humming_config
        return humming_forward(config, inputs=x, locks=layer.locks, tuning_config=tuning, **parts)

    def ways(tokens: int) -> list[list[Layer]]:
        chosen = get_heuristics_config(layer.humming_config, shape_m=tokens)
        tunings = [json.dumps(chosen | {"use_pdl": overlap}) for overlap in (False, True)]
        return [[partial(run, parts, tuning) for parts in operands] for tuning in tunings]

    return ways


CONTENDERS = {
    "fp4kit": ours,
    "w4a8": partial(ours, activations="fp8"),
    "mma": portable,
    "humming": humming,
    "bf16": cublas,
}


def entrants(names: Sequence[str], tokens: int) -> list[str]:
    absent = {"humming": tokens > HUMMING_TOKENS, "w4a8": tokens < FEWEST_FP8_TOKENS}
    return [name for name in names if not absent.get(name)]


@torch.no_grad()
def fill_caches(names: Sequence[str], job: Job) -> None:
    """Compiles Humming's kernels and ours. One process would take many minutes over all cases."""
    format, shape, cases = job
    weight = random_weight(format, *shape)
    for name in set(names) - {"bf16"}:
        contender = CONTENDERS[name](weight)
        for tokens in (count for count in cases if name in entrants(names, count)):
            for layers in contender(tokens):
                layers[0](torch.randn(tokens, shape[1], device="cuda").bfloat16())
    del contender, layers
    torch.cuda.empty_cache()


def measure(names: Sequence[str], job: Job) -> Iterator[Result]:
    format, shape, cases = job
    weight = random_weight(format, *shape)
    exact = weight.dequantize(torch.float64)
    contenders = {name: CONTENDERS[name](weight) for name in names}
    for tokens, group in cases.items():
        x = torch.randn(tokens, shape[1], device="cuda").bfloat16()
        wanted, times = x.double() @ exact.T, {}
        for name in entrants(names, tokens):
            ways = [[partial(each, x) for each in way] for way in contenders[name](tokens)]
            for calls in ways:
                error = (calls[0]().double() - wanted).norm() / wanted.norm()
                if not error < TOLERANCES[name]:
                    raise RuntimeError(f"{name} is off by {error:.2g} at {format} {tokens} {shape}")
            times[name] = min(map(microseconds, ways))
            if group in GROUPS and tokens <= HUMMING_TOKENS and name in APART:
                times[f"{name} apart"] = min(map(microseconds_apart, ways))
            time.sleep(min(times[name] * 1e-4, 0.05))  # or the next one meets a lowered clock
        yield Result(group, format, tokens, *shape, times)


def measure_all(jobs: list[Job], names: Sequence[str] = APART) -> list[Result]:
    with ProcessPoolExecutor(min(16, os.cpu_count()), multiprocessing.get_context("spawn")) as pool:
        list(tqdm(pool.map(partial(fill_caches, names), jobs), "Compiling", len(jobs)))
    return [result for job in tqdm(jobs, "Timing") for result in measure(names, job)]


def random_jobs(count: int) -> list[Job]:
    """Every M is as likely as its inverse, and each shape keeps one of the formats."""
    draw, jobs = random.Random(0), {}
    formats = {shape: draw.choice(list(FORMATS)) for shape in REAL}
    while sum(map(len, jobs.values())) < count:
        jobs.setdefault(draw.choice(REAL), {})[round(HUMMING_TOKENS ** draw.random())] = "random"
    return [(formats[shape], shape, cases) for shape, cases in jobs.items()]


def named_jobs(formats: list[str], shapes: list | None, most_tokens: int | None) -> list[Job]:
    by_tokens = {tokens: group for group, counts in GROUPS.items() for tokens in counts}
    if most_tokens:
        by_tokens = {m: group for m, group in by_tokens.items() if m <= most_tokens}
    work = [(tuple(shape), by_tokens) for shape in shapes or LARGE]
    if not (shapes or most_tokens):
        work += [((rows, columns), {tokens: "small shapes"}) for tokens, rows, columns in SMALL]
    return [(format, *each) for each in work for format in formats]


def host_table() -> str:
    weight = random_weight("nvfp4", 4096, 4096)
    lines = ["| Host time of an eager call, us | fp4kit | nn.Linear |", "|---|---|---|"]
    for tokens in (1, 64):
        x = torch.randn(tokens, 4096, device="cuda").bfloat16()
        calls = [[partial(make(weight)(tokens)[0][0], x)] for make in (ours, cublas)]
        # Bursts too short to fill the GPU's queue.
        found = [1e6 * seconds for seconds in host_race(calls, per_round=200, rounds=51)]
        lines.append(f"| M = {tokens} | {found[0]:.1f} | {found[1]:.1f} |")
    return "\n".join(lines)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build"), help="for the table and plot")
    parser.add_argument("--format", choices=LAYERS, action="append")
    parser.add_argument("--shape", nargs=2, type=int, action="append", metavar=("N", "K"))
    parser.add_argument("--most-tokens", type=int, help="only the large shapes, up to this M")
    parser.add_argument("--random", type=int, help="so many seeded cases of real layers instead")
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=("cuda", "cpu"), default=default_device)
    arguments = parser.parse_args()
    formats = arguments.format or ["nvfp4", "mxfp4"]
    torch.manual_seed(0)
    if arguments.device == "cpu":
        return linear_cpu.run(formats, arguments.shape)

    if arguments.random:
        results = measure_all(random_jobs(arguments.random), ["fp4kit", "humming"])
        return print(torch.cuda.get_device_name(), closest(results), sep="\n")
    jobs = named_jobs(formats, arguments.shape, arguments.most_tokens)
    results = measure_all(jobs, list(CONTENDERS) if set(formats) <= set(FORMATS) else APART)
    device = torch.cuda.get_device_name()
    summary, details = tables(results)
    parts = (f"{device}, torch {torch.__version__}", summary, closest(results), host_table())
    text = "\n\n".join(parts) + "\n"
    arguments.out.mkdir(parents=True, exist_ok=True)
    (arguments.out / "linear.md").write_text(f"{text}\n{details}\n")
    plot(results, device, arguments.out / "linear.png")
    print(text)


if __name__ == "__main__":
    main()
