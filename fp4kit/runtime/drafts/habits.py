"""The table that every call starts from: what the model expects in text that it writes itself.

No user's text reaches it, so none can show in the timing of another's.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from ...kernels.step.drafts import FOLLOWERS
from ..batch import Feed
from ..executors import Executor
from .references import locate

ENTRIES = 2**15
ROUNDS, STEPS = 4, 64  # a round's cache is one page a sequence
_SEQUENCES, _RECURRENT_SEQUENCES = 32, 8

Ranking = Callable[[Tensor], tuple[Tensor, Tensor]]


def first_table(executor: Executor, rank: Ranking, first_token: int) -> list[Tensor]:
    """The keys, followers and chances of a Memory, for one sequence."""
    sums, counts = defaultdict[tuple[int, int], Counter[int]](Counter), Counter[tuple[int, int]]()
    for before, token, followers, chances in _monologues(executor, rank, first_token):
        for context in {(before, token), (-1, token)}:
            counts[context] += 1
            sums[context].update(dict(zip(followers, chances, strict=True)))
    keys, table = np.zeros(ENTRIES, np.int64), np.full((ENTRIES, FOLLOWERS), -1, np.int32)
    means = np.zeros(table.shape, np.float32)
    for context, count in reversed(counts.most_common()):  # the commoner keeps a slot
        entry, key = locate(*context, ENTRIES)
        best = (sums[context].most_common(FOLLOWERS) + [(-1, 0)] * FOLLOWERS)[:FOLLOWERS]
        table[entry], means[entry] = zip(*best, strict=True)
        keys[entry], means[entry] = key, means[entry] / count
    return [torch.from_numpy(each).to(executor.step.device) for each in (keys, table, means)]


def _monologues(
    executor: Executor, rank: Ranking, first_token: int
) -> Iterator[tuple[int, int, list[int], list[float]]]:
    """Each token that the model draws, with the one before it and the likeliest after it."""
    step = executor.step
    count = _RECURRENT_SEQUENCES if step.recurrences else _SEQUENCES
    seed, ones = torch.Generator(step.device).manual_seed(0), np.ones(count, np.int64)
    windows = np.array([[group.window or STEPS] for group in step.groups])
    for _ in range(ROUNDS):
        cache, seen = step.new_cache(count), []
        tokens = torch.full([count], first_token, device=step.device)
        before = torch.full_like(tokens, -1)
        for index in range(STEPS):
            starts = (index * ones - windows + 1).clip(0)
            logits = executor(Feed(cache, tokens, ones, index * ones, starts))
            seen.append((before, tokens, *rank(logits)))
            if index == 0:  # any of the commoner tokens opens a text, as ids go by frequency
                logits = torch.zeros_like(logits[:, : logits.shape[1] // 8])
            noise = torch.empty_like(logits).exponential_(generator=seed)
            before, tokens = tokens, (logits - noise.log()).argmax(1)
        yield from zip(*(torch.cat(each).tolist() for each in zip(*seen, strict=True)), strict=True)
