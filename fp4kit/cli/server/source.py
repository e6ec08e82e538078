"""What the server loads: a model, its config, and its tokenizer or processor."""

import functools
import os
import warnings
from dataclasses import dataclass
from typing import Any

import torch

from ...checkpoints import folder
from ...plugin.hub.adapter import find_adapter
from ...plugin.hub.config import parse_config
from ...plugin.hub.tokenizer import load_tokenizer
from ...plugin.patch.selection import Formats
from ..answer import load_for_decoding
from ..finite import NOT_FINITE

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


@dataclass
class ModelSource:
    """The command's arguments. A pickled copy reads the files again."""

    name: str
    formats: Formats | None
    dtype: str
    device: str | None
    revision: str | None
    trust_remote_code: bool
    adapter: str | None
    speculate: bool = False

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in self.__dataclass_fields__}

    def load_model(self) -> Any:
        hub = (self.revision, self.trust_remote_code)
        model = load_for_decoding(
            self.name, self.formats, self.dtype, self.device, *hub, self.adapter, self.speculate
        )
        _refuse_nan(model, self.name)
        return model

    @functools.cached_property
    def config(self) -> Any:
        name, hub = self._base()
        with folder.as_plain_utf8(name) as path:
            return parse_config(path, hub, {"trust_remote_code": self.trust_remote_code})[0]

    @functools.cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.name, self.revision, self.trust_remote_code, self.adapter)

    @functools.cached_property
    def processor(self) -> Any:
        """The tokenizer, within a processor if the model also takes images or audio."""
        from transformers import AutoProcessor

        tokenizer, (name, hub) = self.tokenizer, self._base()
        if not any(folder.find_file(name, file, **hub) for file in _PROCESSOR_FILES):
            return tokenizer
        try:
            with folder.as_plain_utf8(name) as path:
                processor = AutoProcessor.from_pretrained(
                    path, trust_remote_code=self.trust_remote_code, **hub
                )
        except (ImportError, ValueError) as error:  # as when Pillow or torchvision is missing
            cause = " ".join(str(error).split())
            warnings.warn(f"serving text only, as the processor fails: {cause}", stacklevel=1)
            return tokenizer
        if not hasattr(processor, "tokenizer"):
            return tokenizer
        if tokenizer.name_or_path != name:  # an adapter's
            processor.tokenizer = tokenizer
            processor.chat_template = tokenizer.chat_template or processor.chat_template
        return processor

    def _base(self) -> tuple[str, dict[str, Any]]:
        hub = {"revision": self.revision}
        adapter = find_adapter(self.name, **hub)
        return adapter.find_base(hub) if adapter else (os.path.expanduser(self.name), hub)


@torch.no_grad()
def _refuse_nan(model: Any, name: str) -> None:
    """Finite weights may still overflow."""
    if model.main_input_name == "input_ids":
        tokens = torch.arange(2, device=model.device)[None]
        extra = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
        if not model(input_ids=tokens, **extra).logits.amax().isfinite():
            raise ValueError(f"{name}: {NOT_FINITE}")
