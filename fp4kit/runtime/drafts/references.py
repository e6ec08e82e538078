"""What the kernels of kernels/step/drafts.py do, in plain Python on any device."""

import heapq
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...kernels.step.drafts import (
    DEPTHS,
    FOLLOWERS,
    LONGEST_MATCH,
    NODES,
    PARENTS,
    PATH,
    PICKS,
    SPAN,
    TOKENS,
    Drafted,
    Memory,
    Shape,
)
from ..cache import Cache, Place
from ..ops.head import best_of_classes


class _Node(NamedTuple):
    path: tuple[int, ...]  # the last tokens up to its own
    parent: int
    depth: int
    ancestors: int
    chance: float


def locate(before: int, token: int, entries: int) -> tuple[int, int]:
    """The entry and the key for a pair, or for a single token if `before` is -1."""
    slot = ((before + 1) * 40503 + token) % (entries // 2)
    return (before >= 0) * (entries // 2) + slot, (before + 2) << 32 | token


def draft(memory: Memory, shape: Shape) -> Drafted:
    trees = [_grow(memory, shape, sequence) for sequence in range(len(memory.ends))]
    fields = [[(n.path[-1], n.parent, n.depth, n.ancestors) for n in tree] for tree in trees]
    tokens, parents, depths, ancestors = memory.ends.new_tensor(fields).unbind(2)
    for field, values in ((TOKENS, tokens), (PARENTS, parents), (DEPTHS, depths)):
        memory.trees[:, field] = values
    pasts, positions = memory.ends - 1 + memory.shifts
    tokens, depths, ancestors = (each[:, : shape.rows] for each in (tokens, depths, ancestors))
    indices, positions = ((each[:, None] + depths).flatten() for each in (pasts, positions))
    starts = (indices + 1 - shape.windows[:, None]).clamp(min=0)
    offsets = torch.arange(len(trees) + 1, device=pasts.device) * shape.rows
    lengths = pasts + shape.rows
    return Drafted(tokens.flatten(), positions, starts, offsets, lengths, ancestors.flatten())


def _grow(memory: Memory, shape: Shape, sequence: int) -> list[_Node]:
    text = memory.text[sequence, : memory.ends[sequence]].cpu().numpy()
    root = _Node((-1,) * LONGEST_MATCH + tuple(text[-LONGEST_MATCH:].tolist()), -1, 0, 1, 1.0)
    nodes, waiting = [root], list[tuple[float, int, int, int]]()
    while len(nodes) < shape.nodes:
        newest, waiting = nodes[-1], [] if shape.is_chain else waiting
        if newest.depth < shape.deepest:
            found = children(memory, shape.trust, sequence, text, newest.path)
            for order, (token, chance) in enumerate(found.items()):
                negated = _single(-chance * newest.chance)
                heapq.heappush(waiting, (negated, len(nodes) - 1, order, token))
        if not waiting or not waiting[0][0] < 0:
            break
        negated, parent, _, token = heapq.heappop(waiting)
        path, _, depth, ancestors, _ = nodes[parent]
        nodes.append(
            _Node((*path, token), parent, depth + 1, ancestors | 1 << len(nodes), -negated)
        )
    return nodes + [root._replace(ancestors=1 | 1 << i) for i in range(len(nodes), NODES)]


def children(
    memory: Memory, trusts: Tensor, sequence: int, text: np.ndarray, path: tuple[int, ...]
) -> dict[int, float]:
    """The tokens that may follow a path, and their chances."""
    found: dict[int, float] = {}
    in_pair, in_token, *in_match = trusts.tolist()
    for before, trust in [(path[-2], in_pair)] * (path[-2] >= 0) + [(-1, in_token)]:
        entry, key = locate(before, path[-1], memory.keys.shape[1])
        if memory.keys[sequence, entry] == key:
            tokens, chances = (each[sequence, entry].tolist() for each in memory[5:7])
            for token, chance in zip(tokens, chances, strict=True):
                found[token] = max(found.get(token, 0), _single(trust * chance))
    ends, length = np.arange(len(text) - 1), 0
    while length < LONGEST_MATCH:
        longer = ends[(ends >= length) & (text[(ends - length).clip(0)] == path[-1 - length])]
        if not len(longer):
            break
        ends, length = longer, length + 1
    if length:
        token, match = int(text[ends[-1] + 1]), in_match[length - 1]
        found[token] = _single(match + found.get(token, 0) * _single(1 - match))
    return {token: chance for token, chance in found.items() if token >= 0}


def _single(chance: float) -> float:
    """In float32. Two paths may have the same factors, and then rounding decides between them."""
    return float(np.float32(chance))


def rank(scores: Tensor, sharpness: float) -> tuple[Tensor, Tensor]:
    best, tokens = best_of_classes(scores)
    tokens, order = tokens.sort()  # the earliest of equals wins
    best, order = best.gather(1, order).sort(descending=True, stable=True)
    best, tokens = best[:, :FOLLOWERS], tokens.gather(1, order[:, :FOLLOWERS])
    is_sound = best[:, :1].isfinite() & (best > -torch.inf)
    return tokens.where(is_sound, -1), (best * sharpness).softmax(1).where(is_sound, 0)


def accept(memory: Memory, picks: Tensor | None, likeliest: Tensor, chances: Tensor) -> None:
    rows = len(likeliest) // len(memory.ends)
    picks = (likeliest[:, 0] if picks is None else picks).view(-1, rows)
    for sequence, (tree, end) in enumerate(zip(memory.trees, memory.ends.tolist(), strict=True)):
        tokens, parents = (tree[field, :rows].tolist() for field in (TOKENS, PARENTS))
        root_before = int(memory.text[sequence, end - 2]) if end > 1 else -1
        for node in reversed(range(rows)):  # the likeliest nodes have the last word
            if node == 0 or parents[node] >= 0:
                for before in (tokens[parents[node]] if node else root_before, -1):
                    entry, key = locate(before, tokens[node], memory.keys.shape[1])
                    memory.keys[sequence, entry] = key
                    memory.followers[sequence, entry] = likeliest[sequence * rows + node]
                    memory.chances[sequence, entry] = chances[sequence * rows + node]
        path = follow(tokens, parents, picks[sequence].tolist())[: int(memory.limit) - end]
        count, picked = len(path), picks[sequence, path]
        tree[PATH, :count], tree[PICKS, :count], tree[SPAN, 1] = (
            tree.new_tensor(path),
            picked,
            count,
        )
        memory.text[sequence, end : end + count] = picked.clamp(min=0)
        memory.ends[sequence] += count


def follow(tokens: list[int], parents: list[int], picks: list[int]) -> list[int]:
    """The acceptance rule: the nodes from the root on that are their parents' picks."""
    children = {pair: node for node, pair in enumerate(zip(parents, tokens, strict=True))}
    path = [0]
    while child := children.get((path[-1], picks[path[-1]])):
        path.append(child)
    return path


def compact(memory: Memory, rows: int, lengths: Tensor, cache: Cache, group: int) -> None:
    for sequence, tree in enumerate(memory.trees.cpu().numpy()):
        past, path = int(lengths[sequence]) - rows, tree[PATH, : tree[SPAN, 1]]
        source, target = (
            (cache.addresses(group, sequence + 0 * indices, indices), indices)
            for indices in (past + path, past + np.arange(len(path)))
        )
        for layer in range(cache.groups[group].layers):
            cache.write(Place(group, layer), *target, cache.read(Place(group, layer), *source))
