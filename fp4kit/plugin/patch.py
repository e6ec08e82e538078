"""Swaps a model's linear layers for FP4 ones, and back."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from .. import kernels
from ..quantize import global_scale_for, largest_magnitude, quantize_tensor
from ..quantize.tensor import check_method
from .layers import LAYERS, FP4Linear, check_activations
from .plan import Step, dense_matrix, is_conv1d, make_plan, names_of_linear_layers
from .report import PatchReport, model_bytes
from .selection import Formats, Selection, Skip
from .surgery import replace_module, untie


def patch_model(
    model: nn.Module,
    format: Formats,
    skip: Skip = None,
    activations: str | None = None,
    *,
    method: str = "search",
) -> PatchReport:
    """Quantize a model's `nn.Linear` and `Conv1D` layers in place, one at a time.

    Everything is checked first, so a model that is refused is left as it was.

    Args:
        format: "nvfp4" or "mxfp4", or a mapping from names or patterns to those or None.
        skip: names or patterns to leave dense, besides the head, routers and vision towers.
            An empty list quantizes those too.
        method: as for `quantize_tensor`.
    """
    check_activations(activations)
    check_method(method)
    _check_model(model)
    plan = make_plan(model, Selection(format, skip))
    replaced = {step.name: step.choice.format for step in plan if step.choice.format}
    skipped = {step.name: step.choice.reason for step in plan if not step.choice.format}
    steps = [step for step in plan if step.choice.format]
    largest = _survey(model, steps)

    bytes_before = model_bytes(model)
    for step in steps:
        dense, chosen = model.get_submodule(step.name), replaced[step.name]
        shared = global_scale_for(largest[step.scale_group]) if chosen == "nvfp4" else None
        matrix = dense_matrix(dense)
        weight = quantize_tensor(matrix, chosen, method, global_scale=shared)
        layer = LAYERS[chosen](weight, dense._parameters["bias"], activations, dtype=matrix.dtype)
        layer.was_conv1d = is_conv1d(dense)
        for name in step.names:
            untie(model, f"{name}.weight")
        replace_module(model, step.names, layer)
        del dense, matrix, weight  # before the next layer's temporaries
    return PatchReport(replaced, skipped, bytes_before, model_bytes(model))


def dequantize_model(model: nn.Module) -> nn.Module:
    """Turn every FP4 layer into a dense one with the same, quantized values. In place."""
    _check_model(model)
    for names in names_of_linear_layers(model):
        layer = model.get_submodule(names[0])
        if isinstance(layer, FP4Linear):
            parent = model.get_submodule(names[0].rpartition(".")[0])
            # An adapter that was built around our layer expects nn.Linear's orientation.
            as_conv1d = layer.was_conv1d and getattr(parent, "fan_in_fan_out", True)
            replace_module(model, names, _dense_layer(layer, as_conv1d))
    return model


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Says which layer an error is about."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def _check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be an nn.Module, not {type(model).__name__}")
    if isinstance(model, nn.Linear) or is_conv1d(model):
        raise ValueError(
            "a lone layer cannot be swapped in place: use from_linear, or put it in nn.Sequential"
        )


def _survey(model: nn.Module, steps: list[Step]) -> dict[str, float]:
    """Refuses what cannot be quantized, and finds the largest weight of each scale group."""
    largest: dict[str, float] = {}
    for step in steps:
        matrix = dense_matrix(model.get_submodule(step.name))
        with naming(step.name):
            if matrix.is_meta:
                raise ValueError(
                    "its weight is on the meta device, so the model is offloaded or not loaded. "
                    "Load it whole, or use fp4kit.load(name, format=...)."
                )
            kernels.backend_for(matrix.device).check_size(*matrix.shape)
            found = largest_magnitude(matrix)
        largest[step.scale_group] = max(found, largest.get(step.scale_group, 0.0))
    return largest


def _dense_layer(layer: FP4Linear, as_conv1d: bool) -> nn.Module:
    from transformers.pytorch_utils import Conv1D

    matrix = layer.unpack().dequantize(layer.weight.dtype)
    rows, columns = matrix.shape
    with torch.device("meta"):
        dense: nn.Module = Conv1D(rows, columns) if as_conv1d else nn.Linear(columns, rows)
    dense.weight = nn.Parameter(matrix.T.contiguous() if as_conv1d else matrix)
    dense.bias = layer.bias
    return dense
