"""Drafting a tree, and accepting a path through it. runtime/drafts has a reference for each."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..cuda.arguments import pack
from ..cuda.compiler import Variant
from .attention import PAGE_TOKENS
from .launch import gpu_of, launch
from .ranking import CLASSES, rank_classes

NODES, FOLLOWERS, LONGEST_MATCH = 32, 8, 8
TOKENS, PARENTS, DEPTHS, PATH, PICKS, SPAN = TREE_FIELDS = range(6)  # as in csrc/drafts/task.cuh
_COMPACT_THREADS = 256


class Memory(NamedTuple):
    """What drafts are made from, in int64 unless noted.

    A sequence's table holds the model's likeliest tokens after a token, in its first half, and
    after a pair. An entry gives way to the next one that hashes to its slot.
    """

    text: Tensor  # [sequences, capacity]. A token below 0 is never drafted.
    ends: Tensor  # [sequences]
    limit: Tensor  # [1]: the end past which nothing is accepted
    shifts: Tensor  # [2, sequences]: from an index in the text to one in the cache, and a position
    keys: Tensor  # [sequences, entries], 0 for none
    followers: Tensor  # int32 [sequences, entries, FOLLOWERS], -1 for none
    chances: Tensor  # float32, the same
    trees: Tensor  # [sequences, TREE_FIELDS, NODES]


class Shape(NamedTuple):
    """Which trees to draft."""

    rows: int  # the nodes that the step checks, the root included
    nodes: int  # as many or more: the rest show what a larger tree would gain
    deepest: int
    is_chain: bool
    windows: Tensor  # [the cache's groups]
    trust: Tensor  # float32: in a pair's entry, a token's, and a match of 1 to LONGEST_MATCH tokens


class Drafted(NamedTuple):
    """The trees' first rows, end to end, as the fields of a batch."""

    tokens: Tensor
    positions: Tensor
    starts: Tensor
    offsets: Tensor
    lengths: Tensor
    ancestors: Tensor


def draft(memory: Memory, shape: Shape) -> Drafted:
    sequences, groups = len(memory.ends), len(shape.windows)
    rows = sequences * shape.rows
    sizes = ([rows], [rows], [groups, rows], [sequences + 1], [sequences], [rows])
    batch = Drafted(*map(memory.ends.new_empty, sizes))
    fields = {**shape._asdict(), **batch._asdict(), "groups": groups}
    _launch("draft", memory, fields.pop("rows"), (sequences, 1, 1), CLASSES, fields)
    return batch


def rank(scores: Tensor, sharpness: float) -> tuple[Tensor, Tensor]:
    """Each row's likeliest tokens and their chances. A best score that is not finite gives -1."""
    rows, classes = len(scores), rank_classes(scores)
    tokens = scores.new_empty(rows, FOLLOWERS, dtype=torch.long)
    chances = scores.new_empty(rows, FOLLOWERS)
    results = {"tokens": tokens, "chances": chances}
    argument = pack("rank", classes=classes, **results, sharpness=sharpness)
    launch(draft_variant("rank", gpu_of(scores).arch), scores, (rows, 1, 1), CLASSES, argument)
    return tokens, chances


def accept(memory: Memory, picks: Tensor | None, likeliest: Tensor, chances: Tensor) -> None:
    """Without `picks`, each node's is its likeliest token."""
    sequences, stride = len(memory.ends), FOLLOWERS if picks is None else 1
    fields = {"picks": likeliest if picks is None else picks, "pick_stride": stride}
    fields |= {"likeliest": likeliest, "chances": chances}
    threads = 2 * NODES * FOLLOWERS
    _launch("accept", memory, len(likeliest) // sequences, (sequences, 1, 1), threads, fields)


def compact(memory: Memory, rows: int, lengths: Tensor, pages: Tensor, shape: Any) -> None:
    """For one group of a cache, whose pages are of this shape and hold 16-bit values."""
    chunks, planes = shape[-1] // 8, torch.Size(shape[:-2]).numel()
    fields = {"lengths": lengths, "pages": pages, "page_stride": pages.stride(0)}
    grid = (-(-chunks * planes // _COMPACT_THREADS), len(lengths), 1)
    fields |= {"chunks": chunks, "planes": planes}
    _launch("compact", memory, rows, grid, _COMPACT_THREADS, fields)


def draft_variant(kernel: str, arch: str) -> Variant:
    return Variant.of(kernel, arch, threads=_COMPACT_THREADS, page_tokens=PAGE_TOKENS)


def _launch(
    kernel: str, memory: Memory, rows: int, grid: tuple[int, int, int], threads: int, fields: Any
) -> None:
    sequences, capacity = memory.text.shape
    sizes = {"sequences": sequences, "capacity": capacity, "slots": memory.keys.shape[1] // 2}
    argument = pack(kernel, task={**memory._asdict(), **sizes, "rows": rows}, **fields)
    launch(draft_variant(kernel, gpu_of(memory.text).arch), memory.text, grid, threads, argument)
