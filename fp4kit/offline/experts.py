"""Quantizes a module of experts, one expert at a time, so that one Hessian is held at once.

All experts of a projection share their input's transform and scale.
"""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from ..plugin.layers import dense_experts
from ..plugin.layers.experts import stack_biases, stack_experts
from ..quantize.moments import Sample
from .fitting import Fit, gptq, search
from .inlet import Inlet
from .passes import Pass, Problem
from .recipe import Recipe
from .report import GPTQ, LayerError
from .solution import Solution, SolvedWeight
from .stages import Stage
from .stream import CalibrationBatch

# With fewer, the Hessian says more about those tokens than about the expert.
FEWEST_TOKENS = 32
_CHUNK_TOKENS = 4096


def search_experts(
    solution: Solution, name: str, module: nn.Module, format: str, recipe: Recipe, method: str
) -> None:
    for leaf in dense_experts.projection_names(module):
        inlet = Inlet.plain(recipe, format, getattr(module, leaf).device)
        fits = [search(matrix, inlet) for matrix in _matrices(module, leaf)]
        _record(solution, name, module, leaf, inlet, fits, [method] * len(fits))


def calibrate_experts(
    solution: Solution,
    prefix: str,
    stage: Stage,
    layers: tuple[nn.Module, nn.Module],
    batches: list[CalibrationBatch],
    recipe: Recipe,
    passes: list[Pass],
) -> None:
    """Each expert gets the tokens that the quantized model routes to it."""
    (original, quantized), (name,) = layers, stage.names
    module = original.get_submodule(name)
    wanted = _joined([batch.tap(original, batch.original, [name])[0][0] for batch in batches])
    calls = (batch.tap(quantized, batch.actual, [name])[0][:3] for batch in batches)
    found, chosen, shares = map(_joined, zip(*calls, strict=True))
    up, down = dense_experts.projection_names(module)
    experts = range(len(getattr(module, up)))
    counts = chosen.flatten().bincount(minlength=len(experts)).tolist()
    methods = [
        GPTQ if counts[expert] >= FEWEST_TOKENS else f"search: it saw only {counts[expert]} tokens"
        for expert in experts
    ]

    def routed(expert: int) -> Iterator[Sample]:
        for pairs in (chosen == expert).nonzero().split(_CHUNK_TOKENS):
            tokens, slots = pairs.T
            yield Sample(found[tokens], wanted[tokens], None, shares[tokens, slots, None].float())

    def inner(expert: int, x: Tensor, matrix: Tensor | None = None) -> Tensor:
        matrix = _part(module, up, expert) if matrix is None else matrix
        bias = _part(module, up, expert, "_bias") if module.has_bias else None
        return dense_experts.activate(module, linear(x, matrix, bias))

    def inner_inputs() -> Iterator[Tensor]:
        return (inner(e, sample.original) for e in experts if counts[e] for sample in routed(e))

    def inner_samples(expert: int) -> Iterator[Sample]:
        matrix = ups[expert].weight.dequantize(found.dtype)
        for each in routed(expert):
            actual = inner(expert, first(each.actual), matrix)
            yield each._replace(actual=actual, original=inner(expert, each.original))

    fit_inlet = functools.partial(Inlet.fit, recipe, stage.format, found.device)
    first = fit_inlet(_matrices(module, up), lambda: wanted.split(_CHUNK_TOKENS))
    second = fit_inlet(_matrices(module, down), inner_inputs)
    ups, downs = list[Fit](), list[Fit]()
    for leaf, inlet, samples, fits in (
        (up, first, routed, ups),
        (down, second, inner_samples, downs),
    ):
        for expert, matrix in enumerate(_matrices(module, leaf)):
            if methods[expert] == GPTQ:
                fits.append(gptq(Problem(matrix, inlet, samples(expert)), passes))
            else:
                fits.append(search(matrix, inlet))
        _record(solution, prefix + name, module, leaf, inlet, fits, methods)


def _joined(parts: list[Tensor] | tuple[Tensor, ...]) -> Tensor:
    return torch.cat([part.reshape(-1, part.shape[-1]) for part in parts])


def _part(module: nn.Module, leaf: str, expert: int, suffix: str = "") -> Tensor:
    return dense_experts.to_our_order(module, leaf, getattr(module, leaf + suffix)[expert])


def _matrices(module: nn.Module, leaf: str) -> Iterator[Tensor]:
    return (_part(module, leaf, expert) for expert in range(len(getattr(module, leaf))))


def _record(
    solution: Solution,
    name: str,
    module: nn.Module,
    leaf: str,
    inlet: Inlet,
    fits: list[Fit],
    methods: list[str],
) -> None:
    weight = stack_experts((fit.weight for fit in fits), len(fits))
    bias = stack_biases(module, leaf, getattr(module, f"{leaf}_bias", None))
    projection = SolvedWeight(weight, bias, inlet.transform, inlet.input_scale)
    solution.modules.setdefault(name, []).append(projection)
    for expert, (fit, method) in enumerate(zip(fits, methods, strict=True)):
        solution.errors.append(LayerError(f"{name}.{expert}.{leaf}", fit.error(), method))
