"""Guards transformers' own `save_pretrained`, which a model keeps if only a part of it is patched.

It would write FP4 bytes under a dense config, and those load as random weights. A layer cannot see
the model that holds it, so the guard wraps the method on the models' base class.
"""

import functools
import inspect
from contextvars import ContextVar
from typing import Any

import torch

from . import hooks
from .placeholder import WeightPlaceholder

_is_saving = ContextVar("is_saving", default=False)


def install() -> None:
    if base := hooks.base_of_models():
        _wrap(base)
    else:
        _wait_for_transformers()


def is_saving() -> bool:
    """Whether transformers is saving a whole model, from a state dict that it builds itself."""
    return _is_saving.get()


@functools.cache
def _wait_for_transformers() -> None:
    """Until it is imported there is nothing to wrap, so each new module looks again."""

    def look(*_: object) -> None:
        # Dynamo ignores the caches, and would wrap once more in each call of a compiled forward.
        if not torch.compiler.is_dynamo_compiling():
            install()

    torch.nn.modules.module.register_module_module_registration_hook(look)


@functools.cache
def _wrap(base: Any) -> None:
    save = base.save_pretrained

    @functools.wraps(save)
    def save_pretrained(model: Any, /, *args: Any, **options: Any) -> Any:
        state = inspect.signature(save).bind(model, *args, **options).arguments.get("state_dict")
        is_whole = not hooks.has_adapter(model)
        if is_whole:
            _refuse_fp4_layers(model, state)
        token = _is_saving.set(is_whole and state is None)
        try:
            return save(model, *args, **options)
        finally:
            _is_saving.reset(token)

    base.save_pretrained = save_pretrained


def _refuse_fp4_layers(model: Any, state: dict[str, Any] | None) -> None:
    if state is not None:
        has_fp4 = any(key.endswith(".weight_packed") for key in state)
        if not has_fp4 or getattr(model.config, "quantization_config", None):
            return
    for name, module in model.named_modules():
        if isinstance(vars(module).get("weight"), WeightPlaceholder):
            raise RuntimeError(
                f"{name} is an FP4 layer that this model does not know of. "
                "Call fp4kit.make_savable(model), then save it again."
            )
