"""A step's input: as its caller describes it on the host, and as its ops read it on the device."""

from collections.abc import Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..kernels.step import PAGE_TOKENS, Sequences
from .cache import Cache

SEQUENCE_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256)
# The last is a long prompt's chunk.
TOKEN_SIZES = (*SEQUENCE_SIZES[4:], *range(384, 1024, 128), *range(1024, 2049, 256))
MOST_CHECKED = 32  # tokens of a draft: a word has a bit for each


class Results(Enum):
    """Which logits a step gives."""

    LAST = auto()  # after each sequence's last token
    SHORTLIST = auto()  # the same, by the shortlist head
    CHAIN = auto()  # after each of one sequence's few tokens, followed by its last hidden state


class Feed(NamedTuple):
    """New tokens for the sequences of a cache, end to end."""

    cache: Cache
    tokens: Tensor  # on the device: ids [tokens], or embeddings [tokens, width]
    counts: np.ndarray  # [sequences], any of which may be 0
    positions: np.ndarray  # [tokens], for the rope
    starts: np.ndarray  # [the cache's groups, tokens]: the oldest key that each may see
    results: Results = Results.LAST

    def chunks(self) -> Iterator["Feed"]:
        total, step = len(self.positions), TOKEN_SIZES[-1]
        if total <= step:
            yield self
            return
        offsets = np.append(0, self.counts.cumsum())
        for first in range(0, total, step):
            some, counts = slice(first, first + step), np.diff(offsets.clip(first, first + step))
            tokens, positions = self.tokens[some], self.positions[some]
            yield Feed(self.cache, tokens, counts, positions, self.starts[:, some], self.results)


class GraphSize(NamedTuple):
    """Feeds of one size share a graph. Its spare tokens belong to no sequence."""

    tokens: int
    sequences: int
    groups: int
    is_decode: bool  # then token i is sequence i's, and the spare sequences are empty
    is_embedded: bool
    results: Results

    @classmethod
    def of(cls, feed: Feed) -> "GraphSize":
        if len(feed.counts) > SEQUENCE_SIZES[-1]:
            raise ValueError(
                f"a batch may have {SEQUENCE_SIZES[-1]} sequences at most, not {len(feed.counts)}"
            )
        sequences = next(size for size in SEQUENCE_SIZES if size >= len(feed.counts))
        is_decode = bool((feed.counts == 1).all())
        tokens = next(size for size in TOKEN_SIZES if size >= len(feed.positions))
        kinds = (len(feed.starts), is_decode, feed.tokens.ndim == 2, feed.results)
        return cls(sequences if is_decode else tokens, sequences, *kinds)

    def split(self, numbers: np.ndarray | Tensor) -> list[Any]:
        """Views of one array as a Batch's numbers, so that one copy takes them to the device."""
        tokens, sequences, groups, *_ = self
        offsets = (1 + groups) * tokens
        lengths, table = offsets + sequences + 1, self.count_numbers(0)
        slots = lengths + sequences
        pages = (len(numbers) - table) // (groups * sequences)
        return [
            numbers[:tokens],
            numbers[tokens:offsets].reshape(groups, tokens),
            numbers[offsets:lengths],
            numbers[lengths:slots],
            numbers[slots:table].reshape(2, sequences),
            numbers[table : self.count_numbers(pages)].reshape(pages, groups, sequences),
        ]

    def count_numbers(self, pages: int) -> int:
        return (1 + self.groups) * self.tokens + (4 + self.groups * pages) * self.sequences + 1

    def encode(self, feed: Feed) -> np.ndarray:
        """The numbers of a feed whose pages are reserved, and whose tokens are not yet counted."""
        tokens, sequences = len(feed.positions), len(feed.counts)
        ends = feed.cache.lengths + feed.counts
        numbers = np.zeros(self.count_numbers(-(-ends.max() // PAGE_TOKENS)), np.int64)
        positions, starts, offsets, lengths, slots, table = self.split(numbers)
        slots[:, :sequences] = feed.cache.open_slots()
        positions[:tokens], starts[:, :tokens] = feed.positions, feed.starts
        offsets[1 : sequences + 1], offsets[sequences + 1 :] = feed.counts.cumsum(), tokens
        lengths[:sequences], table[..., :sequences] = ends, feed.cache.table[: len(table)]
        return numbers


class Batch(NamedTuple):
    """On the device. The fields are those of Feed and of the kernels' Sequences."""

    tokens: Tensor
    positions: Tensor
    starts: Tensor  # [groups, tokens]
    offsets: Tensor
    lengths: Tensor
    slots: Tensor  # [2, sequences]: the addresses of the old recurrent state and the new, or 0
    table: Tensor  # [most pages, groups, sequences]
    is_decode: bool
    is_shortlisted: bool = False
    ancestors: Tensor | None = None  # With these, a step gives the logits after every token.
    has_short_cache: bool = False  # a hint for a tree's attention: see `attend`

    @classmethod
    def of(cls, size: GraphSize, tokens: Tensor, numbers: Tensor) -> "Batch":
        positions, starts, offsets, lengths, slots, table = size.split(numbers)
        ancestors = None
        if size.results is Results.CHAIN and not size.is_decode:
            ancestors = torch.full_like(positions, 2) << torch.arange(
                size.tokens, device=tokens.device
            )
            ancestors -= 1
        kinds = (size.is_decode, size.results is Results.SHORTLIST, ancestors)
        return cls(tokens, positions, starts, offsets, lengths, slots, table, *kinds)

    @property
    def is_step(self) -> bool:
        """Whether each sequence has one token or a tree, and not a prompt."""
        return self.is_decode or self.ancestors is not None

    def sequences(self, group: int) -> Sequences:
        starts, pages = self.starts[group], self.table[:, group]
        return Sequences(self.positions, starts, self.offsets, self.lengths, pages, self.ancestors)
