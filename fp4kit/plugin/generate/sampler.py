"""From logits to tokens: transformers' processors, with its last filters left to one kernel."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import LogitsProcessorList

from ...runtime.sampling import Filters, can_filter, pick_and_send
from .rules import split_filters


class Sampler:
    """With `keeps_scores`, every processor runs, as the caller wants what the last one leaves."""

    def __init__(self, processors: Any, draws: bool, keeps_scores: bool, logits: Tensor) -> None:
        filters = Filters() if draws else None
        if not keeps_scores and can_filter(logits):
            processors, filters = split_filters(processors, draws)
        self._processors: Any = LogitsProcessorList(processors)
        self._filters = filters.to(logits.device) if filters else None

    def __call__(
        self, sequences: Tensor, logits: Tensor
    ) -> tuple[Tensor, Callable[[], Tensor], Tensor]:
        """What `pick_and_send` gives, and the scores."""
        # A processor may change or keep what it is given.
        scores = self._processors(sequences, logits.clone()) if self._processors else logits
        return *pick_and_send(scores, self._filters), scores
