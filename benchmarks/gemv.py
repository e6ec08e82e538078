"""The batched NVFP4 GEMV against the H100's memory floor: python benchmarks/gemv.py"""

import statistics
from functools import partial

import torch
from timing import random_weight

from fp4kit import FP4Tensor
from fp4kit.kernels import nvfp4_gemv
from fp4kit.kernels.timing import copies_needed, microseconds

SHAPES = [(7168, 16384, 1), (4096, 7168, 8), (7168, 2048, 4)]  # M, K, L
BYTES_A_MICROSECOND = 3.1e6


def operands(rows: int, columns: int, batch: int) -> list[torch.Tensor]:
    a, b = (random_weight("nvfp4", batch * n, columns) for n in (rows, 128))
    parts = (a.codes, b.codes, a.scales, (b.scales.float() / 64).to(b.scales.dtype))
    return [each.unflatten(0, (batch, -1)).permute(1, 2, 0) for each in parts]


def measure(rows: int, columns: int, batch: int) -> tuple[float, float]:
    """Microseconds, and the floor."""
    nbytes = rows * columns * batch * 9 // 16
    copies = [operands(rows, columns, batch) for _ in range(copies_needed(nbytes))]
    a, b, a_scales, b_scales = (each[..., -1] for each in copies[0])
    matrix, vector = (
        FP4Tensor(*pair).dequantize(torch.float64) for pair in ((a, a_scales), (b, b_scales))
    )
    wanted = matrix @ vector[0]
    if not (error := (nvfp4_gemv(*copies[0])[:, 0, -1] - wanted).norm() / wanted.norm()) < 1e-3:
        raise RuntimeError(f"{rows} x {columns} x {batch} is off by {error:.2g}")
    return microseconds(
        [partial(nvfp4_gemv, *each) for each in copies]
    ), nbytes / BYTES_A_MICROSECOND


def main() -> None:
    print(f"{torch.cuda.get_device_name()}\n\n| M, K, L | us | Floor | Share |\n|---|---|---|---|")
    shares = []
    for shape in SHAPES:
        time, floor = measure(*shape)
        shares.append(floor / time)
        print(f"| {', '.join(map(str, shape))} | {time:.1f} | {floor:.1f} | {shares[-1]:.0%} |")
    print(f"\nGeometric mean: {statistics.geometric_mean(shares):.0%} of the floor")


if __name__ == "__main__":
    main()
