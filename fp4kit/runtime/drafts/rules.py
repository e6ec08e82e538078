"""Changes to the scores of a tree's nodes, each as if its path were the end of the text.

Their numbers lie on the device, so one graph serves any temperature or penalty.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Paths(NamedTuple):
    text: Tensor  # [sequences, capacity], which ends with each tree's root
    ends: Tensor  # [sequences]
    tokens: Tensor  # [sequences, nodes], as are the rest
    depths: Tensor
    ancestors: Tensor

    @property
    def lengths(self) -> Tensor:
        return self.ends[:, None] + self.depths

    def counts(self, start: Tensor, vocabulary: int) -> Tensor:
        """[sequences, nodes, vocabulary]: how often each token has come from `start` on.

        That is one index, or one for each sequence.
        """
        start = start.view(-1, 1)
        (sequences, nodes), device = self.tokens.shape, self.text.device
        index = torch.arange(self.text.shape[1], device=device)
        is_counted = (index >= start) & (index < self.ends[:, None]) & (self.text >= 0)
        counts = torch.zeros(sequences, vocabulary, dtype=torch.float32, device=device)
        counts.scatter_add_(1, self.text.clamp(0, vocabulary - 1), is_counted.float())
        in_path = self.ancestors[..., None] >> torch.arange(1, nodes, device=device) & 1
        in_path = in_path * (self.lengths[:, 1:] > start)[:, None]
        drafts = self.tokens[:, None, 1:].expand_as(in_path)
        return counts[:, None].repeat(1, nodes, 1).scatter_add_(2, drafts, in_path.float())


Change = Callable[[Tensor, Paths, Tensor], Tensor]


class Rule(NamedTuple):
    change: Change  # from the scores, [sequences, nodes, vocabulary], their paths and the numbers
    numbers: Tensor  # float32, on the host


def temperature(value: float) -> Rule:
    return _rule(_divide, [value])


def bias(values: Tensor) -> Rule:
    return Rule(_add, values)


def ban_until(length: int, is_banned: Tensor) -> Rule:
    """While the text is shorter than `length`."""
    return Rule(_ban, torch.cat([_rule(_ban, [length]).numbers, is_banned.float()]))


def repetition_penalty(penalty: float, starts: list[int]) -> Rule:
    """As in transformers: it shrinks the score of a token that has come."""
    return _rule(_shrink_repeats, [penalty, *starts])


def count_penalty(frequency: float, presence: float, start: int) -> Rule:
    """As in OpenAI's API: it subtracts for each time that a token has come, and once more."""
    return _rule(_subtract_counts, [frequency, presence, start])


def _rule(change: Change, numbers: list[float]) -> Rule:
    return Rule(change, torch.tensor(numbers, dtype=torch.float32, device="cpu"))


def _divide(scores: Tensor, _: Paths, numbers: Tensor) -> Tensor:
    return scores / numbers


def _add(scores: Tensor, _: Paths, numbers: Tensor) -> Tensor:
    return scores + numbers


def _ban(scores: Tensor, paths: Paths, numbers: Tensor) -> Tensor:
    is_early = paths.lengths[..., None] < numbers[0]
    return scores.masked_fill(is_early & (numbers[1:] > 0), -torch.inf)


def _shrink_repeats(scores: Tensor, paths: Paths, numbers: Tensor) -> Tensor:
    penalty, start = numbers[0], numbers[1:]
    shrunk = torch.where(scores < 0, scores * penalty, scores / penalty)
    return shrunk.where(paths.counts(start, scores.shape[2]) > 0, scores)


def _subtract_counts(scores: Tensor, paths: Paths, numbers: Tensor) -> Tensor:
    frequency, presence, start = numbers
    counts = paths.counts(start, scores.shape[2])
    return scores - frequency * counts - presence * (counts > 0)
