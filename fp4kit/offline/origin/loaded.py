"""A model that the user has loaded already, and the files that it came from."""

import contextlib
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save

from ...checkpoints import folder
from ...plugin.hub.adapter import attach_adapter
from ...plugin.hub.tokenizer import load_tokenizer
from ...plugin.layers.packed import PackedModule
from ...plugin.patch.lazy import LazyParameter
from ..result.command import Variable
from .files import Files
from .merging import merge_adapter

_COMPILED = "_orig_mod"  # what torch.compile's wrapper calls the module in it


@dataclass(frozen=True)
class LoadedOrigin:
    model: Any
    base: Files | None  # where it was loaded from. Its weights may have changed since
    adapter: Files | None  # one that is not on the model yet
    trust_remote_code: bool
    own_tokenizer: Any

    def __post_init__(self) -> None:
        if self.own_tokenizer is not None and not hasattr(self.own_tokenizer, "save_pretrained"):
            raise TypeError(
                "tokenizer must be a tokenizer or a processor of transformers, not a "
                f"{type(self.own_tokenizer).__name__}"
            )

    @property
    def label(self) -> str:
        return self.base.label if self.base else type(self.model).__name__

    @property
    def folders(self) -> list[Path]:
        return [each.path for each in (self.base, self.adapter) if each]

    @property
    def has_adapter(self) -> bool:
        return bool(self.adapter or getattr(self.model, "peft_config", None))

    @property
    def tokenizer(self) -> Files | None:
        """None if the caller gave one, or if the base's lacks tokens that the model was given."""
        if self.own_tokenizer is not None:
            return None
        if self.adapter and self.adapter.has_tokenizer:
            return self.adapter
        if not self.base:
            return None
        config = folder.read_json(folder.find_config(self.base.source, revision=self.base.revision))
        size = getattr(self.model.config.get_text_config(), "vocab_size", None)
        stored = (config.get("text_config") or config).get("vocab_size", size)
        return self.base if stored == size else None

    def arguments(self) -> dict[str, object]:
        """Those of `quantize_model` that would give this origin again."""
        return {
            "model": Variable("model"),
            "tokenizer": None if self.own_tokenizer is None else Variable("tokenizer"),
            "adapter": self.adapter and self.adapter.argument,
            "trust_remote_code": self.trust_remote_code,
        }

    def load_tokenizer(self) -> Any:
        if self.own_tokenizer is not None:
            return getattr(self.own_tokenizer, "tokenizer", self.own_tokenizer)  # a processor's
        if not (files := self.tokenizer):
            raise ValueError(
                "fp4kit cannot tell which tokenizer is this model's, because it came from no "
                "folder or its vocabulary has changed since: pass tokenizer=..."
            )
        base = self.base or files
        added = None if files == base else files.name
        return load_tokenizer(base.name, base.revision, self.trust_remote_code, added)

    def merge_into(self, model: Any) -> None:
        """`model` is the user's, or a copy of it."""
        if self.adapter:
            attach_adapter(model, self.adapter.name, self.base.revision if self.base else None)
        if self.has_adapter:
            merge_adapter(model, self.adapter.name if self.adapter else "the model")

    def save_own_files(self, target: Path) -> None:
        """What is in memory goes before what the base's files say."""
        if self.own_tokenizer is not None:
            self.own_tokenizer.save_pretrained(target)
        elif not self.tokenizer and self.model.main_input_name == "input_ids":
            warnings.warn(
                "fp4kit saves no tokenizer, as it knows of none: pass tokenizer=...", stacklevel=1
            )
        if self.model.can_generate():
            self.model.generation_config.to_json_file(target / folder.GENERATION)
        for each in (self.model, self.model.config):
            if is_own(each):
                custom_object_save(each, target)


def is_own(instance: object) -> bool:
    """Whether its class is from the code that came with a model."""
    return type(instance).__module__.startswith("transformers_modules.")


def unwrap(model: Any) -> Any:
    """The transformers model, from inside torch.compile's or peft's. It must have dense weights."""
    model = getattr(model, _COMPILED, model)
    if hasattr(type(model), "get_base_model"):
        if model.active_peft_config.is_prompt_learning:
            raise ValueError("this adapter is a learnt prompt, which cannot be merged into weights")
        model = model.get_base_model()
    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            "quantize_model takes a folder, a hub name or a transformers model, not a "
            f"{type(model).__name__}. For any other module, use patch_model."
        )
    if any(isinstance(each, PackedModule) for each in model.modules()):
        raise ValueError("this model is quantized already: start from its dense original")
    if getattr(model, "hf_quantizer", None):
        raise ValueError(
            "this model was loaded quantized: load it dense or, if it is FP8, give its name"
        )
    for name, parameter in model.named_parameters():
        if _COMPILED in name.split("."):
            raise ValueError(
                f"torch.compile has wrapped {name.partition(f'.{_COMPILED}')[0]}, and so renamed "
                "its weights: quantize first, or use the module's own compile()"
            )
        if parameter.is_meta or type(parameter) not in (nn.Parameter, LazyParameter):
            raise ValueError(
                f"{name} is not a plain tensor in memory, so the model is offloaded, sharded or "
                "not loaded. Give its folder or name instead, which is read a layer at a time."
            )
    return model


def find_home(model: nn.Module, revision: str | None) -> str | None:
    """The folder or repository that it was loaded from, if that is still there."""
    if name := os.path.expanduser(getattr(model, "name_or_path", None) or ""):
        with contextlib.suppress(OSError):
            folder.find_config(name, revision=revision)
            return name
    return None
