"""The windows of tokens that a run calibrates on: the user's data, the model's own, or both."""

import functools
import hashlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..plugin.patch.plan import PlanStep, dense_matrices
from .data import Data, spread_windows
from .data.limits import check_length, check_windows, longest_window
from .recipe import Recipe
from .samples import TextSampler
from .scoring import predicts_text
from .shelf import Shelf
from .source import DenseModel
from .stream import find_decoder_layers

_CPU_WINDOWS, _GPU_WINDOWS = (32, 512), (128, 2048)


class Calibration:
    """`choose` reads the data and refuses what cannot work. Samples are drawn only by `windows`."""

    def __init__(
        self, dense: DenseModel, steps: list[PlanStep], recipe: Recipe, device: torch.device
    ) -> None:
        find_decoder_layers(dense.skeleton)
        if recipe.effort == "high" and not predicts_text(dense.skeleton):
            raise ValueError(
                "high effort needs a model that predicts tokens, which a "
                f"{type(dense.skeleton).__name__} does not"
            )
        self._dense, self._steps, self._recipe, self._device = dense, steps, recipe, device
        self._usual = _CPU_WINDOWS if device.type == "cpu" else _GPU_WINDOWS
        self._given = torch.empty((0, 0), dtype=torch.int64, device="cpu")
        self._sampler: TextSampler | None = None
        self.spare: Tensor | None = None  # windows of the data that are not calibrated on

    def choose(
        self,
        data: Data | None,
        load_tokenizer: Callable[[], Any],
        count: int | None,
        length: int | None,
    ) -> None:
        model, tokenizer = self._dense.skeleton, functools.cache(load_tokenizer)
        if any(size is not None and size < 1 for size in (count, length)):
            raise ValueError("windows and window_length must be at least 1")
        check_length(length or 0, model)
        limit, (usual_count, usual_length) = longest_window(model), self._usual
        if data:
            self._given, self.spare = spread_windows(
                data, tokenizer, count, length, self._usual, limit
            )
        else:
            self._given = self._given.view(0, length or min(usual_length, limit or usual_length))
        filled, length = self._given.shape
        if data and count and filled < count:
            raise ValueError(
                f"the calibration data fills only {filled} of {count} windows of "
                f"{length} tokens. Give more, or ask for fewer or shorter windows."
            )
        if self._recipe.self_calibrate:
            count = count or usual_count
            self._sampler = TextSampler(self._dense, tokenizer(), count, length, self._recipe.seed)
        self._check_enough(self.description()["windows"] * length)
        check_windows(self._given, model)

    def _check_enough(self, tokens: int) -> None:
        modules = (self._dense.skeleton.get_submodule(step.name) for step in self._steps)
        widths = (matrix.shape[-1] for module in modules for matrix in dense_matrices(module))
        if tokens < (widest := max(widths, default=0)):
            raise ValueError(
                f"{tokens} calibration tokens are too few for a layer with {widest} "
                "inputs: give at least as many, and better ten times that"
            )

    def description(self) -> dict[str, Any]:
        """For the report. It is the same before and after the samples are drawn."""
        (given, length), drawn = self._given.shape, self._sampler.count if self._sampler else 0
        facts: dict[str, Any] = {"windows": given + drawn, "window_length": length}
        if given:
            facts["sha256"] = hashlib.sha256(self._given.numpy().tobytes()).hexdigest()
        return facts | ({"drawn": drawn} if drawn else {})

    def windows(self, shelf: Shelf, progress: bool) -> Tensor:
        """[windows, length], on the host."""
        if self._sampler is None:
            return self._given
        drawn = self._sampler.draw(self._steps, self._device, shelf, progress)
        return torch.cat([self._given, drawn])
