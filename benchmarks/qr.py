"""Batched QR against torch's, with both residuals: python benchmarks/qr.py

--families checks every kind of hard input at each size too.
"""

import argparse
import statistics
import sys
from pathlib import Path

import torch

import fp4kit

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from qr_inputs import EPSILON, allowed, families, geqrf_residuals, residuals

GEQRF = [(20, 32), (40, 176), (40, 352), (640, 512), (60, 1024), (8, 2048), (2, 4096)]
QR = [(4096, 32), (256, 128), (1, 4096)]
CHECKED = 8  # matrices of each batch


def milliseconds(function, a: torch.Tensor, repeats: int) -> float:
    """The median of eager calls, each from an idle GPU, so that the host's share counts."""
    times = []
    for _ in range(1 + repeats):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        function(a)
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return statistics.median(times[1:])


def table(ours, theirs, measure, shapes: list[tuple[int, int]], all_families: bool) -> None:
    print(
        f"\n| {ours.__name__}: batch, n | ms | torch | Speedup | Factor residual | Orthogonality |"
    )
    print("|---|---|---|---|---|---|")
    speedups, worst = [], 0.0
    for batch, n in shapes:
        a = torch.randn(batch, n, n, device="cuda")
        mine, torchs = milliseconds(ours, a, 15), milliseconds(theirs, a, 3)
        speedups.append(torchs / mine)
        some = a[:CHECKED]
        found = measure(some, *(each[:CHECKED] for each in ours(a))).amax(1) / EPSILON
        wanted = measure(some, *theirs(some)).amax(1) / EPSILON
        cells = " | ".join(f"{x:.1f} ({y:.1f})" for x, y in zip(found, wanted, strict=True))
        print(f"| {batch}, {n} | {mine:.3g} | {torchs:.4g} | {speedups[-1]:.1f}x | {cells} |")
        if all_families:
            a = torch.stack(list(families(n, n, "cuda").values()))
            shares = measure(a, *ours(a)) / allowed(measure(a, *theirs(a)), n)
            worst = max(worst, shares.nan_to_num(torch.inf).max().item())
    print(f"\nGeometric mean: {statistics.geometric_mean(speedups):.1f}x")
    if all_families:
        print(f"The worst residual of any family is {worst:.2f} of its bound")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", action="store_true")
    all_families = parser.parse_args().families
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}. Residuals in float32 epsilons, torch's in brackets.")
    table(fp4kit.geqrf, torch.geqrf, geqrf_residuals, GEQRF, all_families)
    table(fp4kit.qr, torch.linalg.qr, residuals, QR, all_families)


if __name__ == "__main__":
    main()
