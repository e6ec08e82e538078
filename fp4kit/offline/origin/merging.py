"""Merges a peft adapter into the dense weights that it lies on."""

from typing import Any

from torch import nn

from ...plugin.layers.hooks import forget_adapter


def merge_adapter(model: nn.Module, name: str) -> None:
    """In place. What is left are the model's own modules, with no weights tied."""
    if not getattr(model, "peft_config", None):
        raise ValueError(f"{name} holds an adapter, which needs peft: pip install peft")
    _unshare(model)
    try:
        _merge_children(model)
    except (ValueError, NotImplementedError) as error:
        raise ValueError(f"the adapter in {name} cannot be merged: {error}") from error
    forget_adapter(model)


def _unshare(model: nn.Module) -> None:
    """Or an adapter on a tied head would change the embedding too."""
    seen = set[nn.Parameter]()
    for module in model.modules():
        for key, parameter in module.named_parameters(recurse=False):
            if parameter in seen:
                setattr(module, key, nn.Parameter(parameter.detach().clone()))
            seen.add(parameter)


def _merge_children(parent: nn.Module) -> None:
    """peft's own `merge_and_unload` is for a `PeftModel`, and transformers' loader makes none."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    child: Any
    for key, child in list(parent.named_children()):
        if getattr(child, "disable_adapters", False) is True:
            raise ValueError("it is switched off. Enable it, or unload it.")
        if hasattr(child, "unload_and_optionally_merge_module"):
            child = child.unload_and_optionally_merge_module(
                merge=True, safe_merge=True, adapter_names=None
            )
        elif isinstance(child, BaseTunerLayer):
            child.merge(safe_merge=True)
            child = child.get_base_layer()
        setattr(parent, key, child)
        _merge_children(child)
