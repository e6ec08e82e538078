"""A rotary embedding's frequencies, at an address that a graph can keep."""

from typing import Any

import torch
from torch import nn

from ...kernels.step import Rope


def has_moving_rope(module: nn.Module) -> bool:
    """Whether it chooses its frequencies by the length."""
    kinds = str(vars(module).get("rope_type"))
    return "dynamic" in kinds or "longrope" in kinds


class RopeFollower:
    """`kind` is the type of layer, where a module has a rope for each."""

    def __init__(self, module: Any, kind: str | None = None) -> None:
        self._module, self.is_moving = module, has_moving_rope(module)
        self._kind, self._prefix = ([kind], f"{kind}_") if kind else ([], "")
        with torch.inference_mode(False):
            frequencies = torch.zeros_like(self._read("inv_freq"), dtype=torch.float32)
        self.rope = Rope(frequencies, self._read("attention_scaling"))

    def follow(self, last_position: int) -> None:
        """For a moving rope, transformers waits for the GPU here."""
        frequencies = self.rope.frequencies
        if self.is_moving:
            shape = (3, 1, 1) if hasattr(self._module, "mrope_section") else (1, 1)
            position = frequencies.new_full(shape, last_position, dtype=torch.long)
            self._module(frequencies, position, *self._kind)
        frequencies.copy_(self._read("inv_freq"))

    def _read(self, name: str) -> Any:
        return getattr(self._module, self._prefix + name)
