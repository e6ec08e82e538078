"""Speculation against plain decoding: the same text, or the same distribution."""

import copy
import itertools
import pickle
import re
import warnings

import families
import models
import pytest
import torch
import transformers
from decoding import assert_alike, cache_of, forced, lively, next_turn, prompts, twins_of
from torch.nn.functional import pad

import fp4kit
from fp4kit.cli.answer import stream_answer
from fp4kit.cli.server.generation import Generator
from fp4kit.cli.server.job import AnswerJob
from fp4kit.cli.server.logits import Adjustments
from fp4kit.kernels.step import drafts as kernels
from fp4kit.plugin.generate.chains import ChainSteps
from fp4kit.plugin.generate.fused.steps import FusedSteps
from fp4kit.runtime import CaptureError
from fp4kit.runtime.drafts import Speculation, board, references, speculator

pytestmark = pytest.mark.filterwarnings("error:fp4kit.*(decode|generate|a prompt)")

_LONG = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
SHAPES = {
    "llama": {},
    "mistral": {"family": "mistral", "sliding_window": 5},
    "gpt_oss": {"family": "gpt_oss", "num_local_experts": 2},
    **{
        name: families.shape(name)
        for name in ("qwen3_5", "nemotron_h", "glm4_moe_lite", "gemma4", "gemma4_shared")
    },
}


@pytest.fixture
def tally(monkeypatch):
    """The tokens and the steps of each run."""
    runs, close = [], Speculation.close
    monkeypatch.setattr(
        Speculation, "close", lambda run, used: runs.append((used, run.steps)) or close(run, used)
    )
    return runs


@pytest.fixture
def twins(optimize, any_device):
    """With a few likely tokens, so that drafts are often right, and often not."""

    def make(**settings):
        model = lively(**{"intermediate_size": 128} | settings)
        model.lm_head.weight.data[6:] *= 0.2
        return twins_of(model, lambda fast: optimize(fast, speculate=True), any_device)

    return make


def generate(model, inputs, **options):
    inputs = {name: value.to(model.device) for name, value in inputs.items()}
    options = {"max_new_tokens": 60, "return_dict_in_generate": True} | options
    return model.generate(**inputs, **options)


def assert_greedy(found, plain, inputs, **options):
    """On a GPU the plain model must agree but for near-ties."""
    if not found.sequences.is_cuda:
        assert torch.equal(found.sequences, generate(plain, inputs, **options).sequences)
        return
    text, start = found.sequences.cpu(), inputs["input_ids"].shape[1]

    def follow(ids, scores):
        ours, last = text[:, ids.shape[1], None], ids[:, start:]
        is_padding = (last == options.get("eos_token_id", -1)).any(1, keepdim=True)
        assert (is_padding | (scores.gather(1, ours) > scores.amax(1, True) - 0.03)).all()
        return torch.zeros_like(scores).scatter(1, ours, 1)

    options["logits_processor"] = [*options.get("logits_processor", ()), follow]
    assert torch.equal(generate(plain, inputs, **options).sequences, text)


def assert_cache_goes_on(fast, plain, inputs, said):
    """The next turn from the returned cache is that from the whole text."""
    assert cache_of(said).get_seq_length() == said.sequences.shape[1] - 1
    turn = next_turn(inputs, said, prompts([3] * len(said.sequences), "cpu"))
    tokens = torch.randint(256, (len(said.sequences), 2))
    found = forced(without_trees(fast), turn, tokens, past_key_values=cache_of(said))
    assert_alike(found, forced(plain, turn, tokens))


def without_trees(model):
    vars(model).pop("_fp4kit_decoding")
    return model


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


@pytest.mark.parametrize("options", [{}, {"no_repeat_ngram_size": 9}], ids=["trees", "chains"])
def test_prompt_lookup_takes_the_fused_step(options, twins, tally):
    (fast, plain), inputs = twins(), prompts([30], "cpu")
    found = generate(without_trees(fast), inputs, prompt_lookup_num_tokens=40, **options)
    assert_greedy(found, plain, inputs, **options)
    assert bool(tally) != bool(options)


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen3_5"])
def test_an_assistants_chains_take_the_fused_step(name, twins, optimize, monkeypatch):
    (fast, plain), inputs, checks = twins(**SHAPES[name]), prompts([30], "cpu"), []
    fast._is_stateful = False  # transformers 5.17 refuses an assistant to a recurrent model
    accept = FusedSteps.accept
    monkeypatch.setattr(FusedSteps, "accept", lambda *a: checks.append(a[2:]) or accept(*a))
    assistant = optimize(twins()[1].to(fast.dtype))
    assistant.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0.0)
    found = generate(fast, inputs, assistant_model=assistant, output_logits=True, max_new_tokens=40)
    assert_greedy(found, plain, inputs, max_new_tokens=40)
    assert_alike(found, forced(plain, inputs, found.sequences[:, 30:]))
    assert max(kept for kept, _ in checks) > 1 and max(rejected for _, rejected in checks) > 0
    assert_cache_goes_on(fast, plain, inputs, found)


def test_an_assistant_with_another_tokenizer_can_sample(twins, optimize):
    (fast, plain), tokenizer = twins(), models.byte_tokenizer()
    other = copy.deepcopy(tokenizer)
    other.add_tokens(["<more>"])
    assistant = optimize(lively(dtype=fast.dtype, vocab_size=320, intermediate_size=128))
    inputs = {"input_ids": torch.tensor([tokenizer.encode("hello there, hello")])}
    generate(assistant, inputs, max_new_tokens=2)  # it is fused before transformers changes it
    options = {"do_sample": True, "top_k": 1, "max_new_tokens": 8}
    drafting = {"assistant_model": assistant, "tokenizer": tokenizer, "assistant_tokenizer": other}
    with pytest.warns(UserWarning, match="without CUDA graphs.*another tokenizer"):
        found = generate(fast, inputs, **drafting, **options)
    assert_greedy(found, plain, inputs, max_new_tokens=8)


def test_an_mtp_head_gets_the_fused_steps_hidden_states(twins, monkeypatch):
    generators = transformers.generation.candidate_generator
    (fast, plain), inputs, seen = twins(), prompts([12], "cpu"), []

    class Head(generators.MTPCandidateGenerator):
        """Drafts the last token again, and keeps what the real one would read."""

        def __init__(self, **_):
            pass

        def get_candidates(self, ids, model_kwargs, model_outputs, n_last_matches, **_):
            assert model_kwargs["position_ids"].shape == ids.shape
            seen.append(model_outputs.hidden_states[-1][0, : n_last_matches + 1 if seen else None])
            return torch.cat([ids, ids[:, -1:]], 1), None

        def update_candidate_strategy(self, *_):
            pass

    monkeypatch.setattr(transformers.generation.utils, "MTPCandidateGenerator", Head)
    found = generate(fast, inputs, use_mtp=True, max_new_tokens=30)
    assert_greedy(found, plain, inputs, max_new_tokens=30)
    hidden, wanted = torch.cat(seen).float().cpu(), plain.model(found.sequences.cpu())[0][0]
    assert len(hidden) >= 38
    torch.testing.assert_close(hidden, wanted[: len(hidden)], atol=0.05, rtol=0)


def test_an_assistant_that_is_the_model_itself_takes_transformers_loop(twins):
    (fast, plain), inputs = twins(), prompts([8], "cpu")
    with pytest.warns(UserWarning, match="reads the model's own layers"):
        found = generate(fast, inputs, assistant_model=fast, max_new_tokens=6)
    assert_greedy(found, plain, inputs, max_new_tokens=6)
