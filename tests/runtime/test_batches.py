"""Properties of mixed batches: through the references on a CPU, and through graphs on a GPU."""

import random

import numpy as np
import pytest
import torch
from ragged import VOCABULARY, feed, random_step, spoil_and_shuffle
from reference import error

from fp4kit.runtime import Graphs, References, batch

WINDOWS = [None, 70, None, 5]
COUNTS = [0, 0, 1, 1, 2, 15, 17, 63, 64, 65, 129]


@pytest.fixture
def executor(any_device):
    if any_device.type == "cpu":
        return References(random_step(WINDOWS, torch.float32, any_device))
    return Graphs(random_step(WINDOWS, torch.bfloat16, any_device))


def assert_as_alone(logits, step, text):
    """As one prompt of one sequence gives them."""
    wanted = References(step)(feed(step.new_cache(1), text, [len(text)]))[0]
    assert error(logits, wanted) < (1e-4 if step.dtype == torch.float32 else 0.04)


@pytest.mark.parametrize("seed", range(4))
def test_a_sequence_does_not_depend_on_its_neighbours_or_its_pages(seed, executor):
    draw, step = random.Random(seed), executor.step
    sequences = (1, 3, 5, 9)[seed]
    rounds = [[draw.choice(COUNTS) for _ in range(sequences)] for _ in range(4)]
    rounds = [*rounds[:2], *[[1] * sequences] * 2, *rounds[2:], [1] * sequences]
    texts = [torch.randint(VOCABULARY, [total]) for total in np.sum(rounds, 0)]
    cache = step.new_cache(sequences)
    spoil_and_shuffle(cache, np.sum(rounds, 0))
    for counts in filter(any, rounds):
        parts = zip(texts, cache.lengths, counts, strict=True)
        tokens = torch.cat([text[length : length + count] for text, length, count in parts])
        logits = executor(feed(cache, tokens, counts))
        assert logits.isfinite().all()
        for i in np.flatnonzero(counts):
            assert_as_alone(logits[i], step, texts[i][: cache.lengths[i]])


def test_long_prompts_go_in_chunks(executor, monkeypatch):
    counts = [30, 0, 150, 12, 1, 64, 0]
    texts = [torch.randint(VOCABULARY, [count]) for count in counts]
    with monkeypatch.context() as patch:
        patch.setattr(batch, "TOKEN_SIZES", (16, 64))
        logits = executor(feed(executor.step.new_cache(7), torch.cat(texts), counts))
    for i in np.flatnonzero(counts):
        assert_as_alone(logits[i], executor.step, texts[i])


def test_a_window_frees_the_pages_behind_it_and_a_fork_keeps_its_own(executor):
    step, text = executor.step, torch.randint(VOCABULARY, [641])
    cache = step.new_cache(1)
    for index, part in enumerate(text[:640].split(64)):
        executor(feed(cache, part, [64]))
        if index == 2:
            fork = cache.fork()
    assert [len(cache.slabs(group)) for group in range(3)] == [10, 3, 2]
    assert_as_alone(executor(feed(cache, text[640:], [1]))[0], step, text)
    assert_as_alone(executor(feed(fork, text[192:200], [8]))[0], step, text[:200])


def test_a_step_that_is_taken_back_leaves_no_trace(executor):
    step, text = executor.step, torch.randint(VOCABULARY, [21])
    cache = step.new_cache(1)
    executor(feed(cache, text[:20], [20]))
    executor(feed(cache, (text[20:] + 1) % VOCABULARY, [1]))
    cache.take_back()
    assert_as_alone(executor(feed(cache, text[20:], [1]))[0], step, text)


def test_a_batch_over_the_limit_is_refused(executor):
    with pytest.raises(ValueError, match="256 sequences at most, not 257"):
        executor(feed(executor.step.new_cache(257), torch.zeros(257).long(), [1] * 257))
