"""Recurrent state on its way in and out of a fused `generate`, against transformers' own."""

import copy
import pickle

import pytest
import torch
from decoding import (
    assert_alike,
    assert_survives_running_out,
    cache_of,
    forced,
    lively,
    next_turn,
    prompts,
    twins_of,
)
from families import RECURRENT, shape
from reference import error

from fp4kit.runtime import Cache

pytestmark = pytest.mark.filterwarnings("error:fp4kit.*(decode|generate|a prompt)")


@pytest.fixture
def twins(optimize, any_device):
    def make(name="qwen3_5", **changes):
        return twins_of(lively(**shape(name, **changes)), optimize, any_device)

    return make


def states(cache):
    return [cache.layers[0].conv_states[0], cache.layers[0].recurrent_states[0]]


@pytest.mark.parametrize("name", RECURRENT)
def test_a_returned_state_is_what_transformers_would_leave(name, twins):
    """The loop has run a step ahead when it sees the last token."""
    inputs, tokens = prompts([7, 2], "cpu"), torch.randint(256, (2, 9))
    stop = [lambda ids, scores: torch.full([2], ids.shape[1] == 11, device=ids.device)]

    def run(model):
        given = {key: x.to(model.device) for key, x in inputs.items()}
        options = {"stopping_criteria": stop, "return_dict_in_generate": True}
        only = lambda row, ids: [int(tokens[row, len(ids) - 7])]  # noqa: E731
        return cache_of(
            model.generate(**given, max_new_tokens=9, prefix_allowed_tokens_fn=only, **options)
        )

    found, wanted = map(run, twins(name))
    for cache in (copy.deepcopy(found), pickle.loads(pickle.dumps(found)), found):
        for ours, theirs in zip(states(cache), states(wanted), strict=True):
            assert ours.shape == theirs.shape and ours.is_contiguous()
            assert error(ours, theirs) < (0.01 if ours.is_cuda else 1e-4)
        assert type(cache.layers[0]) is type(wanted.layers[0]) and cache.get_seq_length() == 10
        assert vars(cache.layers[0]).keys() == vars(wanted.layers[0]).keys()


@pytest.mark.parametrize("is_touched", [False, True])
def test_a_state_is_copied_only_if_it_was_touched(is_touched, twins, monkeypatch):
    first, more, tokens = prompts([9], "cpu"), prompts([2], "cpu"), torch.randint(256, (1, 3))
    read, open_slots = [], Cache.open_slots
    monkeypatch.setattr(Cache, "open_slots", lambda c: read.append(c.state) or open_slots(c))

    def chat(model):
        said = forced(model, first, tokens)
        cache, held = cache_of(said), getattr(cache_of(said).layers[0], "held", None)
        if is_touched:
            states(cache)[1].neg_()
        read.clear()
        said = forced(model, next_turn(first, said, more), tokens, past_key_values=cache)
        assert not held or (read[0] is held.state) != is_touched
        return said

    assert_alike(*map(chat, twins()))


def test_a_failure_in_a_long_prompt_leaves_the_state_as_it_was(twins, monkeypatch):
    assert_survives_running_out(twins(), (9, 140), 145, monkeypatch)


def test_padding_between_turns_goes_through_transformers(twins):
    first, more, tokens = prompts([9, 4], "cpu"), prompts([2, 8], "cpu"), torch.randint(256, (2, 3))

    def chat(model):
        said = forced(model, first, tokens)
        return forced(model, next_turn(first, said, more), tokens, past_key_values=cache_of(said))

    with pytest.warns(UserWarning, match="prompt is not fused.*padding between tokens"):
        assert_alike(*map(chat, twins()))


@pytest.mark.parametrize(
    ("name", "option"), [("qwen3_5", "layer_types"), ("nemotron_h", "layers_block_type")]
)
def test_a_state_does_not_drift_in_2000_steps(name, option, twins):
    kinds = {option: ["linear_attention", "full_attention"], "num_hidden_layers": 2}
    fast, plain = twins(name, **kinds)
    said = forced(fast, prompts([3], "cpu"), torch.randint(256, (1, 2001)))
    with torch.no_grad():
        wanted = plain(said.sequences[:, :-1].cpu(), use_cache=True)
    limit = 0.01 if said.sequences.is_cuda else 1e-4
    assert error(torch.cat(said.logits[-50:]), wanted.logits[0, -50:]) < limit
    assert error(states(cache_of(said))[1], states(cache_of(wanted))[1]) < limit
