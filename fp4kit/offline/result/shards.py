"""Deals tensors out to safetensors files of a few GB."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from ...checkpoints import folder

# The host holds one shard. A larger tensor gets a file of its own.
SHARD_BYTES = 4 * 10**9


class Shards:
    def __init__(self, draft: Path) -> None:
        self._draft = draft
        self._held: dict[str, Tensor] = {}
        self._written: list[list[str]] = []  # the keys in each file
        self._held_bytes = self._total_bytes = 0

    def add(self, tensors: dict[str, Tensor]) -> None:
        for key, tensor in tensors.items():
            if self._held and self._held_bytes + tensor.nbytes > SHARD_BYTES:
                self._flush()
            # safetensors refuses tensors that share memory, as experts that stay dense do.
            self._held[key] = tensor.clone(memory_format=torch.contiguous_format)
            self._held_bytes += tensor.nbytes

    def _flush(self) -> None:
        save_file(self._held, self._unnamed(len(self._written)), {"format": "pt"})
        self._written.append(list(self._held))
        self._total_bytes += self._held_bytes
        self._held, self._held_bytes = {}, 0

    def _unnamed(self, index: int) -> Path:
        """A shard's name holds the number of shards, which only the end tells."""
        return self._draft / f"shard-{index}"

    def finish(self) -> None:
        """config.json must be there already."""
        self._flush()
        count, weight_map = len(self._written), dict[str, str]()
        for index, keys in enumerate(self._written):
            name = f"model-{index + 1:05}-of-{count:05}.safetensors"
            shard = self._unnamed(index).rename(
                self._draft / (name if count > 1 else folder.WEIGHTS)
            )
            shutil.copymode(self._draft / folder.CONFIG, shard)  # safetensors made it private
            weight_map |= dict.fromkeys(keys, name)
        if count > 1:
            content = {"metadata": {"total_size": self._total_bytes}, "weight_map": weight_map}
            text = json.dumps(content, indent=2, sort_keys=True)
            (self._draft / folder.INDEX).write_text(text + "\n")
