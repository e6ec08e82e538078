"""What W4A4 costs over weight-only: python benchmarks/activations.py [--large]

FP4KIT_BACKEND=triton times that back end. docs/performance.md has the method.
"""

import argparse
import statistics
from functools import partial

import torch
from timing import LARGE, SMALL, random_weight

from fp4kit import kernels
from fp4kit.formats import round_activations
from fp4kit.kernels.linear import rounded_linear
from fp4kit.kernels.timing import copies_needed, microseconds

# The format, and the input scale that a W4A4 checkpoint would hold.
SCHEMES = {
    "mxfp4": ("mxfp4", None),
    "nvfp4, a stored scale": ("nvfp4", 0.004),
    "nvfp4, each token's scale": ("nvfp4", None),
}


def times(scheme: str, tokens: int, rows: int, columns: int) -> tuple[float, float]:
    format, scale = SCHEMES[scheme]
    weight = random_weight(format, rows, columns)
    scale = scale and torch.tensor([scale], device="cuda")
    x = torch.randn(tokens, columns, device="cuda", dtype=torch.bfloat16)
    packed, count = kernels.pack(weight), copies_needed(weight.nbytes)
    copies = [
        kernels.move(packed._replace(data=packed.data.clone()), x.device) for _ in range(count)
    ]
    values, multipliers = round_activations(x, format, scale)
    wanted = values.float() @ weight.dequantize().T * (1 if multipliers is None else multipliers)
    w4a4 = partial(rounded_linear, input_scale=scale)
    if not (error := (w4a4(x, packed) - wanted).norm() / wanted.norm()) < 2e-3:
        raise RuntimeError(f"{format} {tokens} x {rows} x {columns} is off by {error:.2g}")
    plain, rounded = ([partial(f, x, each) for each in copies] for f in (kernels.linear, w4a4))
    return microseconds(plain), microseconds(rounded)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", action="store_true", help="the large shapes too")
    groups = {"small": SMALL}
    if parser.parse_args().large:
        groups |= {f"large, M = {m}": [(m, *shape) for shape in LARGE] for m in (4, 64, 256)}
    print(f"{torch.cuda.get_device_name()}, {kernels.backend_for(torch.device('cuda')).name}\n")
    print("| Shapes | Scheme | Weight-only, us | W4A4, us | Mean difference | Each difference |")
    print("|---|---|---|---|---|---|")
    for label, shapes in groups.items():
        for scheme in SCHEMES:
            plain, rounded = zip(*(times(scheme, *shape) for shape in shapes), strict=True)
            more = [b - a for a, b in zip(plain, rounded, strict=True)]
            means = " | ".join(
                f"{statistics.geometric_mean(each):.1f}" for each in (plain, rounded)
            )
            each = ", ".join(f"{value:.1f}" for value in more)
            print(f"| {label} | {scheme} | {means} | {statistics.mean(more):.2f} | {each} |")


if __name__ == "__main__":
    main()
