"""One call's speculation, as the host sees it: a token at a time, from steps that run ahead."""

from collections import deque
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ...kernels.step.drafts import NODES, PICKS, SPAN
from ..cache import HEADROOM, Cache
from ..transfers import send_to_host
from .board import Board
from .sizes import Sizer

_IN_FLIGHT = 2  # one step runs while the host reads the one before


class Speculation:
    """The board has begun, with a text whose last token is not yet in the cache.

    Attributes:
        room: how many tokens it can give.
        steps: how many the host has read.
    """

    def __init__(self, board: Board, sizer: Sizer, cache: Cache, room: int) -> None:
        self._board, self._sizer, self._cache = board, sizer, cache
        self.room, self.steps, self._first = room, 0, cache.lengths.copy()
        self._tokens: list[list[int]] = [[] for _ in cache.lengths]
        self._taken = np.zeros_like(cache.lengths)
        self._flights = deque[tuple[int, Callable[[], Tensor], Tensor | None]]()
        self._states = deque([(0, cache.state)])  # recurrent ones, each after so many tokens

    def take(self, is_wanted: np.ndarray) -> Tensor:
        """The next token of each sequence that has always been wanted. -1 stands for none."""
        wanted, index = np.flatnonzero(is_wanted).tolist(), int(self._taken.max())
        while (known := min(len(self._tokens[each]) for each in wanted)) <= index:
            while len(self._flights) < min(_IN_FLIGHT, self.room - known):
                self._launch()
            self._receive(wanted)
        self._taken += is_wanted
        pairs = zip(self._tokens, is_wanted, strict=True)
        return torch.from_numpy(np.array([each[index] if takes else -1 for each, takes in pairs]))

    def close(self, used: int) -> Cache:
        """The cache for the tokens that were used, less each last one. It may lack a few more."""
        cache, taken = self._cache, self._taken.clip(max=used)
        if cache.state_size:
            count, cache.state = [each for each in self._states if each[0] <= taken[0]][-1]
            taken = np.array([count])
        cache.lengths = self._first + taken
        return cache

    def _launch(self) -> None:
        cache, rows = self._cache, self._sizer.rows()
        for group in cache.evicting:
            window = cache.groups[group].window or 0
            cache.evict(group, (self._first + self._taken - window - NODES).clip(0))
        most = np.array(list(map(len, self._tokens))) + sum(each[0] for each in self._flights)
        ahead = min(max(0, self.room - int(most.max())), HEADROOM)
        ends = self._first + most.clip(max=self.room) + rows
        cache.reserve(ends, ahead)
        self._board.run(cache, rows, self._sizer.nodes(rows), int(ends.sum()))
        cache.advance(0 * most)
        self._flights.append((rows, send_to_host(self._board.memory.trees), cache.state))

    def _receive(self, wanted: list[int]) -> None:
        _, receive, state = self._flights.popleft()
        trees = receive().numpy()
        picks = [tree[PICKS, : tree[SPAN, 1]].tolist() for tree in trees]
        for tokens, new in zip(self._tokens, picks, strict=True):
            tokens += new
        self._sizer.note({each: (trees[each], picks[each]) for each in wanted if picks[each]})
        self.steps += 1
        if state is not None:
            self._states.append((len(self._tokens[0]), state))
            while self._states[1][0] <= self._taken[0]:
                self._states.popleft()
