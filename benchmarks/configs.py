"""How close the rule comes to the best of its candidates, on Hopper: python benchmarks/configs.py

It writes every timing to a file, to fit the constants in fp4kit/kernels/cuda/estimate.py by.
"""

import argparse
import json
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import torch
from timing import LARGE, SMALL, copies_needed, microseconds, random_weight

from fp4kit import kernels
from fp4kit.formats import FORMATS, FP8_FORMATS, Format, get_format
from fp4kit.kernels.cuda import compiler, estimate
from fp4kit.kernels.cuda.gpu import Gpu
from fp4kit.kernels.cuda.heuristics import candidates
from fp4kit.kernels.cuda.kernel import Config
from fp4kit.kernels.cuda.layout import count_pieces, count_tiles
from fp4kit.kernels.packing import cuda_gpu

SHAPES = [  # N, K
    *LARGE,
    *dict.fromkeys(shape[1:] for shape in SMALL),
    *((1024, 4096), (1536, 8960), (2048, 2048), (3584, 18944), (5120, 8192), (8192, 1024)),
    *((8192, 3584), (8192, 8192), (11008, 4096), (14336, 4096), (18944, 3584)),
]
TOKENS = (4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 512)
SLACK = 1.3  # candidates whose estimate is worse than this times the least are not timed


def ranked(gpu: Gpu, format: Format, tokens: int, rows: int, columns: int) -> list[Config]:
    """The rule's choice comes first."""
    size = estimate.Size(format, tokens, count_tiles(rows), count_pieces(columns))
    times = {each: estimate.microseconds(each, gpu, size) for each in candidates(gpu, size)}
    limit = SLACK * min(times.values())
    return sorted((each for each in times if times[each] <= limit), key=times.__getitem__)


def measure(
    gpu: Gpu, format: Format, counts: Sequence[int], rows: int, columns: int
) -> Iterator[dict]:
    from fp4kit.kernels.cuda.gemm import Gemm  # needs cuda-bindings

    weight = random_weight(format.name, rows, columns)
    dense, data = weight.dequantize(), kernels.pack(weight).data
    copies = [data.clone() for _ in range(copies_needed(weight.nbytes))]
    for tokens in counts:
        x = torch.randn(tokens, columns, device="cuda").bfloat16()
        wanted, timings = x.float() @ dense.T, []
        for config in ranked(gpu, format, tokens, rows, columns):
            gemm = Gemm(config, gpu, x.get_device(), format, x.dtype, (tokens, (rows,), columns))
            y = x.new_full(wanted.shape, torch.nan)
            found = microseconds([partial(gemm, x, each, None, y, True) for each in copies])
            if not (y - wanted).norm() < 2e-3 * wanted.norm():
                raise RuntimeError(f"{config} is wrong at {tokens} x {rows} x {columns}")
            timings.append({**vars(config), "microseconds": found})
            time.sleep(found * 1e-4)  # unbroken work would make the GPU lower its clock
        yield {"format": format.name, "size": (tokens, rows, columns), "timings": timings}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build"), help="for configs.json")
    parser.add_argument("--format", choices=FORMATS | FP8_FORMATS, default="nvfp4")
    parser.add_argument("--large", action="store_true", help="only the five large shapes")
    parser.add_argument("--tokens", type=int, nargs="+", choices=TOKENS, default=TOKENS)
    arguments = parser.parse_args()
    format, shapes = get_format(arguments.format), LARGE if arguments.large else SHAPES
    gpu = cuda_gpu(torch.device("cuda", 0)) if torch.cuda.is_available() else None
    if gpu is None or not gpu.use_wgmma:
        parser.error("it needs a Hopper GPU")
    torch.manual_seed(0)
    variants = dict.fromkeys(
        config.variant(gpu.arch, format, torch.bfloat16, shape[:1])
        for shape in shapes
        for tokens in arguments.tokens
        for config in ranked(gpu, format, tokens, *shape)
    )
    with ThreadPoolExecutor() as pool:
        list(pool.map(compiler.build, variants))
    cases = [case for shape in shapes for case in measure(gpu, format, arguments.tokens, *shape)]
    arguments.out.mkdir(parents=True, exist_ok=True)
    (arguments.out / "configs.json").write_text(json.dumps(cases))
    times = [[each["microseconds"] for each in case["timings"]] for case in cases]
    losses = [each[0] / min(each) for each in times]
    print(
        f"{torch.cuda.get_device_name()}, {len(cases)} cases: the rule's choice takes "
        f"{geometric_mean(losses):.3f} times the best one's time, and {max(losses):.2f} at worst"
    )
    for tokens in arguments.tokens:
        found = [each for case, each in zip(cases, times, strict=True) if case["size"][0] == tokens]
        chosen, best = geometric_mean(each[0] for each in found), geometric_mean(map(min, found))
        print(f"M = {tokens}: {chosen:.1f} us with the rule's choices, {best:.1f} with the best")


if __name__ == "__main__":
    main()
