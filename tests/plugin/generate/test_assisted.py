"""transformers' own drafts, checked by the fused step."""

import copy

import models
import pytest
import torch
import transformers
from decoding import assert_alike, forced, lively, prompts
from speculating import SHAPES, assert_cache_goes_on, assert_greedy, generate, without_trees

from fp4kit.plugin.generate.fused.steps import FusedSteps

pytestmark = pytest.mark.filterwarnings("error:fp4kit.*(decode|generate|a prompt)")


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
