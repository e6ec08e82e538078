"""The private names of transformers and accelerate that layers need. It imports neither at first.

hub/private.py has those that need transformers imported.
"""

import functools
import sys
import warnings
from typing import Any

from packaging.version import Version
from torch import Tensor, nn

NEWEST_TESTED = (5, 27)
# What accelerate puts on a module to move its inputs to its device.
DEVICE_HOOK_ATTRIBUTES = ("forward", "_old_forward", "_hf_hook")


def warn_of_untested_transformers() -> None:
    _warn_once(sys.modules["transformers"].__version__)


@functools.cache
def _warn_once(version: str) -> None:
    if Version(version).release[:2] > NEWEST_TESTED:
        tested = ".".join(map(str, NEWEST_TESTED))
        warnings.warn(
            f"fp4kit relies on private parts of transformers, and was tested up to {tested}. This "
            f"is {version}: if something fails, upgrade fp4kit or install transformers=={tested}.*",
            stacklevel=1,
        )


def base_of_models() -> Any:
    """None until transformers has been imported, before which there can be none of its models."""
    return getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)


def transformers_models_in(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, base_of_models() or ())]


def mark_initialized(owner: nn.Module | Tensor, is_initialized: bool = True) -> None:
    """Keeps transformers' weight initialization away."""
    owner.__dict__["_is_hf_initialized"] = is_initialized


def forget_ties(owner: nn.Module, parameter: str) -> bool:
    """Drops a parameter from a model's tables of tied weights. True if that empties them."""
    ties = owner.__dict__.get("all_tied_weights_keys", {})
    kept = {target: source for target, source in ties.items() if parameter not in (target, source)}
    if len(kept) < len(ties):
        owner.__dict__.update(all_tied_weights_keys=kept, _tied_weights_keys=dict(kept))
    return bool(ties) and not kept


def apply_gate(experts: Any, gate_and_up: Tensor) -> Tensor:
    return experts._apply_gate(gate_and_up)


def has_expert_plan(model: Any) -> bool:
    return bool(model._ep_plan)


def has_adapter(model: nn.Module) -> bool:
    """Whether `add_adapter` or `load_adapter` gave it one. transformers then saves only that."""
    return getattr(model, "_hf_peft_config_loaded", False)


def forget_adapter(model: nn.Module) -> None:
    """After a merge, so that transformers saves the whole model again."""
    for mark in ("peft_config", "_hf_peft_config_loaded"):
        vars(model).pop(mark, None)


def is_sharded(model: Any) -> bool:
    return model._device_mesh is not None


def attention_of(config: Any) -> str:
    return config._attn_implementation


def move_device_hook(old: nn.Module, new: nn.Module) -> None:
    if device_hook := getattr(old, "_hf_hook", None):
        from accelerate.hooks import add_hook_to_module, remove_hook_from_module

        remove_hook_from_module(old)
        old.__dict__.pop("forward", None)  # a cycle, which would keep the old weight alive
        add_hook_to_module(new, device_hook)
