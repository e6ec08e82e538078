"""Fits the estimate's constants to timings.csv, and writes them: python benchmarks/fit.py

It needs no GPU. configs.py and step_configs.py take the timings, on an H100.
"""

import argparse
import csv
import json
from collections import defaultdict
from dataclasses import fields
from pathlib import Path

import numpy as np
from configs import Case, Timing, summary

from fp4kit.kernels.cuda import estimate
from fp4kit.kernels.cuda.estimate import Costs
from fp4kit.kernels.cuda.gpu import Gpu
from fp4kit.kernels.cuda.kernel import Config

H100 = {arch: Gpu(arch, 132, 233472, arch.endswith("a")) for arch in ("sm_90", "sm_90a")}
FACTORS = (2, 1.4, 1.15, 1.05) * 8  # one for each round
# Where the fit starts, from instruction counts and probes. It pays for leaving them.
_RING = Costs(
    **{"decode": 0.055, "issue": 0.0005, "tensor": 0.00095, "piece": 0.07, "stage": 0.044},
    **{"fp8_decode": 0.06, "fp8_issue": 0.00037, "fp8_tensor": 0.00055, "rounding": 2.2},
    **{"l2": 0.015, "overlap": 4, "memory": 1, "start": 1.3, "wave": 0.8, "later_wave": 1.5},
    **{"doubled": 0.7, "balance": 0.9, "crowding": 0.004, "packing": 0.08, "store": 0.0007},
    **{"add": 0.0009, "cluster": 0.08, "job": 0.3, "finish": 2.5, "leave": 0.003, "uneven": 0.05},
    **{"multicast": 0.6, "pair": 0.1, "gather": 0.1},
)
_FEW = _RING._replace(decode=0.075, issue=0.0015, tensor=0.002, piece=0.01, stage=0.01, overlap=8)
_FEW = _FEW._replace(store=0.0002, cluster=0.3, crowding=0.002, packing=0.02)
_TILED = _RING._replace(tensor=0.002, fp8_tensor=0.001, piece=0.1, stage=0.2, l2=0.007, overlap=1.6)
_IN_STEP = {"doubled": 0.2, "balance": 0.5, "packing": 0.01, "crowding": 0.002}
GUESSES = {
    "wgmma_gemm": _RING,
    "mma_gemm": _FEW,
    "tiled_gemm": _TILED._replace(start=2, wave=0.3, doubled=0.3, add=0.0002, job=1),
    "wgmma_gemm in a step": _RING._replace(**_IN_STEP),
    "mma_gemm in a step": _FEW._replace(**_IN_STEP),
}
STIFFNESS = 1e-4  # the loss for moving one by a factor of e
# The rate of mma.sync, which other cards scale: it must not stand in for anything else.
FIXED = {("mma_gemm", "tensor"), ("tiled_gemm", "tensor")}
REST_OF_LAYER = 8  # us, added to timings in a step, whose noise is that of a whole layer
SOFTNESS = 0.015  # estimates this close count as a toss-up, which smooths the loss


def read(path: Path) -> list[tuple[Gpu, Timing]]:
    def timing(row: dict[str, str]) -> Timing:
        case = Case(
            row["format"], row["activations"], *(int(row[name]) for name in "mnk"), row["role"]
        )
        config = Config(row["kernel"], *(int(row[each.name]) for each in fields(Config)[1:]))
        return Timing(case, config, float(row["microseconds"]), float(row["apart"]))

    with path.open(newline="") as file:
        return [(H100[row["arch"]], timing(row)) for row in csv.DictReader(file)]


class Fit:
    """Coordinate descent on what the rule's choices lose, and on the estimates' own errors."""

    def __init__(self, rows: list[tuple[Gpu, Timing]]) -> None:
        self.costs = dict(GUESSES)
        self._operands = [(each.config, gpu, each.case.size) for gpu, each in rows]
        self._rest = np.array([REST_OF_LAYER * bool(each.case.role) for _, each in rows])
        self._times = np.log(self._rest + [each.microseconds for _, each in rows])
        # A config should be good both back to back and apart.
        self._both = np.log(self._rest + [each.microseconds + each.apart for _, each in rows])
        cases, self._rows_of = defaultdict(list), defaultdict(list)
        for index, (gpu, each) in enumerate(rows):
            cases[gpu, each.case].append(index)
            self._rows_of[estimate.kind_of(each.config, each.case.size)].append(index)
        width = max(map(len, cases.values()))
        self._cases = np.array([np.resize(each, width) for each in cases.values()])
        self._estimates = np.zeros(len(rows))
        for kind, costs in self.costs.items():
            self._estimates = self._with(kind, costs)

    def losses(self) -> list[float]:
        both = self._both[self._cases]
        chosen = both[range(len(both)), self._estimates[self._cases].argmin(1)]
        return list(np.exp(chosen - both.min(1)))

    def improve(self, kernel: str, name: str, factor: float) -> None:
        guess, before = getattr(GUESSES[kernel], name), getattr(self.costs[kernel], name)
        loss = self._loss(self._estimates) + STIFFNESS * np.log(before / guess) ** 2
        for step in (factor, 1 / factor):
            value = float(f"{before * step:.3g}")
            costs = self.costs[kernel]._replace(**{name: value})
            estimates = self._with(kernel, costs)
            if self._loss(estimates) + STIFFNESS * np.log(value / guess) ** 2 < loss:
                self.costs[kernel], self._estimates = costs, estimates
                return

    def _with(self, kernel: str, costs: Costs) -> np.ndarray:
        estimates, rows = self._estimates.copy(), self._rows_of[kernel]
        estimates[rows] = np.log(
            self._rest[rows] + [estimate.microseconds(*self._operands[i], costs) for i in rows]
        )
        return estimates

    def _loss(self, estimates: np.ndarray) -> float:
        guesses, both = estimates[self._cases], self._both[self._cases]
        odds = np.exp((guesses.min(1, keepdims=True) - guesses) / SOFTNESS)
        regrets = (odds * both).sum(1) / odds.sum(1) - both.min(1)
        return (3 * regrets + 9 * regrets**2).mean() + np.square(estimates - self._times).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "timings", type=Path, nargs="?", default=Path(__file__).with_name("timings.csv")
    )
    fit = Fit(read(parser.parse_args().timings))
    print("Before,", summary(fit.losses()))
    for factor in FACTORS:
        for kernel in fit.costs:
            for name in Costs._fields:
                if (kernel, name) not in FIXED:
                    fit.improve(kernel, name, factor)
    print("After,", summary(fit.losses()))
    costs = {kernel: each._asdict() for kernel, each in fit.costs.items()}
    estimate.COSTS_FILE.write_text(json.dumps(costs, indent=2) + "\n")


if __name__ == "__main__":
    main()
