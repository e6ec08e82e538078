"""Perplexity, and KL divergence from a reference, summed over windows of tokens."""

import math
import sys
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Scores:
    tokens: int  # how many were predicted
    perplexity: float
    reference_perplexity: float | None = None
    kl: float | None = None  # KL(reference || model), in nats a token


def predicts_text(model: Any) -> bool:
    """A masked language model has logits of the right shape, but sees the token to predict."""
    return model.can_generate() and not model.config.is_encoder_decoder


class Tally:
    """Each token after a window's first is predicted from those before it.

    The two names are for messages.
    """

    def __init__(self, name: str, reference_name: str | None = None) -> None:
        self._name, self._reference_name = name, reference_name
        self._tokens = 0
        self._loss = self._reference_loss = self._divergence = 0.0

    def add(self, window: Tensor, logits: Tensor, reference_logits: Tensor | None = None) -> None:
        """The logits are [length, vocabulary]."""
        ours = _log_probabilities(logits, self._name)
        targets = window[1:, None].to(ours.device)
        self._tokens += len(targets)
        self._loss -= ours.gather(1, targets).sum().item()
        if reference_logits is None:
            return
        theirs = _log_probabilities(reference_logits, self._reference_name).to(ours.device)
        if theirs.shape != ours.shape:
            raise ValueError(
                f"the model has {ours.shape[1]} tokens in its vocabulary, "
                f"but the reference {theirs.shape[1]}"
            )
        self._reference_loss -= theirs.gather(1, targets).sum().item()
        terms = theirs.exp() * (theirs - ours)
        self._divergence += terms.masked_fill_(theirs.isneginf(), 0).sum().item()

    def scores(self) -> Scores:
        tokens = self._tokens
        perplexity = _perplexity(self._loss / tokens, self._name)
        if self._reference_name is None:
            return Scores(tokens, perplexity)
        if not math.isfinite(self._divergence):
            raise ValueError(
                f"the KL is infinite: {self._name} rules out tokens that the reference allows"
            )
        reference = _perplexity(self._reference_loss / tokens, self._reference_name)
        return Scores(tokens, perplexity, reference, self._divergence / tokens)


def _perplexity(loss: float, name: str) -> float:
    if loss > math.log(sys.float_info.max):
        raise ValueError(
            f"{name} has a loss of {loss:.3g} nats a token, which is too large for a "
            "perplexity: its weights are damaged"
        )
    return math.exp(loss)


def _log_probabilities(logits: Tensor, name: str | None) -> Tensor:
    result = logits[:-1].float().log_softmax(-1)
    if result.amax().isnan():
        raise ValueError(f"{name} gives logits of NaN: its activations overflow {logits.dtype}")
    return result
