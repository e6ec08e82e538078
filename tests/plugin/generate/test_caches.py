"""Caches that go in and out of a fused `generate`, against transformers' own."""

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
from transformers import DynamicCache

from fp4kit.runtime import Cache

pytestmark = pytest.mark.filterwarnings("error:fp4kit.*(decode|generate|prompt|attention mask)")
_SLIDING = {"use_sliding_window": True, "sliding_window": 19, "max_window_layers": 1}


@pytest.fixture
def twins(optimize, any_device):
    def make(family="llama", **settings):
        return twins_of(lively(family, intermediate_size=128, **settings), optimize, any_device)

    return make


@pytest.mark.parametrize("is_passed", [True, False])
def test_later_turns_copy_nothing_and_compute_no_padding(is_passed, twins, any_device, monkeypatch):
    turns = [prompts(lengths, "cpu") for lengths in ([70, 9], [3, 60], [8, 8])]
    tokens = torch.randint(256, (2, 7))

    def chat(model):
        inputs, cache = turns[0], DynamicCache(config=model.config) if is_passed else None
        for more in (*turns[1:], turns[0]):
            said = forced(model, inputs, tokens, past_key_values=cache)
            inputs, cache = next_turn(inputs, said, more), cache_of(said)
        return said

    fast, plain = twins("qwen2", **_SLIDING)
    monkeypatch.setattr(
        "fp4kit.plugin.generate.fused.layers.Pages.locate", lambda *_: pytest.fail("a copy")
    )
    found = chat(fast)
    assert_alike(found, chat(plain))
    cache: Cache = cache_of(found).layers[0].held.pages.cache
    assert cache.lengths.tolist() == [81 + 20, 77 + 20]


@pytest.mark.parametrize(
    "way", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_returned_cache_holds_what_transformers_would(way, twins):
    inputs, tokens = prompts([70, 9], "cpu"), torch.randint(256, (2, 4))
    found, wanted = (cache_of(forced(m, inputs, tokens)) for m in twins("qwen2", **_SLIDING))
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 3), value=1)[:, None, :, None]
    assert type(found) is DynamicCache and found.get_seq_length() == 73
    for ours, theirs in zip(way(found).layers, wanted.layers, strict=True):
        for name in ("keys", "values"):
            held = getattr(theirs, name)
            held = held * mask[:, :, -held.shape[2] :]
            torch.testing.assert_close(getattr(ours, name).cpu().float(), held, atol=0.03, rtol=0)
        assert type(ours) is type(theirs) and ours.get_seq_length() == theirs.get_seq_length()


def scale_values(cache):
    cache.layers[1].values.mul_(3)


@pytest.mark.parametrize("change", [scale_values, lambda cache: cache.crop(-70), lambda _: None])
@pytest.mark.parametrize("maker", [0, 1], ids=["fused", "plain"])
def test_a_cache_may_come_from_anywhere_and_be_changed(change, maker, twins):
    first, tokens = prompts([90, 80], "cpu"), torch.randint(256, (2, 5))
    fast, plain = twins()
    eager = copy.deepcopy(plain).to(fast.device, fast.dtype)

    def second_turn(before, model):
        said = forced(before, first, tokens)
        change(cache_of(said))
        inputs = next_turn(first, said, {name: x[:, -9:] for name, x in first.items()})
        return forced(model, inputs, tokens, past_key_values=cache_of(said))

    assert_alike(second_turn((fast, eager)[maker], fast), second_turn(plain, plain))


def test_only_the_new_tokens_may_be_given_and_a_mask_may_hide_old_ones(twins):
    first, more, tokens = prompts([30], "cpu"), prompts([6], "cpu"), torch.randint(256, (1, 5))

    def chat(model):
        said = forced(model, first, tokens)
        inputs = next_turn(first, said, more)
        inputs["input_ids"], inputs["attention_mask"][:, 3:20] = inputs["input_ids"][:, -7:], 0
        return forced(model, inputs, tokens, past_key_values=cache_of(said))

    assert_alike(*map(chat, twins()))


def test_tokens_that_a_mask_hid_can_be_shown_again_but_padding_cannot(twins):
    first, more, tokens = (
        prompts([30, 20], "cpu"),
        prompts([6, 6], "cpu"),
        torch.randint(256, (2, 3)),
    )

    def chat(model):
        said = forced(model, first, tokens)
        inputs = next_turn(first, said, more)
        hiding = inputs | {
            "attention_mask": inputs["attention_mask"] * (torch.arange(39) // 8 != 2)
        }
        said = forced(model, hiding, tokens, past_key_values=cache_of(said))
        return forced(model, next_turn(inputs, said, more), tokens, past_key_values=cache_of(said))

    fast, plain = twins()
    assert_alike(chat(fast), chat(plain))
    said = forced(fast, first, tokens)
    with pytest.warns(UserWarning, match="mask shows tokens that were padding"):
        forced(fast, {"input_ids": said.sequences}, tokens, past_key_values=cache_of(said))


@pytest.mark.parametrize(
    "extra", [{"is_causal": False}, {"position_ids": torch.arange(9)[None] / 2}]
)
def test_inputs_that_the_step_does_not_model_are_not_ignored(extra, twins):
    inputs, tokens = prompts([9], "cpu"), torch.randint(256, (1, 3))
    inputs |= {name: value for name, value in extra.items() if torch.is_tensor(value)}
    options = {name: value for name, value in extra.items() if name not in inputs}
    with pytest.warns(UserWarning, match=f"`{min(extra)}`"):
        assert_alike(*(forced(model, inputs, tokens, **options) for model in twins()))


def test_a_cache_that_keeps_a_window_narrows_the_sight(twins):
    inputs, tokens = prompts([30, 4], "cpu"), torch.randint(256, (2, 20))
    fast, plain = twins(sliding_window=12)
    plain.set_attn_implementation("eager")
    assert_alike(forced(fast, inputs, tokens), forced(plain, inputs, tokens))


def test_prompts_that_end_in_padding_go_through_transformers(twins):
    inputs = {name: value.flip(1) for name, value in prompts([12, 5], "cpu").items()}
    tokens = torch.randint(256, (2, 5))
    with pytest.warns(UserWarning, match="prompt is not fused.*ends in padding"):
        assert_alike(*(forced(model, inputs, tokens) for model in twins()))


def test_a_failure_in_a_long_prompt_leaves_the_cache_as_it_was(twins, monkeypatch):
    pair, message = twins("qwen2", **_SLIDING), "batch of 1, of up to 336 tokens"
    assert_survives_running_out(pair, (30, 300), 250, monkeypatch, message)
