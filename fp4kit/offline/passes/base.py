"""What a pass is, and what it works on."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...quantize.moments import Moments, Sample
from ..inlet import Inlet
from ..shelf import Shelf
from ..source import DenseModel


@dataclass(frozen=True)
class Run:
    dense: DenseModel
    layers: str  # the name of the list of decoder layers
    windows: Tensor
    device: torch.device
    seed: int
    shelf: Shelf
    progress: bool


@dataclass
class Problem:
    """One matrix to round. GPTQ takes `target`, `moments` and `output_hessians` from it."""

    weight: Tensor
    inlet: Inlet
    samples: Iterable[Sample]  # lazy, and read once
    names: Sequence[str] = ()  # the linear layers that are stacked in it. None for an expert
    output_hessians: Sequence[Tensor] = ()
    target: Tensor = field(init=False)  # for inputs that have passed the inlet

    def __post_init__(self) -> None:
        self.target = self.inlet.fold(self.weight)

    @functools.cached_property
    def moments(self) -> Moments:
        moments = Moments(self.target)
        for each in self.samples:
            moments.add(self.past_inlet(each))
        return moments

    def past_inlet(self, sample: Sample) -> Sample:
        actual, original = self.inlet(sample.actual), self.inlet.transformed(sample.original)
        return sample._replace(actual=actual, original=original)


class Pass(ABC):
    """One is built for each run, before its first layer."""

    def __init__(self, run: Run) -> None:
        self.run = run

    @abstractmethod
    def __call__(self, problem: Problem) -> None: ...
