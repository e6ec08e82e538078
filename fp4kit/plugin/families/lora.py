"""Sees through peft's LoRA layers, without importing peft."""

import sys
from typing import Any

from torch import nn

from ...kernels.step import Lora


def split_lora(layer: Any, kind: str = "Linear") -> tuple[Any, Lora | None] | None:
    """The base layer and the adapter in use, if this is a LoRA layer that adds one at most.

    `kind` is peft's class. A `ParamWrapper` must be around a module whose only matrix is `weight`.
    """
    source = sys.modules.get("peft.tuners.lora.layer")
    if source is None or type(layer) is not getattr(source, kind, None) or "forward" in vars(layer):
        return None
    if layer.merged and layer.disable_adapters:  # its next forward takes the adapter out again
        return None
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    if layer.merged or layer.disable_adapters or not names:
        return layer.base_layer, None
    name, *others = names
    down, up, dropout = layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name]
    drops = dropout.training and type(dropout) is not nn.Identity
    if others or drops or name in layer.lora_variant or not all(map(_is_matrix, (down, up))):
        return None
    return layer.base_layer, Lora(down.weight, up.weight, float(layer.scaling[name]))


def _is_matrix(layer: nn.Module) -> bool:
    return type(layer) is nn.Linear and layer.bias is None and "forward" not in vars(layer)
