"""Tells the modules that an op can stand for from those that must run by their own forward."""

import inspect
from types import MethodType
from typing import Any

from torch import nn

from ...kernels.backend import GELU_GATE, Gate
from ...kernels.step import Part
from ...kernels.transform import is_block_transform
from ...runtime.ops import Linear, Stack
from ..layers.experts import FP4Experts
from ..layers.linear import LAYERS
from ..patch.expanding import packed_form
from ..patch.subclass import own_class
from .lora import split_lora

_GATES = {
    **dict.fromkeys(("SiLU", "SiLUActivation"), Gate()),
    **dict.fromkeys(("GELUTanh", "NewGELUActivation"), GELU_GATE),
}


def is_original(module: nn.Module, family: str) -> bool:
    """Whether a module still runs the family's own code."""
    source = f"transformers.models.{family}.modeling_{family}"
    origin = inspect.unwrap(type(module).forward).__module__
    if own_class(module).__module__ != source or not origin.startswith((source, "kernels.")):
        return False
    # transformers may bind the forward of a kernel from the hub, which computes the same.
    bound = vars(module).get("forward")
    is_hub_kernel = isinstance(bound, MethodType) and bound.__qualname__.endswith(".forward")
    return bound is None or (is_hub_kernel and hasattr(module, "kernel_layer_name"))


def gate_of(activation: nn.Module) -> Gate | None:
    return _GATES.get(type(activation).__name__)


def is_squared_relu(activation: nn.Module | None) -> bool:
    return type(activation).__name__ == "ReLUSquaredActivation"


def epsilon_of(norm: Any) -> float:
    return norm.eps if hasattr(norm, "eps") else norm.variance_epsilon


def linear(layer: Any) -> Linear:
    if lora := split_lora(layer):
        (_, part, transform), adapter = linear(lora[0]), lora[1]
        if part is None or part.adapter:
            return Linear(layer)
        return Linear(layer, part._replace(adapter=adapter), transform)
    packed = _packed(layer)
    if type(packed) in LAYERS.values() and _is_bare(packed):
        transform = packed.input_transform and packed.input_transform.values
        if transform is None or is_block_transform(transform, packed.in_features):
            part = Part(packed.packed_weight(), packed.bias, fp8=bool(packed.activations))
            return Linear(layer, part, transform)
    if type(layer) is nn.Linear and type(layer.weight) is nn.Parameter and _is_bare(layer):
        return Linear(layer, Part(layer.weight, layer.bias))
    return Linear(layer)


def stacks(experts: Any) -> tuple[Stack, Stack] | None:
    experts = _packed(experts)
    if type(experts) is not FP4Experts:
        return None
    up, down, dense = experts.up, experts.down, experts.blueprint
    if not (experts._gate if dense.has_gate else is_squared_relu(getattr(dense, "act_fn", None))):
        return None
    if not all(map(_is_bare, (experts, up, down))):
        return None
    first = Stack(up.packed_weight(), up.bias, up.before, experts._gate, bool(up.activations))
    return first, Stack(down.packed_weight(), down.bias, down.before, None, bool(down.activations))


def _packed(module: Any) -> Any:
    """An FP4 module itself or an FP8 one's twin, unless something has replaced its forward."""
    return None if "forward" in vars(module) else packed_form(module)


def _is_bare(module: Any) -> bool:
    """Whether a module does nothing but multiply, after a transform or W4A8's rounding."""
    if "forward" in vars(module) or getattr(module, "output_transform", None) is not None:
        return False
    return getattr(module, "activations", None) in (None, "fp8")
