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
from ..experts import FP4Experts
from ..packed import PackedModule
from ..subclass import blank, extend, extensions_of, own_class, retract


def make_savable(model: nn.Module) -> None:
    """Makes `save_pretrained` write an FP4 checkpoint. `patch_model` and `load` call this.

    Call it yourself after swapping layers by hand, or after patching only a part of a model.
    """
    # A subclass, because transformers' own method writes the config first and in place, so that an
    # interrupted save could pair it with older weights.
    if "transformers.modeling_utils" not in sys.modules:
        return
    from transformers import PreTrainedModel

    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            if _has_fp4(module):
                extend(module, _saving)
            elif _saving in extensions_of(module):
                retract(module, _saving)
                module.config.__dict__.pop("quantization_config", None)


def _has_fp4(model: nn.Module) -> bool:
    return any(isinstance(module, PackedModule) for module in model.modules())


def _saving(base: Any) -> dict[str, Any]:
    return {"save_pretrained": _save_pretrained}


def _blank(base: Any) -> Any:
    """Models that version 0.1 pickled name this function."""
    return blank(base, frozenset([_saving]))


def _save_pretrained(
    model: Any, save_directory: str | PathLike[str], is_main_process: bool = True, **options: Any
) -> None:
    """Write a compressed-tensors checkpoint, or gpt-oss's layout for gpt-oss."""
    from . import private
    from .export import export

    save = functools.partial(own_class(model).save_pretrained, model)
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
    if hasattr(model.config, "quantization_config"):
        model.config.quantization_config = config  # in case the config is then saved by itself
    _give_notices(model, config)
    return None


def _give_notices(model: nn.Module, config: dict[str, Any]) -> None:
    if any(MARKER in group["weights"] for group in config.get("config_groups", {}).values()):
        message = "needs more than compressed-tensors can say, so only fp4kit will load it"
    elif config.get("transform_config"):
        message = "has run-time transforms, which plain transformers ignores: use fp4kit or vLLM"
    elif any(isinstance(each, FP4Experts) and "nvfp4" in each.format for each in model.modules()):
        message = "has NVFP4 experts, which plain transformers misreads: use fp4kit or vLLM"
    else:
        return
    warnings.warn(f"fp4kit: this checkpoint {message}", stacklevel=3)
