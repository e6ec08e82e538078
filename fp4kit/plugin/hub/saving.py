"""Gives a model with FP4 layers a `save_pretrained` that writes a standard checkpoint."""

import functools
import sys
import warnings
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from ...checkpoints.scheme import MARKER
from ...checkpoints.writer import replacing_model_in
from ..packed import PackedModule


def make_savable(model: nn.Module) -> None:
    """Gives each transformers model in `model` a subclass if it has FP4 layers, else its base.

    A subclass, because transformers' own method writes the config first and in place, so that an
    interrupted save could pair it with older weights.
    """
    if "transformers.modeling_utils" not in sys.modules:
        return
    from transformers import PreTrainedModel

    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            base: Any = getattr(module, "_without_fp4", type(module))
            module.__class__ = _savable(base) if _has_fp4(module) else base
    if isinstance(model, PreTrainedModel) and not _has_fp4(model):
        settings = getattr(model.config, "quantization_config", None)
        if getattr(settings, "quant_method", None) == "fp4kit":
            del model.config.quantization_config


def _has_fp4(model: nn.Module) -> bool:
    return any(isinstance(module, PackedModule) for module in model.modules())


@functools.cache
def _savable(base: Any) -> Any:
    # Under any other name, transformers takes the class for custom code.
    members = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    methods = {"save_pretrained": _save_pretrained, "__reduce_ex__": _reduce}
    return type(base)(base.__name__, (base,), {**members, **methods, "_without_fp4": base})


def _blank(base: Any) -> Any:
    return object.__new__(_savable(base))


def _reduce(model: Any, protocol: int) -> tuple[Any, ...]:
    """pickle would look the class up by its name, and find the base."""
    return _blank, (model._without_fp4,), model.__getstate__()


def _save_pretrained(
    model: Any, save_directory: str | PathLike[str], is_main_process: bool = True, **options: Any
) -> None:
    """Write a compressed-tensors checkpoint, or gpt-oss's layout for gpt-oss."""
    from . import private
    from .export import export

    save = functools.partial(model._without_fp4.save_pretrained, model)
    if getattr(model, "_hf_peft_config_loaded", False) or not _has_fp4(model):
        return save(save_directory, is_main_process, **options)  # with adapters, saves only those
    if not is_main_process:
        return None
    for name in ("state_dict", "variant"):
        if options.get(name) is not None:
            raise ValueError(f"save_pretrained cannot take `{name}` for a model with FP4 layers")
    folder = Path(save_directory)
    if options.get("push_to_hub"):
        options.setdefault("repo_id", folder.absolute().name)

    tensors, config = export(model)
    options |= {"state_dict": tensors, "save_original_format": False}
    described = private.overriding(model.config, quantization_config=config)
    with replacing_model_in(folder) as draft, described:
        save(draft, **options)
    _give_notices(config)
    return None


def _give_notices(config: dict[str, Any]) -> None:
    if any(MARKER in group["weights"] for group in config.get("config_groups", {}).values()):
        message = "needs more than compressed-tensors can say, so only fp4kit will load it"
    elif config.get("transform_config"):
        message = "has run-time transforms, which plain transformers ignores: use fp4kit or vLLM"
    else:
        return
    warnings.warn(f"fp4kit: this checkpoint {message}", stacklevel=3)
