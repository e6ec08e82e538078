"""How a product reaches its weight's back end: directly, or through a torch operator."""

import warnings
from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor
from torch._library.custom_ops import CustomOpDef

from .backend import Backend, Mode, PackedWeight
from .packing import BACKENDS, backend_for, move

_WEIGHT = "Tensor data, str backend, str format, SymInt rows, SymInt columns, bool fits_16_bits"

# The products that asked for W4A8, by whether their input was rounded. A fused step's own are not
# among them.
FP8_PRODUCTS = Counter[bool]()


def multiply(x: Tensor, weight: PackedWeight, bias: Tensor | None, mode: Mode) -> Tensor:
    """W4A8 keeps its 16 bits wherever the back end gains nothing by rounding."""
    backend, weight = usable(weight)
    if mode.activations == "fp8":
        rounds = backend.rounds_to_fp8(x, weight, mode)
        FP8_PRODUCTS[rounds] += 1
        mode = mode if rounds else mode._replace(activations=None)
    if mode.activations or mode.routing:
        return backend.multiply(x, weight, bias, mode)
    return backend.linear(x, weight, bias)


def usable(weight: PackedWeight) -> tuple[Backend, PackedWeight]:
    """The weight's back end, unless something moved the bytes without telling their layer."""
    backend = BACKENDS[weight.backend]
    if backend.holds(weight.data):
        return backend, weight
    if backend_for(device := weight.data.device) is not backend:
        warnings.warn(
            f"fp4kit: a weight was moved to {device} without its layer, and is now reshuffled on "
            "every call. Call .to(device) on the model to do that once.",
            stacklevel=1,
        )
        weight = move(weight, device)
    return BACKENDS[weight.backend], weight


def weight_operator(
    name: str, arguments: str, results: str = "Tensor"
) -> Callable[..., CustomOpDef]:
    """Makes a function an operator, which takes a PackedWeight's fields after its `arguments`."""
    schema = f"({arguments}, {_WEIGHT}) -> {results}"
    return torch.library.custom_op(f"fp4kit::{name}", mutates_args=(), schema=schema)
