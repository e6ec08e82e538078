"""What the plugin does with one of vLLM's layers of experts. This much needs no vLLM.

vLLM calls the gate and up projections w13, and the down projection w2. Each is [E, N, K].
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.functional import gelu, relu

from ... import kernels
from ...formats import FP4Tensor
from ..layers.surgery import naming
from .layer import Replace, store, stored

PROJECTIONS = ("w13", "w2")


class Activation(NamedTuple):
    """A gate that the first GEMM applies, or a function of that GEMM's result."""

    gate: kernels.Gate | None = None
    function: Callable[[Tensor], Tensor] | None = None
    is_in_halves: bool = True  # whether w13 has all gate rows before all up rows


def find_activation(
    name: str, limit: float | None, alpha: float | None, beta: float | None
) -> Activation | None:
    """By vLLM's name and its `swiglu_` settings, if we can compute it."""
    bound = math.inf if limit is None else limit
    gate = kernels.Gate(1.0 if alpha is None else alpha, bound, beta or 0.0)
    if name == "swigluoai_uninterleave" or (name == "silu" and gate == kernels.Gate(limit=bound)):
        return Activation(gate)
    if (limit, alpha, beta) != (None, None, None):  # vLLM's own kernels differ on what they mean
        return None
    return {
        "swigluoai": Activation(kernels.Gate(1.702, 7.0, 1.0), is_in_halves=False),
        "gelu": Activation(function=partial(_geglu, "none")),
        "gelu_tanh": Activation(function=partial(_geglu, "tanh")),
        "relu2_no_mul": Activation(function=lambda y: relu(y).square(), is_in_halves=False),
    }.get(name)


def _geglu(approximate: str, y: Tensor) -> Tensor:
    return gelu(y[:, 0::2], approximate=approximate) * y[:, 1::2]


def shuffle_experts(
    layer: Any, multipliers: dict[str, Tensor], activation: Activation, replace: Replace
) -> None:
    """Stacks each projection's experts into one shuffled weight, whose gate and up rows alternate.

    Args:
        multipliers: NVFP4's global scales by projection, [E] or [E, 2] for gate and up.
    """
    experts = layer.local_num_experts
    for name in PROJECTIONS:
        codes, scales = (
            getattr(layer, f"{name}_{part}").data for part in ("weight", "weight_scale")
        )
        if name == "w13" and activation.is_in_halves:
            codes, scales = (each.unflatten(1, (2, -1)).transpose(1, 2) for each in (codes, scales))
        codes, scales, by_row = codes.flatten(0, -2), scales.flatten(0, -2), None
        if name in multipliers:
            by_part = multipliers[name].view(experts, 1, -1)
            by_row = by_part.repeat(1, len(codes) // by_part.numel(), 1).view(-1, 1)
        with naming(f"{layer.layer_name}.{name}"):
            store(layer, f"{name}_weight", FP4Tensor(codes, scales, by_row), replace, experts)


def run_experts(
    layer: Any, x: Tensor, chosen: Tensor, weights: Tensor, activation: Activation
) -> Tensor:
    """x is [tokens, width], with each token's experts and their weights, [tokens, top k]."""
    first, second = (stored(layer, f"{name}_weight") for name in PROJECTIONS)
    experts = layer.local_num_experts
    # vLLM sends a CUDA graph's padding to expert -1. Our index for no expert is E.
    x, routing = kernels.route(x, chosen % (experts + 1), first, experts)
    x = kernels.grouped_linear(x, first, bias_of(layer, "w13"), routing, activation.gate)
    if activation.function:
        x = activation.function(x)
    y = kernels.grouped_linear(x, second, bias_of(layer, "w2"), routing)
    return kernels.combine(y, routing, weights, second)


def bias_of(layer: Any, name: str) -> Tensor | None:
    """Only gpt-oss has any, and its rows alternate already."""
    bias = getattr(layer, f"{name}_bias", None)
    return None if bias is None else bias.flatten()
