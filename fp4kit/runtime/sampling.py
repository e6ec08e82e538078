"""From scores to tokens."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.step import MAX_VOCABULARY, has_kernels, sample
from .capture import CAPTURING
from .transfers import once_written, send_to_device, send_to_host


class NoTokenError(RuntimeError):
    """The scores leave no token to pick."""


def can_filter(scores: Tensor) -> bool:
    """Whether one kernel picks from these."""
    return scores.shape[1] <= MAX_VOCABULARY and has_kernels(scores.device)


class Filters(NamedTuple):
    """What a draw leaves out, in this order."""

    top_k: int = MAX_VOCABULARY
    top_p: float = 1.0
    min_p: float = 0.0

    def to(self, device: torch.device) -> Tensor:
        return send_to_device(torch.tensor(self, dtype=torch.float32, device="cpu"), device)


def pick(scores: Tensor, filters: Tensor | None) -> Tensor:
    """Each row's best token, or with `filters` a draw with torch's random numbers.

    A row that has no such token gives -1.
    """
    with CAPTURING:
        if can_filter(scores):
            return sample(scores.float(), filters)
        best, tokens = scores.max(-1)
        if filters is not None:
            odds = _filtered(scores, *filters.tolist()).softmax(-1)
            best, tokens = odds.sum(-1), torch.multinomial(odds.nan_to_num(1), 1)[:, 0]
    return tokens.masked_fill(best.isnan(), -1)


def pick_and_send(scores: Tensor, filters: Tensor | None) -> tuple[Tensor, Callable[[], Tensor]]:
    """The tokens with 0 for -1, so that a step can take them, and a way to read the true ones."""
    if not can_filter(scores):
        tokens = pick(scores, filters)
        return tokens.clamp(min=0), send_to_host(tokens)
    copy = torch.empty(len(scores), dtype=torch.long, device="cpu", pin_memory=True)
    with CAPTURING:
        return sample(scores.float(), filters, copy), once_written(copy, scores.device)


def _filtered(scores: Tensor, top_k: float, top_p: float, min_p: float) -> Tensor:
    if top_k < scores.shape[1]:
        scores = scores.masked_fill(scores < scores.topk(int(top_k)).values[:, -1:], -torch.inf)
    if top_p < 1:
        rising, order = scores.sort(stable=True)
        is_cut = rising.softmax(1).cumsum(1) <= 1 - top_p
        is_cut[:, -1] = False
        scores = scores.masked_fill(is_cut.scatter(1, order, is_cut), -torch.inf)
    if min_p:
        is_cut = scores < scores.amax(1, keepdim=True) + math.log(min_p)
        scores = scores.masked_fill(is_cut, -torch.inf)
    return scores
