"""A model that the user named, with any adapter."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ...plugin.hub.adapter import Adapter
from ...plugin.hub.load import load
from ...plugin.hub.tokenizer import load_tokenizer
from ...plugin.patch.model import dequantize_model
from .files import Files
from .merging import merge_adapter


@dataclass(frozen=True)
class StoredOrigin:
    named: Files  # the base or the adapter
    base: Files
    adapter: Files | None
    trust_remote_code: bool

    @property
    def label(self) -> str:
        return self.base.label

    @property
    def folders(self) -> list[Path]:
        return [each.path for each in (self.base, self.adapter) if each]

    @property
    def tokenizer(self) -> Files:
        """An adapter's own may have more tokens, or another chat template."""
        return self.adapter if self.adapter and self.adapter.has_tokenizer else self.base

    @property
    def _added(self) -> Files | None:
        """An adapter that was named apart from the model."""
        return self.adapter if self.adapter != self.named else None

    def arguments(self) -> dict[str, object]:
        """Those of `quantize_model` that would give this origin again."""
        return {
            "model": self.named.argument,
            "revision": self.named.commit,
            "adapter": self._added and self._added.argument,
            "trust_remote_code": self.trust_remote_code,
        }

    def load_tokenizer(self) -> Any:
        named, added = self.named, self._added.name if self._added else None
        return load_tokenizer(named.name, named.revision, self.trust_remote_code, added)

    def load_whole(self, dtype: torch.dtype) -> Any:
        """On the host, with the adapter merged in."""
        named, trust = self.named, self.trust_remote_code
        if adapter := self._added and Adapter.read(self._added.name, {}):
            adapter.check_basis(named.name, named.revision)  # before the wait for the weights
        model = load(named.name, dtype=dtype, revision=named.revision, trust_remote_code=trust)
        dequantize_model(model)  # FP8 layers would expand anyway, and warn of it
        if adapter:
            model = _for_task_of(adapter, model)
            adapter.attach_to(model)
        if self.adapter:
            merge_adapter(model, self.adapter.name)
        return model


def _for_task_of(adapter: Adapter, model: Any) -> Any:
    """The model's weights in the class that the adapter was trained in, a classifier say."""
    if (kind := adapter.task_class(model.config)) is None:
        return model
    name, model.config.architectures = model.name_or_path, [kind.__name__]
    weights = {"state_dict": model.state_dict(), "dtype": model.dtype}
    model, info = kind.from_pretrained(
        None, config=model.config, output_loading_info=True, **weights
    )
    model.name_or_path = name
    if lacking := [key for key in info["missing_keys"] if not adapter.holds(key)]:
        raise ValueError(f"neither the model nor {adapter.source} holds {min(lacking)}")
    return model
