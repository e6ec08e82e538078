"""The keys and values of a batch, in pages, and its recurrent state.

The page table holds addresses, not indices into one pool. So a cache grows without a copy, a graph
serves any cache, and torch's allocator frees what no cache holds.

A step reads one recurrent state and writes a new one. So forks share theirs, and a step can be
taken back.
"""

import copy
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ..kernels.step import PAGE_TOKENS

HEADROOM = 256  # tokens that a sequence reserves ahead: its limit may be far more than it will use


class Group(NamedTuple):
    """Layers with the same heads and window, which share their pages."""

    kv_heads: int
    size: int
    window: int | None
    layers: int
    planes: int = 2  # keys and values, or one for latent attention, whose keys hold the values

    @property
    def page_shape(self) -> tuple[int, ...]:
        return self.layers, self.kv_heads, self.planes, PAGE_TOKENS, self.size


class Place(NamedTuple):
    """Where in a cache a layer keeps its keys and values."""

    group: int
    layer: int


class Cache:
    """Its bookkeeping is on the host. Rows past a sequence's length may hold anything.

    Attributes:
        lengths: [sequences].
        table: [most pages, groups, sequences]: each page's address, or 0.
        evicting: the groups that drop the pages that their window has left.
        state: float32 [sequences, state size] for all recurrent layers. None stands for zeros.
        next_state: what the step in hand writes.
    """

    def __init__(
        self,
        groups: Sequence[Group],
        sequences: int,
        dtype: torch.dtype,
        device: torch.device,
        state_size: int = 0,
    ) -> None:
        self.groups, self.dtype, self.device = tuple(groups), dtype, device
        self.lengths = np.zeros(sequences, np.int64)
        self.table = np.zeros((0, len(groups), sequences), np.int64)
        self.evicting = [index for index, group in enumerate(groups) if group.window]
        self._first_pages = np.zeros((len(groups), sequences), np.int64)
        self._end_pages = np.zeros(sequences, np.int64)
        # By a page's address. Pages are allocated in slabs, which live while any of theirs does.
        self._slabs: list[dict[int, Tensor]] = [{} for _ in groups]
        self.state_size = state_size
        self.state: Tensor | None = None
        self.next_state: Tensor | None = None
        self._last_state: Tensor | None = None

    def fork(self) -> Self:
        """A twin on the same pages. Adding to it leaves what this one holds as it is."""
        states = {id(each): each for each in (self.state, self.next_state, self._last_state)}
        slabs = {id(self._slabs): [dict(each) for each in self._slabs]}
        return copy.deepcopy(self, {**states, **slabs})

    def open_slots(self) -> np.ndarray:
        """[2, sequences]: the addresses of the state that a step reads, and of its new one."""
        slots = np.zeros((2, len(self.lengths)), np.int64)
        if self.state_size:
            self._last_state = None
            self.next_state = self._allocate((len(self.lengths), self.state_size), torch.float32)
            for row, state in zip(slots, (self.state, self.next_state), strict=True):
                if state is not None:
                    row[:] = state.data_ptr() + np.arange(len(row)) * _row_bytes(state)
        return slots

    def advance(self, counts: np.ndarray) -> None:
        """Counts the tokens of a step that has run."""
        self.lengths += counts
        self._last_state, self.state, self.next_state = self.state, self.next_state, None

    def take_back(self) -> None:
        """Undoes the last step, which gave each sequence one token."""
        self.lengths -= 1
        self.state, self._last_state = self._last_state, None

    def pop_state(self) -> Tensor | None:
        """The recurrent state, for a caller that keeps it elsewhere. The cache then holds none."""
        state, self.state, self.next_state, self._last_state = self.state, None, None, None
        return state

    def reserve(self, lengths: np.ndarray, ahead: int = 0) -> None:
        """Makes room for these lengths. A sequence that lacks it gets `ahead` tokens more."""
        is_short = lengths > self._end_pages * PAGE_TOKENS
        if not is_short.any():
            return
        ends = np.where(is_short, -(-(lengths + ahead) // PAGE_TOKENS), self._end_pages)
        more = np.zeros((ends.max() - len(self.table), *self.table.shape[1:]), np.int64)
        self.table = np.concatenate([self.table, more])
        pages = np.arange(len(self.table))
        for index, group in enumerate(self.groups):
            firsts = np.maximum(self._first_pages[index], self._end_pages)
            owners, new = np.nonzero((pages >= firsts[:, None]) & (pages < ends[:, None]))
            if len(new):
                slab = self._allocate((len(new), *group.page_shape), self.dtype)
                addresses = slab.data_ptr() + np.arange(len(new)) * _row_bytes(slab)
                self.table[new, index, owners] = addresses
                self._slabs[index] |= dict.fromkeys(addresses.tolist(), slab)
        self._end_pages = ends

    def evict(self, group: int, starts: np.ndarray) -> None:
        """Lets go of the pages before each sequence's start."""
        firsts, slabs = self._first_pages[group], self._slabs[group]
        for sequence in np.flatnonzero(starts // PAGE_TOKENS > firsts):
            first = starts[sequence] // PAGE_TOKENS
            pages = self.table[firsts[sequence] : first, group, sequence]
            for address in pages[pages != 0].tolist():
                slabs.pop(address)
            pages[:], firsts[sequence] = 0, first

    def read(self, place: Place, addresses: np.ndarray, indices: np.ndarray) -> Tensor:
        """[tokens, kv heads, planes, size], given each token's page and index in its sequence."""
        _, kv_heads, planes, _, size = self.groups[place.group].page_shape
        shape = (len(indices), kv_heads, planes, size)
        found = torch.empty(shape, dtype=self.dtype, device=self.device)
        for layer, tokens, pages, rows in self._locate(place, addresses, indices):
            found[tokens] = layer[pages, :, :, rows]
        return found

    def write(
        self, place: Place, addresses: np.ndarray, indices: np.ndarray, entries: Tensor
    ) -> None:
        for layer, tokens, pages, rows in self._locate(place, addresses, indices):
            layer[pages, :, :, rows] = entries[tokens]

    def addresses(self, group: int, sequences: np.ndarray, indices: np.ndarray) -> np.ndarray:
        return self.table[indices // PAGE_TOKENS, group, sequences]

    def slabs(self, group: int) -> list[Tensor]:
        """The memory that a group holds, each [pages, *page shape]."""
        return list(dict.fromkeys(self._slabs[group].values()))

    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        with torch.inference_mode(False):  # it may be written outside that mode later
            return torch.empty(shape, dtype=dtype, device=self.device)

    def _locate(
        self, place: Place, addresses: np.ndarray, indices: np.ndarray
    ) -> Iterator[tuple[Tensor, ...]]:
        if not addresses.all():
            raise IndexError("a token lies in a page that was evicted, or never reserved")
        for slab in self.slabs(place.group):
            (tokens,) = np.nonzero(_holds(slab, addresses))
            if len(tokens):
                pages = (addresses[tokens] - slab.data_ptr()) // _row_bytes(slab)
                where = np.stack([tokens, pages, indices[tokens] % PAGE_TOKENS])
                yield slab[:, place.layer], *torch.from_numpy(where).to(self.device)


def _row_bytes(slab: Tensor) -> int:
    return slab.nbytes // len(slab)


def _holds(slab: Tensor, addresses: np.ndarray) -> np.ndarray:
    return (addresses >= slab.data_ptr()) & (addresses < slab.data_ptr() + slab.nbytes)
