"""One speculative step, from the draft to the cache, and the memory that its graphs keep."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...kernels.step import PAGE_TOKENS, SHORT_CACHE
from ...kernels.step import drafts as kernels
from ...kernels.step.drafts import DEPTHS, NODES, SPAN, TREE_FIELDS, Drafted, Memory, Shape
from ..batch import Batch
from ..cache import Cache
from ..capture import CAPTURING, Recorder
from ..sampling import Filters, pick
from ..step import Step
from ..transfers import send_to_device
from . import references
from .rules import Paths, Rule

# How much of its stated chance a draft keeps: after a pair, after a token, and after a match of 1
# to 8 tokens. benchmarks/fit_trust.py fits them.
TRUST = (0.55, 0.31, 0.07, 0.15, 0.42, 0.43, 0.49, 0.58, 0.74, 0.95)
GREEDY_SHARPNESS = 1 / 0.7  # the best token wins more often than its probability says
_NO_WINDOW = 2**40


class Choosing(NamedTuple):
    """How a call picks its tokens."""

    rules: Sequence[Rule] = ()
    filters: Filters | None = None  # None for the best token
    is_shortlisted: bool = False

    @property
    def form(self) -> Hashable:
        """Calls of one form share their graphs."""
        rules = ((rule.change, len(rule.numbers)) for rule in self.rules)
        return *rules, self.filters is None, self.is_shortlisted


class Board:
    """For a number of sequences. Without a `recorder` it runs the references.

    Args:
        table: what each sequence's table starts as.
    """

    def __init__(
        self,
        step: Step,
        recorder: Recorder | None,
        table: list[Tensor],
        sequences: int,
        capacity: int,
    ) -> None:
        self.step, self._recorder, self._table = step, recorder, table
        self.capacity, self._replays = capacity, dict[Hashable, Callable[[], None]]()
        self._settings: dict[Hashable, list[Tensor]] = {}
        self._hinted_rows = {
            rows
            for rows in range(NODES + 1)
            for op in step.attentions
            if op.heads.is_one_launch(rows, True) != op.heads.is_one_launch(rows)
        }
        self._pages = (capacity // PAGE_TOKENS, len(step.groups), sequences)
        with torch.inference_mode(False):  # they may be written outside that mode later
            zeros = table[0].new_zeros
            tables = [each.new_zeros(sequences, *each.shape) for each in table]
            text, trees = zeros(sequences, capacity), zeros(sequences, len(TREE_FIELDS), NODES)
            places = (zeros(sequences), zeros(1), zeros(2, sequences))
            self.memory = Memory._make([text, *places, *tables, trees])
            self._addresses = zeros(2 * sequences + int(np.prod(self._pages)))
            windows = [group.window or _NO_WINDOW for group in step.groups]
            self._windows, self._trust = text.new_tensor(windows), tables[2].new_tensor(TRUST)
        # A node's window must reach the root, as the cache holds a tree in another order.
        self._deepest = min(*windows, NODES) - 1

    def begin(self, text: Tensor, shifts: np.ndarray, limit: int, choosing: Choosing) -> None:
        memory = self.memory
        memory.text[:, : text.shape[1]] = send_to_device(text, self.step.device)
        memory.shifts.copy_(send_to_device(torch.from_numpy(shifts), self.step.device))
        memory.ends.fill_(text.shape[1])
        memory.limit.fill_(limit)
        for part, first in zip(memory[4:7], self._table, strict=True):
            part.copy_(first)
        settings = [send_to_device(rule.numbers, self.step.device) for rule in choosing.rules]
        settings.append((choosing.filters or Filters()).to(self.step.device))
        if choosing.form not in self._settings:
            with torch.inference_mode(False):
                self._settings[choosing.form] = list(map(torch.empty_like, settings))
        for kept, setting in zip(self._settings[choosing.form], settings, strict=True):
            kept.copy_(setting)
        self._choosing, self._sent = choosing, np.zeros(0)

    def run(self, cache: Cache, rows: int, nodes: int, keys: int) -> None:
        """One step, on a cache that has pages for it. The trees tell what it accepted.

        Args:
            keys: the most that all sequences together may have after it.
        """
        table = cache.table[: self._pages[0]]
        addresses = np.concatenate([cache.open_slots().ravel(), table.ravel()])
        if not np.array_equal(addresses, self._sent):
            sent = send_to_device(torch.from_numpy(addresses), self.step.device)
            self._addresses[: len(sent)], self._sent = sent, addresses
        # Where the hint changes no launch, it would only cost a second graph.
        has_short_cache = keys <= SHORT_CACHE and rows in self._hinted_rows
        key = (self._choosing.form, rows, has_short_cache)
        run = partial(self._run, cache, rows, nodes, has_short_cache)
        if not self._recorder:
            run()
        elif key in self._replays:
            with CAPTURING:  # a replay draws from torch's generator
                self._replays[key]()
        else:  # Recording runs the step once.
            with torch.inference_mode(False), torch.no_grad():
                self._replays[key] = self._recorder.record(run)

    def _run(self, cache: Cache, rows: int, nodes: int, has_short_cache: bool) -> None:
        step, memory, choosing = self.step, self.memory, self._choosing
        ways = kernels if self._recorder else references
        is_chain = bool(step.recurrences)
        drafted = ways.draft(
            memory, Shape(rows, nodes, self._deepest, is_chain, self._windows, self._trust)
        )
        slots, table = self._addresses.tensor_split([2 * len(memory.ends)])
        where = (slots.view(2, -1), table.view(self._pages))
        ancestors = drafted.ancestors if rows > 1 else None
        kinds = (rows == 1, choosing.is_shortlisted, ancestors, has_short_cache)
        batch = Batch._make([*drafted[:-1], *where, *kinds])
        flow = step.launch(batch) if self._recorder else step.reference(batch, cache)

        scores, filters = self._scores(flow.x.float(), drafted, rows)
        picks = None if choosing.filters is None else pick(scores, filters)
        ways.accept(memory, picks, *ways.rank(scores, GREEDY_SHARPNESS if picks is None else 1))
        for index, group in enumerate(step.groups if rows > 1 else ()):
            if self._recorder:
                kernels.compact(
                    memory, rows, batch.lengths, batch.table[:, index], group.page_shape
                )
            else:
                references.compact(memory, rows, batch.lengths, cache, index)
        # A recurrent state cannot be cut short, so the accepted tokens run again from the old one.
        flow.batch = batch._replace(offsets=memory.trees[0, SPAN, :2], ancestors=None)
        for op, inputs in flow.mixed.items():
            flow.x = inputs
            (op.launch if self._recorder else op.reference)(flow)

    def _scores(self, logits: Tensor, drafted: Drafted, rows: int) -> tuple[Tensor, Tensor]:
        """The scores after the call's rules, and its filters."""
        memory, (*numbers, filters) = self.memory, self._settings[self._choosing.form]
        tokens, ancestors = (each.view(-1, rows) for each in (drafted.tokens, drafted.ancestors))
        paths = Paths(memory.text, memory.ends, tokens, memory.trees[:, DEPTHS, :rows], ancestors)
        scores = logits.unflatten(0, (-1, rows))
        for rule, each in zip(self._choosing.rules, numbers, strict=True):
            scores = rule.change(scores, paths, each)
        return scores.flatten(0, 1).contiguous(), filters
