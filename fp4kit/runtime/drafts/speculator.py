"""What speculation keeps of a model from call to call: its first table, and its graphs."""

import functools

import numpy as np
from torch import Tensor

from ...kernels.step import drafts as kernels
from ..cache import Cache
from ..capture import Recorder
from ..executors import Executor, Graphs
from . import references
from .board import GREEDY_SHARPNESS, Board, Choosing
from .habits import first_table
from .sizes import MOST_TOKENS, ROWS, Sizer, step_costs
from .speculation import Speculation

LEAST_CAPACITY = 4096
_MARGIN = 2 * kernels.NODES  # for a tree past the limit


class Speculator:
    """`first_token` is the one that the model's texts begin with, if there is one."""

    def __init__(self, executor: Executor, vocabulary: int, first_token: int | None) -> None:
        self._executor, self._vocabulary = executor, vocabulary
        self._first_token = first_token if first_token and first_token < vocabulary else 0
        self._has_kernels = isinstance(executor, Graphs)
        self._table: list[Tensor] = []
        self._costs = functools.cache(functools.partial(step_costs, executor.step))
        self.release()

    def release(self) -> None:
        self._boards: dict[int, Board] = {}
        self._recorder: Recorder | None = None

    def obstacle(self, sequences: int) -> str | None:
        if self._executor.step.recurrences and sequences > 1:
            return "recurrent layers take them for one sequence alone"
        most = MOST_TOKENS // ROWS[1]
        return f"they do not pay for over {most} sequences" if sequences > most else None

    def begin(
        self, cache: Cache, text: Tensor, positions: np.ndarray, room: int, choosing: Choosing
    ) -> Speculation:
        """It takes the cache over, and may give fewer tokens than `room`.

        Args:
            text: on the host, [sequences, length]. The cache holds all but its last token.
            positions: those of the last tokens.
        """
        sequences, length = text.shape
        longest = max(length, int(cache.lengths.max()) + 1) + _MARGIN
        least = longest + min(room, LEAST_CAPACITY // 2)
        capacity = max(LEAST_CAPACITY, 1 << (least - 1).bit_length())
        # An earlier call may have left a larger board. That must not change this call's drafts.
        board, room = self._board(sequences, capacity), min(room, capacity - longest)
        # Padding may be any number, and is never embedded.
        text = text.where(text < self._vocabulary, -1)
        board.begin(
            text, np.stack([cache.lengths, positions]) + 1 - length, length + room, choosing
        )
        return Speculation(board, Sizer(self._costs(sequences), sequences), cache, room)

    def _board(self, sequences: int, capacity: int) -> Board:
        if sequences in self._boards and self._boards[sequences].capacity < capacity:
            self.release()  # torch cannot capture into a pool whose only graphs have died
        if sequences not in self._boards:
            executor, ways = self._executor, kernels if self._has_kernels else references
            with executor.compiling(*(sequences * rows for rows in self._costs(sequences))):
                rank = functools.partial(ways.rank, sharpness=GREEDY_SHARPNESS)
                self._table = self._table or first_table(executor, rank, self._first_token)
            if self._has_kernels:
                self._recorder = self._recorder or Recorder()
            board = Board(executor.step, self._recorder, self._table, sequences, capacity)
            self._boards[sequences] = board
        return self._boards[sequences]
