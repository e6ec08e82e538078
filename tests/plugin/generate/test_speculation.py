"""Speculation against plain decoding: the same text, or the same distribution."""

import copy
import pickle

import models
import pytest
import torch
from decoding import prompts
from speculating import SHAPES, assert_cache_goes_on, assert_greedy, generate

import fp4kit
from fp4kit.cli.answer import stream_answer
from fp4kit.cli.server.generation import Generator
from fp4kit.cli.server.job import AnswerJob
from fp4kit.cli.server.logits import Adjustments
from fp4kit.kernels.step import drafts as kernels
from fp4kit.runtime.drafts import board, references, speculator

pytestmark = pytest.mark.filterwarnings("error:fp4kit.*(decode|generate|a prompt)")

_LONG = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [3.0] * 8}


@pytest.mark.parametrize("name", SHAPES)
def test_each_kind_of_family_gives_the_plain_text_and_cache(name, twins, tally):
    (fast, plain), inputs = twins(**SHAPES[name]), prompts([50], "cpu")
    found = generate(fast, inputs)
    assert_greedy(found, plain, inputs)
    ((tokens, steps),) = tally
    assert tokens == 59 and steps < 55
    assert_cache_goes_on(fast, plain, inputs, found)


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_a_padded_batch_whose_sequences_end_apart(name, twins, tally):
    (fast, plain), inputs = twins(**SHAPES[name]), prompts([21, 3, 60], "cpu")
    text = generate(plain, inputs, max_new_tokens=20).sequences[:, 60:]
    end = max(range(6), key=lambda token: (text == token).int().argmax(1).float().std())
    found = generate(fast, inputs, eos_token_id=end, pad_token_id=77, max_new_tokens=40)
    assert_greedy(found, plain, inputs, eos_token_id=end, pad_token_id=77, max_new_tokens=40)
    assert tally and (found.sequences[:, -1] == 77).any()
    assert_cache_goes_on(fast, plain, inputs, found)


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_a_criterion_and_a_streamer_see_one_token_at_a_time(name, twins, any_device):
    (fast, plain), inputs, lengths, pieces = twins(**SHAPES[name]), prompts([9], "cpu"), [], []

    def stop(ids, scores):
        lengths.append(ids.shape[1])
        return torch.tensor([ids.shape[1] == 50], device=any_device) & (ids[:, -1] >= 0)

    class Streamer:
        put, end = pieces.append, lambda _: pieces.append(None)

    found = generate(fast, inputs, stopping_criteria=[stop], streamer=Streamer())
    assert lengths == list(range(10, 51)) and pieces[-1] is None
    assert [each.tolist() for each in pieces[1:-1]] == found.sequences[0, 9:, None].tolist()
    assert_cache_goes_on(fast, plain, inputs, found)


def test_a_text_that_outgrows_a_short_cache(twins, monkeypatch):
    (fast, plain), inputs, hints = twins(num_key_value_heads=1), prompts([9], "cpu"), []
    run = board.Board._run

    def note(self, cache, rows, nodes, has_short_cache):
        hints.append((rows, has_short_cache))
        run(self, cache, rows, nodes, has_short_cache)

    monkeypatch.setattr(board, "SHORT_CACHE", 40)
    monkeypatch.setattr(board.Board, "_run", note)
    monkeypatch.setattr(speculator.Sizer, "rows", lambda _: 16)
    assert_greedy(generate(fast, inputs), plain, inputs)
    assert list(dict.fromkeys(hints)) == [(16, True), (16, False)]


def test_a_stop_string_ends_the_text_within_a_step(twins, tally):
    (fast, plain), inputs, tokenizer = twins(), prompts([9], "cpu"), models.byte_tokenizer()
    for model in (fast, plain):  # the likely tokens become letters
        model.lm_head.weight.data = model.lm_head.weight.data.roll(tokenizer.encode("a")[-1], 0)
    stop = tokenizer.decode(generate(fast, inputs).sequences[0, 38:46])
    options = {"stop_strings": stop, "tokenizer": tokenizer}
    found = generate(fast, inputs, **options)
    assert tokenizer.decode(found.sequences[0]).endswith(stop) and len(tally) == 2
    assert_greedy(found, plain, inputs, **options)


def test_penalties_and_bans_count_each_nodes_own_path(twins, tally):
    (fast, plain), inputs = twins(), prompts([12, 7], "cpu")
    job = AnswerJob.__new__(AnswerJob)
    vars(job).update(logit_bias=((3, -0.5),), frequency_penalty=0.05, presence_penalty=0.2)
    for options in (
        lambda: {"repetition_penalty": 1.3, "suppress_tokens": [1]},
        lambda: {"repetition_penalty": 2.0, "suppress_tokens": [2]},  # through the same graphs
        lambda: {"min_new_tokens": 25, "eos_token_id": 4, "pad_token_id": 0},
        lambda: {"logits_processor": [Adjustments(job, 12)]},
    ):
        found = generate(fast, inputs, max_new_tokens=36, **options())
        assert_greedy(found, plain, inputs, max_new_tokens=36, **options())
    assert len(tally) == 4


def test_it_goes_on_past_its_memory_and_past_a_long_ropes_restart(twins, tally, monkeypatch):
    monkeypatch.setattr(speculator, "LEAST_CAPACITY", 16)
    sizes = {"original_max_position_embeddings": 30, "max_position_embeddings": 120}
    fast, plain = twins(family="phi3", rope_parameters=_LONG | {"rope_theta": 1e4}, **sizes)
    inputs = prompts([20], "cpu")
    found = generate(fast, inputs).sequences
    assert len(tally) == 3
    logits = torch.cat([plain(found.cpu()[:, :end]).logits[0, -1:] for end in range(20, 80)])
    assert (logits.gather(1, found.cpu()[:, 20:].T) > logits.amax(1, True) - 0.03).all()


def surprise(fast, plain, calls):
    """Of the drawn tokens, as a chi-square with three degrees of freedom."""
    inputs, options = prompts([10] * 2, "cpu"), {"temperature": 0.6, "top_k": 4}
    texts = [generate(fast, inputs, do_sample=True, **options).sequences for _ in range(calls)]
    texts = torch.cat(texts).cpu()
    best, tokens = plain(texts).logits[:, 9:-1].flatten(0, 1).topk(4)
    wanted = (best / 0.6).softmax(1).sum(0)
    found = (tokens == texts[:, 10:].reshape(-1, 1)).sum(0)
    assert found.sum() > 0.98 * len(tokens)
    return ((found - wanted) ** 2 / wanted).sum()


def test_sampling_keeps_its_distribution_and_a_wrong_rule_does_not(twins, tally, monkeypatch):
    fast, plain = twins()
    assert surprise(fast, plain, 6) < 16  # exceeded once in a thousand
    assert sum(steps for _, steps in tally) < 0.8 * 59 * 6

    def lenient(accept):
        """Takes a draft that is the likeliest token, whatever was drawn."""

        def wrong(memory, picks, likeliest, chances):
            tree = memory.trees[:, :2, : len(picks) // len(memory.ends)]
            nodes = torch.arange(tree.shape[2], device=picks.device)
            is_child = tree[:, None, 1] == nodes[:, None]
            has_it = (is_child & (tree[:, None, 0] == likeliest[:, :1].view(2, -1, 1))).any(2)
            accept(memory, likeliest[:, 0].where(has_it.flatten(), picks), likeliest, chances)

        return wrong

    for module in (kernels, references):
        monkeypatch.setattr(module, "accept", lenient(module.accept))
    assert surprise(*twins(), 2) > 16


def test_a_call_does_not_depend_on_the_calls_before(twins, tally):
    (fast, _), inputs = twins(), prompts([10], "cpu")

    def draw():
        torch.manual_seed(1)
        return generate(fast, inputs, do_sample=True, max_new_tokens=30).sequences

    first = draw()
    generate(fast, {"input_ids": first}, max_new_tokens=30)
    assert torch.equal(draw(), first) and tally[0] == tally[2]


def test_a_seed_repeats_a_sample_that_outgrows_the_memory(twins, monkeypatch):
    monkeypatch.setattr(speculator, "LEAST_CAPACITY", 16)
    (fast, _), inputs = twins(), prompts([10], "cpu")

    def draw():
        torch.manual_seed(1)
        return generate(fast, inputs, do_sample=True, max_new_tokens=100).sequences

    assert torch.equal(draw(), draw())


@pytest.mark.parametrize(
    ("settings", "options", "cause"),
    [
        ({}, {"no_repeat_ngram_size": 5}, "NoRepeatNGramLogitsProcessor cannot"),
        ({}, {"output_scores": True}, "asks for scores"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, {}, "rope changes"),
    ],
)
def test_what_turns_drafts_off_says_so(settings, options, cause, twins, tally):
    (fast, plain), inputs = twins(**settings), prompts([10], "cpu")
    with pytest.warns(UserWarning, match=f"checks no drafts, because .*{cause}"):
        found = generate(fast, inputs, max_new_tokens=12, **options)
    assert_greedy(found, plain, inputs, max_new_tokens=12, **options)
    assert not tally


def test_a_large_batch_decodes_plainly_and_nan_is_an_error(twins, tally):
    fast, _ = twins()
    with pytest.warns(UserWarning, match="no drafts.*over 16 sequences"):
        generate(fast, prompts([2] * 17, "cpu"), max_new_tokens=3)
    with pytest.warns(UserWarning, match="no drafts.*recurrent layers"):
        generate(twins(**SHAPES["qwen3_5"])[0], prompts([2, 2], "cpu"), max_new_tokens=3)
    assert not tally
    inputs = {"input_ids": torch.arange(10, 20)[None]}
    first = generate(fast, inputs, max_new_tokens=1).sequences[0, 10:]
    fast.model.embed_tokens.weight.data[first[0]] = torch.nan
    with pytest.warns(UserWarning, match="NaN"), pytest.raises(RuntimeError, match="NaN"):
        generate(fast, inputs)


def test_the_commands_explain_nan_within_a_tree(twins):
    (fast, _), tokenizer = twins(), copy.deepcopy(models.byte_tokenizer())
    tokenizer.chat_template = None
    ids = torch.tensor([tokenizer.encode("xyz")], device=fast.device)
    first = fast.generate(ids, max_new_tokens=2)[0, -2]
    fast.model.embed_tokens.weight.data[first] = torch.nan
    refused = pytest.raises(FloatingPointError, match="try --dtype")
    with pytest.warns(UserWarning, match="checks no drafts.*NaN"), refused:
        stream_answer(fast, tokenizer, "xyz", 8)
    with pytest.raises(FloatingPointError, match="try --dtype"):
        Generator(fast, tokenizer, lambda _: None, None)(AnswerJob(), ids)


def test_copies_keep_the_options_and_wrong_ones_are_refused(twins, tally):
    fast, _ = twins()
    for twin in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        generate(twin, prompts([4], "cpu"), max_new_tokens=4)
    assert len(tally) == 2
    with pytest.raises(ValueError, match="'dense' or 'shortlist'"):
        fp4kit.optimize_decode(fast, head="fp4")
    with pytest.raises(TypeError, match="True or False"):
        fp4kit.optimize_decode(fast, "shortlist")
