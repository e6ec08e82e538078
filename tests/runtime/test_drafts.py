"""The kernels of speculation against their references, and the choice of a tree's size."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from ragged import spoil_and_shuffle

from fp4kit.kernels.step import drafts as kernels
from fp4kit.kernels.step.drafts import NODES, PARENTS, PATH, SPAN, TOKENS, Memory, Shape
from fp4kit.runtime import Cache
from fp4kit.runtime.cache import Group
from fp4kit.runtime.drafts import references
from fp4kit.runtime.drafts.board import TRUST
from fp4kit.runtime.drafts.sizes import Sizer, step_costs


def random_memory(ends, vocabulary, device, entries=64):
    """A small table, so that entries collide."""
    count, longs = len(ends), {"dtype": torch.long}
    fields = (
        *(torch.randint(vocabulary, (count, 4096)), torch.tensor(ends)),
        *(torch.tensor([max(ends) + 12]), torch.randint(90, (2, count))),
        torch.zeros(count, entries, **longs),
        torch.zeros(count, entries, 8, dtype=torch.int32),
        *(torch.zeros(count, entries, 8), torch.zeros(count, 6, NODES, **longs)),
    )
    return Memory(*(each.to(device) for each in fields))


def shape_of(rows, nodes, device, deepest=31, is_chain=False):
    windows, trust = torch.tensor([2**40, 50], device=device), torch.tensor(TRUST, device=device)
    return Shape(rows, nodes, deepest, is_chain, windows, trust)


@pytest.mark.parametrize(
    ("ends", "vocabulary", "shape"),
    [
        ([1], 12, (32, 32)),
        ([3000, 2990], 12, (16, 32)),
        ([40, 45, 2], 30, (4, 8, 2)),
        ([500], 5, (8, 16, 31, True)),
        ([9, 9], 2000, (1, 4)),
    ],
    ids=str,
)
@pytest.mark.sanitize
def test_the_kernels_draft_and_accept_as_the_references_do(ends, vocabulary, shape, cuda):
    ours, shape = random_memory(ends, vocabulary, cuda), shape_of(*shape[:2], cuda, *shape[2:])
    theirs = Memory(*(each.clone() for each in ours))
    for step in range(10):
        found, wanted = kernels.draft(ours, shape), references.draft(theirs, shape)
        torch.testing.assert_close(found, wanted)
        scores = 2 * torch.randn(len(found.tokens), vocabulary, device=cuda)
        ranking = references.rank(scores, 1.3)
        picks = None if step % 2 else found.tokens.roll(-1)  # which many children match
        kernels.accept(ours, picks, *ranking)
        references.accept(theirs, picks, *ranking)
        torch.testing.assert_close(ours, theirs)
    assert (ours.ends.cpu() >= torch.tensor(ends) + 10).all()


@pytest.mark.parametrize("vocabulary", [5, 1000, 128256])
@pytest.mark.sanitize
def test_ranking(vocabulary, cuda):
    scores = (4 * torch.randn(9, vocabulary, device=cuda)).bfloat16().float()
    scores[1, 3], scores[2, 2], scores[3], scores[4, 2:] = (
        torch.nan,
        torch.inf,
        -torch.inf,
        -torch.inf,
    )
    tokens, chances = kernels.rank(scores, 0.8)
    torch.testing.assert_close((tokens, chances), references.rank(scores, 0.8))
    assert tokens[:, 0].tolist()[1:4] == [-1] * 3
    assert torch.equal(tokens[4:, 0], scores[4:].argmax(1))


@pytest.mark.parametrize("group", [Group(3, 80, None, 5), Group(1, 576, None, 2, 1)])
@pytest.mark.sanitize
def test_compaction(group, cuda):
    cache, memory = Cache([group], 3, torch.bfloat16, cuda), random_memory([1] * 3, 9, cuda)
    lengths = torch.tensor([70, 16, 200], device=cuda)
    spoil_and_shuffle(cache, lengths.tolist())
    (slab,) = cache.slabs(0)
    before = slab.normal_().clone()
    for tree, path in zip(memory.trees, ([0, 2, 3, 9, 15], [0], [0, 1, 4]), strict=True):
        tree[PATH, : len(path)], tree[SPAN, 1] = torch.tensor(path), len(path)
    references.compact(memory, 16, lengths, cache, 0)
    wanted = slab.clone()
    slab.copy_(before)
    pages = torch.from_numpy(cache.table).to(cuda)[:, 0]
    kernels.compact(memory, 16, lengths, pages, group.page_shape)
    assert torch.equal(slab, wanted) and not torch.equal(slab, before)


def test_a_tree_copies_what_followed_the_longest_and_latest_match():
    memory = random_memory([14], 9, "cpu")
    memory.text[0, :14] = torch.tensor([1, 2, 3, 4, 1, 2, 3, 5, 6, 3, 7, 1, 2, 3])
    drafted = references.draft(memory, shape_of(4, 4, "cpu"))
    assert drafted.tokens.tolist() == [3, 5, 6, 3]
    assert drafted.ancestors.tolist() == [1, 3, 7, 15]


@pytest.mark.parametrize("is_one_launch", [False, True])
def test_drafts_stop_where_none_is_accepted(is_one_launch):
    heads = SimpleNamespace(is_one_launch=lambda rows: is_one_launch)
    ops = [SimpleNamespace(heads=heads, bytes_read=lambda tokens: 3e7)] * 160
    sizer = Sizer(step_costs(SimpleNamespace(ops=ops, attentions=ops[:32], recurrences=[]), 1), 1)
    assert sizer.rows() > 1
    for _ in range(100):
        sizer.note({})
    assert sizer.rows() == 1


def test_the_size_follows_what_is_accepted():
    sizer, tree = Sizer({1: 1, 4: 1.05, 8: 1.1, 16: 1.2, 32: 1.4}, 1), np.zeros((6, NODES), int)

    def sizes(is_copy):
        for _ in range(60):
            rows = sizer.rows()
            tree[PARENTS], tree[PARENTS, sizer.nodes(rows) :] = np.arange(NODES) - 1, -1
            tree[TOKENS] = 7
            sizer.note({0: (tree, [7] * rows if is_copy else [8])})
            yield rows

    falling, rising = list(sizes(False)), list(sizes(True))
    assert falling[0] >= 16 and set(falling[25:]) == {1}
    assert set(rising[10:]) == {32}
