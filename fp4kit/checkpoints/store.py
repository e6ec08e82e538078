"""The tensors of a checkpoint's safetensors files."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor


class Header(NamedTuple):
    dtype: str  # as safetensors spells it: "U8", "F8_E4M3", "BF16"
    shape: tuple[int, ...]


class TensorStore:
    """Opening it reads the headers alone, and refuses any that do not fit their file."""

    def __init__(self, files: Iterable[str | Path]) -> None:
        self.headers: dict[str, Header] = {}
        self._files: dict[str, Any] = {}
        for path in files:
            try:
                file = safe_open(path, "pt")
            except SafetensorError as error:
                raise ValueError(
                    f"{path} is cut short or damaged: {error}. Download or copy it again."
                ) from None
            for name in file.offset_keys():
                if name in self.headers:
                    raise ValueError(f"{name} is in two files, of which one is {path}")
                view = file.get_slice(name)
                self.headers[name] = Header(view.get_dtype(), tuple(view.get_shape()))
                self._files[name] = file

    def read(self, name: str) -> Tensor:
        """On the CPU, mapped from its file."""
        return self._files[name].get_tensor(name)
