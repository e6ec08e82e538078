"""vLLM's linear layers and experts, as the operands of our ops."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    RowParallelLinear,
    UnquantizedLinearMethod,
)

from ...kernels.step import Part
from ...runtime.ops import Linear, Stack
from .experts import bias_of
from .layer import is_stored, stored
from .method import FP4KitExperts


@dataclass(frozen=True)
class Apart:
    """A module that runs by its own forward, on [tokens, width]."""

    name: str
    module: Any
    is_partial: bool = False  # whether its result is this rank's share of a sum

    def __call__(self, x: Tensor) -> Tensor:
        y = self.module(x.flatten(0, -2))
        y = y[0] if isinstance(y, tuple) else y
        return tensor_model_parallel_all_reduce(y) if self.is_partial else y


def is_partial(layer: Any) -> bool:
    """Some of vLLM's models leave the ranks' exchange to the next norm, which the step replaces."""
    return isinstance(layer, RowParallelLinear) and layer.tp_size > 1 and not layer.reduce_results


def linear(name: str, layer: Any) -> Linear:
    is_joined = isinstance(layer, RowParallelLinear) or getattr(layer, "gather_output", False)
    if is_joined and layer.tp_size > 1:  # its forward has the ranks' exchange
        return Linear(Apart(name, layer, is_partial(layer)))
    part = Part(stored(layer, "weight"), layer.bias) if is_stored(layer) else dense_part(layer)
    return Linear(Apart(name, layer), part)


def width_of(linear: Linear) -> int:
    """Of the result that a layer from `linear` gives this rank."""
    assert isinstance(linear.forward, Apart)
    layer = linear.forward.module
    is_split = isinstance(layer, ColumnParallelLinear) and not layer.gather_output
    return layer.output_size_per_partition if is_split else layer.output_size


def dense_part(layer: Any) -> Part | None:
    """On a CPU, vLLM may have moved the weight into a layout of its own."""
    is_dense = isinstance(layer.quant_method, UnquantizedLinearMethod) and layer.weight.ndim == 2
    return Part(layer.weight, layer.bias) if is_dense else None


def stacks(runner: Any) -> tuple[Stack, Stack] | None:
    """If the experts are whole on this rank, and our GEMM applies their gate."""
    layer = runner.routed_experts
    method = layer.quant_method
    if not isinstance(method, FP4KitExperts) or not method.gate or method.moe.tp_size > 1:
        return None
    up = Stack(stored(layer, "w13_weight"), bias_of(layer, "w13"), _unchanged, method.gate)
    return up, Stack(stored(layer, "w2_weight"), bias_of(layer, "w2"), _unchanged)


def _unchanged(x: Tensor) -> Tensor:
    return x
