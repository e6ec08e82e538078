"""Swaps a model's linear layers for FP4 ones, and back."""

from torch import nn

from ... import kernels
from ...formats import get_format
from ...quantize import global_scale_for, largest_magnitude, quantize_tensor
from ...quantize.grid import one_warning
from ...quantize.tensor import check_method
from ..hub.saving import dequantize, make_savable
from ..layers.build import packed_like
from ..layers.dense_experts import is_dense_experts
from ..layers.experts import FP4Experts
from ..layers.foreign_experts import adapt_experts
from ..layers.packed import PackedModule, check_activations
from ..layers.surgery import naming, replace_module, untie
from ..parallel.exchange import is_split
from .expanding import in_place_of
from .plan import PlanStep, dense_matrices, is_layer, make_plan
from .report import PatchReport, model_bytes
from .selection import Formats, Selection, Skip


def patch_model(
    model: nn.Module,
    format: Formats,
    skip: Skip = None,
    activations: str | None = None,
    *,
    method: str = "search",
) -> PatchReport:
    """Quantize a model's `nn.Linear` and `Conv1D` layers and fused experts in place, one at a time.

    Everything is checked first, so a model that is refused is left as it was.

    Args:
        format: "nvfp4", "mxfp4", "fp8" or "mxfp8", or a mapping from names or patterns to those
            or None.
        skip: names or patterns to leave dense, besides the head, routers and vision towers.
            An empty list quantizes those too.
        activations: "fp4" runs the model's FP4 layers as W4A4 and "fp8" as W4A8, also any that it
            had already.
        method: as for `quantize_tensor`.
    """
    check_activations(activations)
    check_method(method)
    _check_model(model)
    if not any(map(is_split, model.modules())):  # a plan's hooks expect their own interface
        adapt_experts(model)
    plan = make_plan(model, Selection(format, skip))
    replaced = {step.name: step.choice.format for step in plan if step.choice.format}
    skipped = {step.name: step.choice.reason for step in plan if not step.choice.format}
    if all(get_format(name).code_bits > 4 for name in replaced.values()):
        _fp4_layers(model, activations)
    bytes_before = model_bytes(model)
    quantize_layers(model, [step for step in plan if step.choice.format], method)
    switch_on_activations(model, activations)
    return PatchReport(replaced, skipped, bytes_before, model_bytes(model))


@one_warning()
def quantize_layers(model: nn.Module, steps: list[PlanStep], method: str) -> None:
    largest = _survey(model, steps)
    try:
        for step in steps:
            new = _quantize(step, model.get_submodule(step.name), method, largest[step.scale_group])
            for name in step.names:
                untie(model, f"{name}.weight")
            replace_module(model, step.names, new)
    finally:
        make_savable(model)


def switch_on_activations(model: nn.Module, activations: str | None) -> None:
    """Gives every FP4 layer this mode. None leaves each as it is."""
    for layer in _fp4_layers(model, activations):
        layer.activations = activations


def _fp4_layers(model: nn.Module, activations: str | None) -> list[PackedModule]:
    """Those that this mode applies to. A mode with none is refused."""
    if activations is None:
        return []
    layers = [module for module in model.modules() if isinstance(module, PackedModule)]
    if not layers:
        raise ValueError(
            f"activations={activations!r} needs FP4 layers, and this model has none: "
            "give an FP4 format to quantize it to"
        )
    return layers


def dequantize_model(model: nn.Module) -> nn.Module:
    """Turn every FP4 and FP8 layer into a dense one with the same values. In place."""
    _check_model(model)
    return dequantize(model)


def _check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be an nn.Module, not {type(model).__name__}")
    if is_layer(model):
        raise ValueError(
            "a lone layer cannot be swapped in place: use from_linear, or put it in nn.Sequential"
        )


def _survey(model: nn.Module, steps: list[PlanStep]) -> dict[str, float]:
    """Refuses what cannot be quantized, and finds the largest weight of each scale group."""
    largest: dict[str, float] = {}
    for step in steps:
        for matrix in dense_matrices(model.get_submodule(step.name)):
            with naming(step.name):
                if matrix.is_meta:
                    raise ValueError(
                        "its weight is on the meta device, so the model is offloaded or not "
                        "loaded. Load it whole, or use fp4kit.load(name, format=...)."
                    )
                kernels.backend_for(matrix.device).check_size(*matrix.shape[-2:])
                found = largest_magnitude(matrix)
            largest[step.scale_group] = max(found, largest.get(step.scale_group, 0.0))
    return largest


def _quantize(step: PlanStep, dense: nn.Module, method: str, largest: float) -> nn.Module:
    format = step.choice.format
    assert format is not None
    if is_dense_experts(dense):
        return in_place_of(dense, FP4Experts.from_dense(dense, format, method))
    (matrix,) = dense_matrices(dense)
    shared = global_scale_for(largest) if get_format(format).has_global_scale else None
    weight = quantize_tensor(matrix, format, method, global_scale=shared)
    return in_place_of(
        dense, packed_like(dense, [(weight, dense._parameters["bias"])], matrix.dtype)
    )
