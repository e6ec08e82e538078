"""Notices logits that are NaN or infinite while a model generates."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..runtime.sampling import NoTokenError

NOT_FINITE = (
    "the model's logits hold NaN or inf. Its weights or its config are damaged, or its activations "
    "overflow: try --dtype bfloat16 or float32"
)


def checks_each_step(model: Any) -> bool:
    """Sound weights overflow only in float16, and a processor slows the GPU's fast loop."""
    return model.device.type != "cuda" or model.dtype == torch.float16


class FiniteCheck:
    """Notes logits that give no token. The argmax of NaN is token 0, which often has no text."""

    def __init__(self, device: torch.device) -> None:
        self._has_failed = torch.zeros((), dtype=torch.bool, device=device)

    def __call__(self, sequences: Tensor, scores: Tensor) -> Tensor:
        self._has_failed = self._has_failed | ~scores.amax().isfinite()
        # Sampling from NaN is an assertion on the GPU, which the process does not survive.
        return scores.masked_fill(self._has_failed, 0)

    def fp4kit_rules(self, vocabulary: int) -> list[Any]:
        """Speculation refuses such logits by itself."""
        return []

    def should_stop(self, sequences: Tensor, *_: object, **__: object) -> Tensor:
        return self._has_failed.expand(len(sequences))

    @contextlib.contextmanager
    def verifying(self) -> Iterator[None]:
        """Around `generate`, whose fast loop may notice such logits first."""
        try:
            yield
        except NoTokenError as error:
            raise FloatingPointError(NOT_FINITE) from error
        self.verify()

    def verify(self) -> None:
        """This one waits for the GPU."""
        if self._has_failed:
            raise FloatingPointError(NOT_FINITE)
