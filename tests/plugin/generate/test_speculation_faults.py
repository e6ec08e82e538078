"""A draft that cannot be captured, or that gives NaN, costs no token."""

import itertools
import re
import warnings

import pytest
import torch
from decoding import prompts
from speculating import SHAPES, assert_cache_goes_on, assert_greedy, generate
from torch.nn.functional import pad

from fp4kit.plugin.generate.chains import ChainSteps
from fp4kit.plugin.generate.fused.steps import FusedSteps
from fp4kit.runtime import CaptureError
from fp4kit.runtime.drafts import Speculation, board, references, speculator

pytestmark = pytest.mark.filterwarnings("error:fp4kit.*(decode|generate|a prompt)")


def test_a_failed_capture_loses_no_token(twins, monkeypatch):
    (fast, plain), inputs, run, calls = twins(), prompts([10], "cpu"), board.Board.run, []

    def fail_later(*arguments):
        calls.append(None)
        if len(calls) == 6:
            raise CaptureError("no luck")
        run(*arguments)

    monkeypatch.setattr(board.Board, "run", fail_later)
    with pytest.warns(UserWarning, match="no luck"):
        found = generate(fast, inputs)
    assert_greedy(found, plain, inputs)


def test_a_failed_capture_for_the_first_table_turns_drafts_off(twins, monkeypatch):
    (fast, plain), inputs = twins(), prompts([10], "cpu")

    def fail(*_):
        raise CaptureError("no luck")

    monkeypatch.setattr(speculator, "first_table", fail)
    with pytest.warns(UserWarning, match="checks no drafts.*no luck"):
        found = generate(fast, inputs, max_new_tokens=12)
    assert_greedy(found, plain, inputs, max_new_tokens=12)
    assert_cache_goes_on(fast, plain, inputs, found)


@pytest.fixture
def failing_to_catch_up(monkeypatch):
    """No graph can be captured for the kept tokens that a cache lacks."""
    resume, run = FusedSteps.resume, FusedSteps._run

    def fail(steps, feed):
        run(steps, feed)  # a capture runs its step first
        raise CaptureError("no luck")

    def resume_without_graphs(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(FusedSteps, "_run", fail)
            resume(*arguments)

    monkeypatch.setattr(FusedSteps, "resume", resume_without_graphs)


@pytest.mark.parametrize("case", ["padding", "window", "state", "chain"])
def test_a_failed_capture_for_the_kept_tokens_steps_down(case, twins, optimize, request):
    name = {"padding": "llama", "window": "mistral"}.get(case, "qwen3_5")
    (fast, plain), options, drafting = twins(**SHAPES[name]), {"max_new_tokens": 40}, {}
    inputs = prompts([21, 3, 60] if name != "qwen3_5" else [30], "cpu")
    if case == "chain":
        fast._is_stateful = False  # transformers 5.17 refuses an assistant to a recurrent model
        drafting = {"assistant_model": optimize(twins()[1].to(fast.dtype))}
    elif case == "state":  # the text must end within a step
        options["stopping_criteria"] = [stop_within_a_step(fast, inputs)]
    else:  # sequences that end early lack their padding
        text = generate(plain, inputs, max_new_tokens=20).sequences[:, 60:]
        end = max(range(6), key=lambda token: (text == token).int().argmax(1).float().std())
        options |= {"eos_token_id": end, "pad_token_id": 77}
    request.getfixturevalue("failing_to_catch_up")
    with warnings.catch_warnings(record=True, action="always") as caught:
        found = generate(fast, inputs, **drafting, **options)
    assert any(re.search("not fused.*no luck", str(each.message)) for each in caught)
    assert_greedy(found, plain, inputs, **options)
    assert_cache_goes_on(fast, plain, inputs, found)


def stop_within_a_step(fast, inputs):
    """A criterion that ends the text after the first token of a step that accepts several."""
    ends, receive = [0], Speculation._receive
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            Speculation, "_receive", lambda *a: receive(*a) or ends.append(len(a[0]._tokens[0]))
        )
        generate(fast, inputs, max_new_tokens=40)
    before = next(first for first, last in itertools.pairwise(ends) if last > first + 1)
    length = inputs["input_ids"].shape[1] + before + 2
    return lambda ids, _: torch.tensor([ids.shape[1] == length], device=ids.device)


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen3_5"])
@pytest.mark.parametrize("kind", ["trees", "chains"])
def test_nan_in_a_rejected_draft_spoils_no_call(kind, name, twins, optimize, monkeypatch):
    (fast, plain), drafting = twins(**SHAPES[name]), {}
    inputs = prompts([30, 12] if (kind, name) == ("trees", "llama") else [30], "cpu")
    said = generate(plain, inputs, max_new_tokens=20).sequences
    unsaid = next(token for token in range(100, 256) if token not in said)
    fast.get_input_embeddings().weight.data[unsaid] = torch.nan
    if kind == "trees":
        first_table = speculator.first_table

        def table_of_bad_drafts(*arguments):
            keys, followers, chances = first_table(*arguments)
            for pair in itertools.pairwise(said[0, 29 if name == "qwen3_5" else 34 :].tolist()):
                entry, key = references.locate(*pair, len(keys))
                keys[entry], followers[entry], chances[entry] = key, unsaid, 1.0
            return [keys, followers, chances]

        monkeypatch.setattr(speculator, "first_table", table_of_bad_drafts)
    else:
        fast._is_stateful = False
        drafting = {"assistant_model": optimize(twins()[1].to(fast.dtype))}
        propose = ChainSteps._propose

        def propose_badly(steps, ids):
            chain = propose(steps, ids)
            return pad(ids, (0, 1), value=unsaid) if ids.shape[1] > 35 else chain

        monkeypatch.setattr(ChainSteps, "_propose", propose_badly)
    with pytest.warns(UserWarning, match="checks no drafts.*NaN"):
        found = generate(fast, inputs, max_new_tokens=20, **drafting)
    assert_greedy(found, plain, inputs, max_new_tokens=20)
    fast.get_input_embeddings().weight.data[unsaid] = plain.get_input_embeddings().weight[unsaid]
    assert_cache_goes_on(fast, plain, inputs, found)
