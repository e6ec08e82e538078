"""linear.py's CPU half: the FP4 layers beside bf16 and float32 nn.Linear."""

import copy
from functools import partial

import torch
from timing import random_weight
from torch import Tensor, nn

from fp4kit import kernels
from fp4kit.kernels.timing import host_race
from fp4kit.plugin.layers.linear import LAYERS

SHAPES = [(4096, 4096), (14336, 4096)]
TOKENS = (1, 4, 16, 512)
COLD_BYTES = 600_000_000  # more than most processors' last cache


def dense_layer(matrix: Tensor) -> nn.Linear:
    layer = nn.Linear(matrix.shape[1], matrix.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(matrix)
    return layer


def measure(format: str, shape: tuple[int, int]) -> None:
    weight = random_weight(format, *shape, device="cpu")
    layers = [LAYERS[format](weight)]
    layers += [dense_layer(weight.dequantize(dtype)) for dtype in (torch.bfloat16, torch.float32)]
    sizes = [weight.nbytes, *(layer.weight.nbytes for layer in layers[1:])]
    copies = [
        [copy.deepcopy(layer) for _ in range(COLD_BYTES // size + 1)]
        for layer, size in zip(layers, sizes, strict=True)
    ]
    for tokens in TOKENS:
        x = torch.randn(tokens, shape[1]).bfloat16()
        wanted = layers[2](x.float())
        if not (error := (layers[0](x) - wanted).norm() / wanted.norm()) < 2e-3:
            raise RuntimeError(f"off by {error:.2g} at {format} {tokens} {shape}")
        calls = [[partial(each, x.to(each.weight.dtype)) for each in group] for group in copies]
        ours, bf16, wide = (1e3 * s for s in host_race(calls, per_round=1 if tokens > 16 else 8))
        times = f"{ours:.2f} | {bf16:.2f} | {wide:.2f} | {min(bf16, wide) / ours:.2f}x"
        print(f"| {format} | {tokens} | {shape[0]} | {shape[1]} | {times} |", flush=True)


def run(formats: list[str], shapes: list[tuple[int, int]] | None) -> None:
    backend = kernels.backend_for(torch.device("cpu")).name
    print(f"{backend}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    print("| Format | M | N | K | fp4kit, ms | bf16, ms | float32, ms | Over the faster |")
    print("|---" * 8 + "|")
    for format in formats:
        for shape in shapes or SHAPES:
            measure(format, shape)
