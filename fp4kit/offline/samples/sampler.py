"""Draws windows of tokens from a model, at temperature 1.

Each sample has random numbers of its own, so neither the batch nor a resumed run changes them.
"""

import gc
import math
import random
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from ...plugin.patch.plan import PlanStep
from ..scoring import predicts_text
from ..shelf import Shelf
from ..source import DenseModel
from .author import load_author
from .script import Script, script_for

# A longer window is several samples end to end, so that four times as many fit in a batch.
_SAMPLE_TOKENS = 512
_BATCH_TOKENS = 32768  # a cache of 4.3 GB for Llama-3.1-8B
_NAME = "samples"


class TextSampler:
    """Building it refuses what cannot work, and `draw` does the work."""

    def __init__(
        self, dense: DenseModel, tokenizer: Any, count: int, length: int, seed: int
    ) -> None:
        if not predicts_text(dense.skeleton):
            raise ValueError(
                f"a {type(dense.skeleton).__name__} does not write text, so it cannot calibrate "
                "itself: give it calibration data"
            )
        self._dense, self._script, self._seed = dense, script_for(tokenizer), seed
        self.count, self.length = count, length
        given = len(self._script.opening)
        if length < (least := max(2, 2 * given)):
            raise ValueError(
                f"windows of {length} tokens leave the model too little to write after the {given} "
                f"that open each: ask for a window length of {least} or more"
            )
        self._pieces = max(1, length // max(_SAMPLE_TOKENS, 4 * given))

    def draw(
        self, steps: list[PlanStep], device: torch.device, shelf: Shelf, progress: bool
    ) -> Tensor:
        """[count, length], on the host. Each batch is kept on the shelf, and not drawn again."""
        wanted, length = self.count * self._pieces, math.ceil(self.length / self._pieces)
        empty = torch.empty((0, length), dtype=torch.int64, device="cpu")
        samples = (shelf.get(_NAME) or {_NAME: empty})[_NAME].clone()
        if len(samples) < wanted:
            model, rows = load_author(self._dense, steps, device), max(1, _BATCH_TOKENS // length)
            bar = tqdm(desc="Sampling", total=wanted * length, unit="token", disable=not progress)
            while len(samples) < wanted:
                bar.update(samples.numel() - bar.n)
                indices = range(len(samples), min(wanted, len(samples) + rows))
                chances = [random.Random(f"{self._seed} {index}") for index in indices]
                try:
                    drawn = _Batch(self._script, chances, bar).generate(model, length)
                except torch.OutOfMemoryError:
                    if len(indices) == 1:
                        raise
                    rows = len(indices) // 2
                else:
                    samples = torch.cat([samples, drawn])
                    shelf.put(_NAME, {_NAME: samples})
            bar.close()
            del model
            gc.collect()  # its modules refer to one another, and calibration needs the room
        return samples.view(self.count, -1)[:, : self.length].contiguous()


class _Batch:
    """A logits processor that leaves each row one token: the one drawn, or else the script's."""

    def __init__(self, script: Script, chances: list[random.Random], bar: "tqdm[Any]") -> None:
        self._chances, self._bar = chances, bar
        self._writers = [script.write(chance) for chance in chances]

    def generate(self, model: Any, length: int) -> Tensor:
        first = torch.tensor([[next(writer)] for writer in self._writers], device=model.device)
        self._bar.update(len(first))
        return model.generate(
            input_ids=first,
            attention_mask=torch.ones_like(first),
            max_new_tokens=length - 1,
            logits_processor=[self],
            use_cache=True,
        ).cpu()

    def __call__(self, _: Tensor, scores: Tensor) -> Tensor:
        below = scores.softmax(-1).cumsum(-1, dtype=torch.float64)
        if below[:, -1].isnan().any():
            raise ValueError(
                "the model gives logits of NaN. If it overflows float16, use bfloat16."
            )
        points = below.new_tensor([[chance.random()] for chance in self._chances]) * below[:, -1:]
        drawn = torch.searchsorted(below, points).flatten().tolist()
        chosen = [[writer.send(token)] for writer, token in zip(self._writers, drawn, strict=True)]
        self._bar.update(len(chosen))
        index = torch.tensor(chosen, device=scores.device)
        return torch.full_like(scores, -math.inf).scatter_(1, index, 0)
