"""Quantizes a model's parts in turn, with one of them on the device at a time."""

import copy
from collections import defaultdict

import torch
from torch import Tensor, nn

from ..plugin.layers.dense_experts import is_dense_experts
from ..plugin.layers.surgery import naming
from ..plugin.patch.plan import PlanStep
from .experts import calibrate_experts, search_experts
from .linear import calibrate_linear, search_linear
from .passes import EFFORTS, Pass, Run
from .recipe import Recipe
from .report import SEARCH
from .shelf import Shelf
from .solution import Solution
from .source import DenseModel
from .stages import find_stages
from .stream import CalibrationBatch, find_decoder_layers, start_batches


def find_parts(model: nn.Module) -> list[str]:
    """The items of the model's outermost lists, which are its layers, then "" for the rest."""
    parts: list[str] = []
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and not part_of(name, parts):
            parts += [f"{name}.{index}" for index in range(len(module))]
    return [*parts, ""]


def part_of(name: str, parts: list[str]) -> str:
    return next((part for part in parts if f"{name}.".startswith(f"{part}.")), "")


class Solver:
    """Every part must go to `solve` or to `replay`, in order."""

    def __init__(
        self,
        dense: DenseModel,
        recipe: Recipe,
        windows: Tensor | None,
        device: torch.device,
        shelf: Shelf | None = None,
        progress: bool = False,
    ) -> None:
        self._dense, self._recipe, self._device = dense, recipe, device
        self._layers = None
        self._batches: list[CalibrationBatch] = []
        self._passes: list[Pass] = []
        if windows is not None:
            assert shelf is not None
            self._layers = find_decoder_layers(dense.skeleton)
            run = Run(dense, self._layers, windows, device, recipe.seed, shelf, progress)
            self._passes = [each(run) for each in EFFORTS[recipe.effort]]
            self._batches = start_batches(dense, self._layers, windows, device)

    def solve(self, part: str, steps: list[PlanStep]) -> Solution:
        solution, method = Solution(), SEARCH
        if self._is_decoder_layer(part):
            self._calibrate(solution, part, steps)
            method += ": its layer never calls it"
        elif self._layers:
            method += ": it is outside the decoder's layers"
        groups = defaultdict(list)
        for step in steps:
            if step.name not in solution.modules:
                groups[step.scale_group, step.choice.format].append(step.name)
        for (_, format), names in groups.items():
            self._search(solution, names, str(format), method)
        return solution

    def replay(self, part: str, solution: Solution) -> None:
        """Brings the calibration tokens past a part that an earlier run solved."""
        if self._is_decoder_layer(part):
            original, quantized = self._two_copies(part)
            self._swap(quantized, part, solution, list(solution.modules))
            self._advance(original, quantized)

    def _is_decoder_layer(self, part: str) -> bool:
        return part.rpartition(".")[0] == self._layers

    def _search(self, solution: Solution, names: list[str], format: str, method: str) -> None:
        modules = {name: self._dense.module(name, self._device) for name in names}
        widths = {getattr(module, "in_features", None) for module in modules.values()}
        if len(widths) > 1:  # as in cross-attention, where nothing merges them
            for name in names:
                self._search(solution, [name], format, method)
        elif is_dense_experts(modules[names[0]]):
            search_experts(solution, names[0], modules[names[0]], format, self._recipe, method)
        else:
            search_linear(solution, modules, format, self._recipe, method)

    def _calibrate(self, solution: Solution, part: str, steps: list[PlanStep]) -> None:
        prefix, layers = f"{part}.", self._two_copies(part)
        formats = {}
        for step in steps:
            format = step.spec.name
            if step.spec.code_bits == 8:  # rounded, with no GPTQ
                self._search(solution, [step.name], format, f"{SEARCH}: FP8 is rounded to nearest")
            else:
                formats[step.name.removeprefix(prefix)] = format
        self._swap(layers[1], part, solution, list(solution.modules))
        # A transform that had to suit q and k as well would suit v badly.
        for stage in find_stages(layers[0], formats, self._batches[0], self._recipe.fit_transform):
            is_experts = is_dense_experts(layers[0].get_submodule(stage.names[0]))
            calibrate = calibrate_experts if is_experts else calibrate_linear
            with naming(prefix + stage.names[0]):
                calibrate(
                    solution, prefix, stage, layers, self._batches, self._recipe, self._passes
                )
            self._swap(layers[1], part, solution, [prefix + name for name in stage.names])
        self._advance(*layers)

    def _two_copies(self, part: str) -> tuple[nn.Module, nn.Module]:
        """Of a layer, sharing their weights."""
        layer = self._dense.module(part, self._device)
        return layer, copy.deepcopy(layer, {id(each): each for each in layer.parameters()})

    def _swap(self, layer: nn.Module, part: str, solution: Solution, names: list[str]) -> None:
        for name in names:
            local = name.removeprefix(f"{part}.")
            packed = solution.build(name, layer.get_submodule(local), self._recipe.activations)
            layer.set_submodule(local, packed)

    def _advance(self, original: nn.Module, quantized: nn.Module) -> None:
        for batch in self._batches:
            batch.advance(original, quantized)
