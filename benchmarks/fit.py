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
FACTORS = (5, 1.5, 1.2, 1.1, 1.04) * 8  # one for each round
# The rate of mma.sync, which other cards scale: it must not stand in for anything else.
FIXED = {("mma_gemm", "tensor"), ("tiled_gemm", "tensor")}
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
        self.costs = dict(estimate.COSTS)
        self._operands = [(each.config, gpu, each.case.size) for gpu, each in rows]
        self._times = np.log([each.microseconds for _, each in rows])
        # A config should be good both back to back and apart.
        self._both = np.log([each.microseconds + each.apart for _, each in rows])
        cases, self._rows_of = defaultdict(list), defaultdict(list)
        for index, (gpu, each) in enumerate(rows):
            cases[gpu, each.case].append(index)
            self._rows_of[estimate.kind_of(each.config, each.case.size)].append(index)
        width = max(map(len, cases.values()))
        self._cases = np.array([np.resize(each, width) for each in cases.values()])
        self._estimates = np.log([estimate.microseconds(*each) for each in self._operands])

    def losses(self) -> list[float]:
        both = self._both[self._cases]
        chosen = both[range(len(both)), self._estimates[self._cases].argmin(1)]
        return list(np.exp(chosen - both.min(1)))

    def improve(self, kernel: str, name: str, factor: float) -> None:
        for step in (factor, 1 / factor):
            value = float(f"{getattr(self.costs[kernel], name) * step:.3g}")
            costs = self.costs[kernel]._replace(**{name: value})
            estimates = self._with(kernel, costs)
            # A constant that the timings hardly bear on keeps its value.
            if self._loss(estimates) < self._loss(self._estimates) - 1e-5:
                self.costs[kernel], self._estimates = costs, estimates
                return

    def _with(self, kernel: str, costs: Costs) -> np.ndarray:
        estimates, rows = self._estimates.copy(), self._rows_of[kernel]
        estimates[rows] = np.log([estimate.microseconds(*self._operands[i], costs) for i in rows])
        return estimates

    def _loss(self, estimates: np.ndarray) -> float:
        guesses, both = estimates[self._cases], self._both[self._cases]
        odds = np.exp((guesses.min(1, keepdims=True) - guesses) / SOFTNESS)
        regrets = (odds * both).sum(1) / odds.sum(1) - both.min(1)
        return (regrets + 3 * regrets**2).mean() + np.square(estimates - self._times).mean()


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
