"""Loads a model by name."""

from os import PathLike
from typing import Any

import torch

from .layers import check_activations
from .patch import patch_model
from .selection import Formats, Selection, Skip


def load(
    name_or_path: str | PathLike[str],
    format: Formats | None = None,
    dtype: str | torch.dtype = "auto",
    device_map: Any = None,
    activations: str | None = None,
    *,
    skip: Skip = None,
    **kwargs: Any,
) -> Any:
    """A language model from a folder or the hub, quantized if `format` is given."""
    from transformers import AutoModelForCausalLM

    check_activations(activations)
    if format is not None:
        Selection(format, skip)
    model = AutoModelForCausalLM.from_pretrained(
        name_or_path, dtype=dtype, device_map=device_map, **kwargs
    )
    if format is not None:
        patch_model(model, format, skip, activations)
    return model
