"""The steps of a mixture of experts: route, multiply each group by its own weights, combine.

The experts' weights lie one under the other in a single PackedWeight.
"""

from typing import Any

import torch
from torch import Tensor

from .backend import Gate, Mode, PackedWeight
from .cuda.kernel import MAX_EXPERTS
from .dispatch import multiply, usable, weight_operator
from .linear import checked_input_scale, checked_operands, needs_operator
from .routing import Routing, owners, pair_scales, sort_by_expert, weighted_sum

_ACTIVATIONS = {"plain": None, "rounded": "fp4", "fp8": "fp8"}  # of each kind of product


def route(x: Tensor, chosen: Tensor, weight: PackedWeight, experts: int) -> tuple[Tensor, Routing]:
    """x [tokens, K] once for each expert in chosen [tokens, top k], sorted by expert."""
    x, _ = checked_operands(x, weight, None)
    if x.ndim != 2 or chosen.ndim != 2 or len(chosen) != len(x) or chosen.is_floating_point():
        raise ValueError(
            "experts take an input [tokens, width] and indices [tokens, top k], "
            f"not {list(x.shape)} and {chosen.dtype} {list(chosen.shape)}"
        )
    if chosen.device != x.device:
        raise RuntimeError(f"the input is on {x.device}, but the indices on {chosen.device}")
    if experts > MAX_EXPERTS:
        raise ValueError(f"there may be at most {MAX_EXPERTS} experts, not {experts}")
    if not needs_operator(x, None):
        return usable(weight)[0].route(x, chosen, experts)
    # The table alone needs the back end. Indexing x outside the operator keeps its gradient.
    table, positions, sources = _route_operator(chosen, experts, *weight)
    return x[sources], Routing(table, positions, experts)


def grouped_linear(
    x: Tensor,
    weight: PackedWeight,
    bias: Tensor | None,
    routing: Routing,
    gate: Gate | None = None,
    fp8: bool = False,
) -> Tensor:
    """Sorted tokens times their experts' weights, plus a bias [experts * N], through the gate.

    With `fp8`, as `fp8_linear` does.
    """
    return _grouped("fp8" if fp8 else "plain", x, weight, bias, routing, gate, None)


def rounded_grouped_linear(
    x: Tensor,
    weight: PackedWeight,
    bias: Tensor | None,
    routing: Routing,
    gate: Gate | None = None,
    input_scales: Tensor | None = None,
) -> Tensor:
    """`grouped_linear` as W4A4. NVFP4's `input_scales` are float32 [experts]."""
    return _grouped("rounded", x, weight, bias, routing, gate, input_scales)


def _grouped(
    kind: str,
    x: Tensor,
    weight: PackedWeight,
    bias: Tensor | None,
    routing: Routing,
    gate: Gate | None,
    input_scales: Tensor | None,
) -> Tensor:
    x, bias = checked_operands(x, weight, bias)
    input_scales = checked_input_scale(input_scales, x, routing.experts)
    if needs_operator(x, bias):
        y = _grouped_operator(x, bias, input_scales, kind, *routing, *weight)
        return gate(y) if gate else y
    return multiply(x, weight, bias, _mode(kind, x, input_scales, routing, gate))


def _mode(kind: str, x: Tensor, scales: Tensor | None, routing: Routing, gate: Gate | None) -> Mode:
    return Mode(_ACTIVATIONS[kind], pair_scales(scales, routing, x.shape[0]), routing, gate)


def combine(y: Tensor, routing: Routing, weights: Tensor, weight: PackedWeight) -> Tensor:
    """Each token's sum over its experts. An index that names no expert makes it NaN."""
    if weights.shape != routing.positions.shape or weights.device != y.device:
        raise ValueError(
            f"the routing weights must be {list(routing.positions.shape)} on {y.device}, "
            f"not {list(weights.shape)} on {weights.device}"
        )
    if needs_operator(y, weights):
        return weighted_sum(y, routing, weights)
    return usable(weight)[0].combine(y, routing, weights)


@weight_operator("route", "Tensor chosen, SymInt experts", "(Tensor, Tensor, Tensor)")
def _route_operator(chosen: Tensor, experts: int, *weight: Any) -> tuple[Tensor, Tensor, Tensor]:
    backend, _ = usable(PackedWeight(*weight))
    tokens, top_k = chosen.shape
    block = backend.tokens_per_block(chosen.device, tokens, top_k, experts)
    indices = torch.arange(tokens, device=chosen.device)
    sources, routing = sort_by_expert(indices, chosen, experts, block)
    table = routing.table.new_zeros((_most_blocks(chosen), 4))
    table[: len(routing.table)] = routing.table
    return table, routing.positions, sources


def _most_blocks(chosen: Tensor) -> int:
    """A length for the table that a compiler can work out without knowing the block's size."""
    return chosen.numel() + 8


@_route_operator.register_fake
def _(chosen: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    table = chosen.new_empty((_most_blocks(chosen), 4), dtype=torch.int32)
    return table, table.new_empty(chosen.shape), chosen.new_empty(chosen.numel(), dtype=torch.long)


@weight_operator(
    "grouped_linear",
    "Tensor x, Tensor? bias, Tensor? input_scales, str kind, "
    "Tensor table, Tensor positions, SymInt experts",
)
def _grouped_operator(
    x: Tensor, bias: Tensor | None, input_scales: Tensor | None, kind: str, *rest: Any
) -> Tensor:
    """`kind` is "plain", "rounded" for W4A4, "fp8" for W4A8, or "transposed" for a gradient."""
    routing, weight = Routing(*rest[:3]), PackedWeight(*rest[3:])
    if kind == "transposed":
        backend, weight = usable(weight)
        return backend.input_gradient(x, weight, routing)
    return multiply(x, weight, bias, _mode(kind, x, input_scales, routing, None))


@_grouped_operator.register_fake
def _(x: Tensor, bias: Any, input_scales: Any, kind: str, *rest: Any) -> Tensor:
    routing, weight = Routing(*rest[:3]), PackedWeight(*rest[3:])
    width = weight.columns if kind == "transposed" else weight.rows // routing.experts
    return x.new_empty((x.shape[0], width))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, _, _, ctx.kind, table, positions, ctx.experts, data, *ctx.description = inputs
    ctx.save_for_backward(table, positions, data)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    table, positions, data = ctx.saved_tensors
    routing = Routing(table, positions, ctx.experts)
    for_x = for_bias = None
    if ctx.needs_input_grad[0]:
        kind = "plain" if ctx.kind == "transposed" else "transposed"
        for_x = _grouped_operator(gradient, None, None, kind, *routing, data, *ctx.description)
    if ctx.needs_input_grad[1]:
        owner = owners(routing, gradient.shape[0])  # stray pairs go to a spare row
        sums = gradient.new_zeros((ctx.experts + 1, gradient.shape[1]), dtype=torch.float32)
        for_bias = sums.index_add(0, owner, gradient.float())[:-1].flatten().to(gradient.dtype)
    return for_x, for_bias, *[None] * 11


_grouped_operator.register_autograd(_backward, setup_context=_remember)
