"""`fp4kit info --benchmark`: an FP4 layer beside a bf16 one, on the user's own device."""

from collections.abc import Iterator
from functools import partial

import torch
from torch.nn import functional

from .. import kernels
from ..kernels import self_check, timing

ROWS, COLUMNS = 6144, 4096  # an 8B model's q, k and v
TOKENS = {"cuda": (1, 16, 64, 256, 2048), "cpu": (1, 16, 128)}


@torch.no_grad()
def table(device: torch.device) -> Iterator[str]:
    """Each contender goes round enough copies of its weight that none stays in a cache."""
    weight = self_check.random_weight("nvfp4", ROWS, COLUMNS).to(device)
    dense = weight.dequantize(torch.bfloat16)
    packed = [kernels.pack(weight) for _ in range(timing.copies_needed(weight.nbytes))]
    matrices = [dense.clone() for _ in range(timing.copies_needed(dense.nbytes))]
    yield f"A layer of {ROWS} x {COLUMNS} on {device}, with the {packed[0].backend} back end"
    yield f"{'tokens':>8}{'NVFP4, us':>12}{'bf16, us':>12}{'speed':>8}"
    for tokens in TOKENS[device.type]:
        x = torch.randn(tokens, COLUMNS, device=device).bfloat16()
        calls = [
            [partial(kernels.linear, x, each) for each in packed],
            [partial(functional.linear, x, each) for each in matrices],
        ]
        if device.type == "cuda":
            ours, theirs = map(timing.microseconds, calls)
        else:
            ours, theirs = (1e6 * each for each in timing.host_race(calls, per_round=1, rounds=5))
        yield f"{tokens:8}{ours:12.1f}{theirs:12.1f}{theirs / ours:7.2f}x"
