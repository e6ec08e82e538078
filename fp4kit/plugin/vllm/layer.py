"""What the plugin does with one of vLLM's linear layers. This much needs no vLLM."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import kernels
from ...checkpoints.fp8 import read_weight
from ...formats import FP4Tensor, QuantizedTensor
from ..layers.surgery import naming

Replace = Callable[[Any, str, Tensor], None]  # gives a layer's parameter new values
# Under `--load-format dummy`, vLLM would draw compressed-tensors' global scales from around zero,
# and the logits would overflow. Its random codes and block scales over this are about 0.02.
DUMMY_DIVISOR = 2.0**14


def shuffle(layer: Any, multipliers: Tensor | None, replace: Replace) -> None:
    """Turns a loaded layer's `weight` and `weight_scale` into one shuffled `weight`.

    Args:
        multipliers: NVFP4's global scale for each merged part, such as q, k and v.
    """
    codes, scales = layer.weight.data, layer.weight_scale.data
    if multipliers is not None:
        widths = torch.tensor(layer.logical_widths, device=codes.device)
        multipliers = multipliers.to(codes.device).repeat_interleave(widths)[:, None]
    with naming(_name_of(layer)):
        store(layer, "weight", FP4Tensor(codes, scales, multipliers), replace)


def shuffle_fp8(layer: Any, replace: Replace) -> None:
    """The same for FP8, with a scale for each merged part, row or block."""
    codes, scales = layer.weight.data, layer.weight_scale.data
    if scales.shape == (len(layer.logical_widths),):
        scales = scales.repeat_interleave(torch.tensor(layer.logical_widths, device=codes.device))
    with naming(_name_of(layer)):
        weight = read_weight(codes, scales, getattr(layer, "weight_block_size", None))
        store(layer, "weight", weight, replace)


def _name_of(layer: Any) -> str:
    return getattr(layer, "prefix", "") or type(layer).__name__


def multiply(layer: Any, x: Tensor, bias: Tensor | None) -> Tensor:
    """vLLM traces this once and drops the guards, so nothing outside the operator may look at M."""
    return kernels.linear(x, stored(layer, "weight"), bias)


def store(
    layer: Any, name: str, weight: QuantizedTensor, replace: Replace, experts: int = 1
) -> None:
    """The shuffled bytes go into the parameter `name`, and `name`_scale is left empty."""
    backend = kernels.backend_for(weight.device)
    backend.check_size(weight.shape[0] // experts, weight.shape[1])
    packed = kernels.pack(weight)
    replace(layer, name, packed.data)
    replace(layer, f"{name}_scale", weight.scales.new_empty(0))
    backend.settle(getattr(layer, name))
    setattr(layer, f"fp4kit_{name}_layout", tuple(packed[1:]))


def is_stored(layer: Any) -> bool:
    return hasattr(layer, "fp4kit_weight_layout")


def stored(layer: Any, name: str) -> kernels.PackedWeight:
    layout = getattr(layer, f"fp4kit_{name}_layout", None)
    if layout is None:
        raise RuntimeError("fp4kit must shuffle a layer's weight itself: load it from a checkpoint")
    return kernels.PackedWeight(getattr(layer, name), *layout)
