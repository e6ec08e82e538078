"""Quantizes linear layers. Those of one stage are stacked, and so share a global scale."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ..plugin.patch.plan import dense_matrices
from ..quantize.moments import Sample
from .fitting import Fit, gptq, search
from .inlet import Inlet
from .passes import Pass, Problem
from .recipe import Recipe
from .report import GPTQ, LayerError
from .solution import Solution, SolvedWeight
from .stages import Stage
from .stream import CalibrationBatch, State


def search_linear(
    solution: Solution, modules: dict[str, nn.Module], format: str, recipe: Recipe, method: str
) -> None:
    weight = _stacked(modules)
    inlet = Inlet.plain(recipe, format, weight.device)
    _split(solution, modules, search(weight, inlet), inlet, method)


def calibrate_linear(
    solution: Solution,
    prefix: str,
    stage: Stage,
    layers: tuple[nn.Module, nn.Module],
    batches: list[CalibrationBatch],
    recipe: Recipe,
    passes: list[Pass],
) -> None:
    """`layers` are the decoder layer as it was, and as quantized so far."""
    original, quantized = layers
    modules = {prefix + name: original.get_submodule(name) for name in stage.names}
    weight = _stacked(modules)
    taps = stage.names[:1] if stage.residual is None else [stage.names[0], stage.residual]

    def tap(batch: CalibrationBatch, layer: nn.Module, state: State) -> list[Tensor]:
        return [x.reshape(-1, x.shape[-1]) for x, *_ in batch.tap(layer, state, taps)]

    def inputs() -> Iterator[Tensor]:
        return (tap(batch, original, batch.original)[0] for batch in batches)

    def samples() -> Iterator[Sample]:
        for batch in batches:
            wanted, *residual = tap(batch, original, batch.original)
            found, *actual_residual = tap(batch, quantized, batch.actual)
            if found.shape != wanted.shape:
                raise ValueError(
                    "a router chooses its tokens, which only fused experts may: skip it"
                )
            streams = (actual_residual[0], residual[0]) if residual else None
            yield Sample(found, wanted, streams=streams)

    inlet = Inlet.fit(recipe, stage.format, weight.device, [weight], inputs)
    fit = gptq(Problem(weight, inlet, samples(), list(modules)), passes)
    _split(solution, modules, fit, inlet, GPTQ)


def _stacked(modules: dict[str, nn.Module]) -> Tensor:
    return torch.cat([dense_matrices(module)[0] for module in modules.values()])


def _split(
    solution: Solution, modules: dict[str, nn.Module], fit: Fit, inlet: Inlet, method: str
) -> None:
    rows = slice(0, 0)
    for name, module in modules.items():
        rows = slice(rows.stop, rows.stop + len(dense_matrices(module)[0]))
        weight, bias = fit.weight.rows(rows), module._parameters["bias"]
        solution.modules[name] = [SolvedWeight(weight, bias, inlet.transform, inlet.input_scale)]
        solution.errors.append(LayerError(name, fit.error(rows), method))
