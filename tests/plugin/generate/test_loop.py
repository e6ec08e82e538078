"""The fast loop against transformers', in float32, where both must pick the very same tokens."""

import copy
import warnings
from concurrent.futures import ThreadPoolExecutor

import models
import pytest
import torch
import transformers
from decoding import cache_of, lively, prompts

import fp4kit
from fp4kit.plugin.generate import hooks

pytestmark = [
    pytest.mark.filterwarnings("error:fp4kit.*without CUDA graphs"),
    pytest.mark.filterwarnings("ignore:fp4kit.*not fused"),
]


@pytest.fixture(params=["llama", "stablelm"])
def twins(request, optimize, any_device):
    """On a CPU the first is fused. The second takes a graph of its forward."""
    model = lively(request.param)
    return optimize(copy.deepcopy(model)), model.to(any_device)


def both(twins, inputs, **options):
    results = []
    for model in twins:
        torch.manual_seed(1)
        results.append(model.generate(**inputs, **{"max_new_tokens": 24, **options}))
    return results


class Recording:
    def __init__(self):
        self.calls = []

    def put(self, tokens):
        self.calls.append(tokens.tolist())

    def end(self):
        self.calls.append("end")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_new_tokens": 1},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"eos_token_id": list(range(0, 256, 5)), "pad_token_id": 7, "min_new_tokens": 3},
        {"do_sample": True, "top_k": 0},
        {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8},
        {"do_sample": True, "top_k": 0, "top_p": 0.5, "repetition_penalty": 1.2},
        {"do_sample": True, "top_p": 0.9, "min_p": 0.2, "num_return_sequences": 2},
        {"prefill_chunk_size": 4},
    ],
    ids=lambda options: "-".join(options) or "greedy",
)
def test_the_same_tokens_come_out(options, twins, any_device):
    assert torch.equal(*both(twins, prompts([11, 2, 7], any_device), **options))


def test_stopping_early_shows_nobody_an_extra_step(twins, any_device):
    inputs, tokenizer = prompts([6], any_device), models.byte_tokenizer()
    ascii_only = {"suppress_tokens": [i for i in range(256) if not tokenizer.decode(i).isascii()]}
    free, end = twins[1].generate(**inputs, **ascii_only, max_new_tokens=9)[0, 6:].tolist(), 8
    stop = {"stop_strings": [tokenizer.decode(free[end])], "tokenizer": tokenizer, **ascii_only}
    seen = []
    for model in twins:
        streamer, lengths = Recording(), []
        output = model.generate(
            **inputs,
            **stop,
            max_new_tokens=80,
            streamer=streamer,
            logits_processor=[_Spy(lengths)],
            return_dict_in_generate=True,
            output_scores=True,
        )
        cache = cache_of(output)
        assert len(output.scores) == cache.get_seq_length() - 5 <= end + 1
        seen.append((output.sequences.tolist(), streamer.calls, lengths[: len(output.scores)]))
        seen.append((torch.cat(output.scores), cache.layers[1].values))
        assert model is twins[1] or len(lengths) == len(output.scores)
    assert seen[0] == seen[2]
    torch.testing.assert_close(seen[1], seen[3], atol=1e-3, rtol=0)


class _Spy:
    def __init__(self, lengths):
        self.lengths = lengths

    def __call__(self, ids, scores):
        self.lengths.append(ids.shape[1])
        return scores


def test_sampled_scores_are_the_filtered_ones(twins, any_device):
    options = {
        "do_sample": True,
        "top_k": 5,
        "output_scores": True,
        "return_dict_in_generate": True,
    }
    found, wanted = both(twins, prompts([5, 9], any_device), **options)
    torch.testing.assert_close(found.scores, wanted.scores, atol=1e-3, rtol=0)


def test_embeddings_can_be_the_prompt(twins, any_device):
    inputs = prompts([5, 9], any_device)
    inputs["inputs_embeds"] = twins[1].get_input_embeddings()(inputs.pop("input_ids")).detach()
    assert torch.equal(*both(twins, inputs))


def test_a_pipeline_takes_the_fast_loop(twins):
    tokenizer = models.byte_tokenizer()
    texts = [
        transformers.pipeline("text-generation", model, tokenizer=tokenizer, device=model.device)(
            "Once upon", max_new_tokens=12, do_sample=False
        )
        for model in twins
    ]
    engine = hooks.engine_of(twins[0])
    assert texts[0] == texts[1] and (engine.fused or engine.forward.graphs)


def test_inference_mode_comes_and_goes(twins, any_device):
    with torch.inference_mode():
        assert torch.equal(*both(twins, prompts([5], any_device)))
    assert torch.equal(*both(twins, prompts([5], any_device)))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"use_cache": False}, "standard caches"),
        ({"output_hidden_states": True}, "hidden states"),
        ({"cache_implementation": "static", "disable_compile": True}, "DynamicCache"),
    ],
)
def test_anything_else_takes_transformers_loop_with_one_notice(options, cause, twins, any_device):
    with pytest.warns(UserWarning, match=cause):
        assert torch.equal(*both(twins, prompts([8], any_device), **options))
    assert torch.equal(*both(twins, prompts([8], any_device), **options))


def test_a_batch_over_the_limit_takes_transformers_loop(twins, any_device):
    with pytest.warns(UserWarning, match="over 256"):
        assert torch.equal(*both(twins, prompts([2] * 257, any_device), max_new_tokens=3))


def test_a_model_that_is_spread_over_ranks_takes_transformers_loop(twins, any_device):
    assert twins[0]._device_mesh is None
    twins[0]._device_mesh = object()
    with pytest.warns(UserWarning, match="several devices"):
        assert torch.equal(*both(twins, prompts([8], any_device), max_new_tokens=3))


def test_generation_settings_in_the_models_config_are_still_refused(twins, any_device):
    twins[0].config.top_k = 3
    with pytest.raises(ValueError, match="top_k"):
        twins[0].generate(**prompts([8], any_device), max_new_tokens=1)


def test_a_users_hook_still_sees_every_step(twins, any_device):
    inputs, calls = prompts([8], any_device), []
    twins[0](**inputs, output_hidden_states=True)  # leaves transformers' own hooks behind
    both(twins, inputs)
    twins[0].get_input_embeddings().register_forward_hook(lambda *_: calls.append(1))
    with pytest.warns(UserWarning, match="embed.* has a hook"):
        assert torch.equal(*both(twins, inputs))
    assert len(calls) == 24


def test_generate_may_be_called_from_a_processor(twins, any_device):
    inputs = prompts([8], any_device)

    def nested(ids, scores):
        twins[0].generate(**inputs, max_new_tokens=2)
        return scores

    with pytest.warns(UserWarning, match="within another call"):
        assert torch.equal(*both(twins, inputs, max_new_tokens=4, logits_processor=[nested]))


def test_threads_each_get_their_own_answer(twins, any_device):
    requests = [prompts(torch.randint(1, 30, [1 + i % 3]).tolist(), any_device) for i in range(12)]
    wanted = [twins[1].generate(**each, max_new_tokens=16).tolist() for each in requests]
    with ThreadPoolExecutor(2) as pool:
        found = pool.map(
            lambda each: twins[0].generate(**each, max_new_tokens=16).tolist(), requests
        )
    assert list(found) == wanted


@pytest.mark.parametrize("failure", [KeyboardInterrupt, torch.OutOfMemoryError])
@pytest.mark.parametrize("forward", [3, 4, None], ids=["warm-up", "capture", "loop"])
def test_a_failure_leaves_the_model_usable(failure, forward, twins, any_device, monkeypatch):
    inputs, calls = prompts([8, 3], any_device), []
    owner, name = (
        (twins[0].get_input_embeddings(), "forward")
        if forward
        else (streamer := Recording(), "put")
    )
    original = getattr(owner, name)

    def fail_for_a_while(x):
        calls.append(1)
        if is_failing and len(calls) >= (forward or 5):  # a capture has a second try
            raise failure
        return original(x)

    monkeypatch.setattr(owner, name, fail_for_a_while)
    is_failing = True
    with pytest.raises(failure):
        twins[0].generate(**inputs, max_new_tokens=9, streamer=None if forward else streamer)
    is_failing = False
    assert torch.equal(*both(twins, inputs, do_sample=True))


def test_nan_never_passes_for_the_best_token(twins, any_device):
    spoil = [lambda ids, scores: scores * torch.nan if ids.shape[1] == 6 else scores]
    with pytest.raises(RuntimeError, match="NaN"):
        twins[0].generate(**prompts([4], any_device), max_new_tokens=9, logits_processor=spoil)


def test_on_a_cpu_nothing_changes_and_it_says_so():
    model = models.causal_lm()
    with pytest.warns(UserWarning, match="changes nothing.*on cpu"):
        assert fp4kit.optimize_decode(model) is model
    assert type(model) is transformers.LlamaForCausalLM
    with warnings.catch_warnings(action="error"), pytest.raises(TypeError, match="not Linear"):
        fp4kit.optimize_decode(torch.nn.Linear(2, 2))
