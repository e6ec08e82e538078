"""The engine's features with our fused step, against fp4kit's own logits."""

from unittest import mock

import models
import pytest
import torch
from vllm_engines import (
    PAGE,
    answers,
    counter,
    engine,
    errors,
    is_fused,
    logits_of,
    our_logits,
    prompts,
)

import fp4kit

pytestmark = pytest.mark.filterwarnings("ignore:fp4kit")


@pytest.fixture
def folder(tmp_path):
    model = models.causal_lm(head_dim=32, initializer_range=0.1)
    fp4kit.patch_model(model, "nvfp4")
    model.save_pretrained(tmp_path), models.byte_tokenizer().save_pretrained(tmp_path)
    return tmp_path


def schedules(folder):
    from vllm.sampling_params import StructuredOutputsParams

    with engine(folder, num_gpu_blocks_override=6, skip_tokenizer_init=False) as llm:
        assert is_fused(llm)
        together = prompts(1, 7, PAGE + 9)
        assert errors(folder, answers(llm, together)).max() < 1e-4

        (again,) = answers(llm, [together[-1][:-3] + together[1]])
        assert again.num_cached_tokens == PAGE
        assert errors(folder, [again]).max() < 1e-4

        # Each starts in one page and grows into a second, and there are only five.
        assert counter(llm, "num_preemptions") == 0
        crowded = answers(llm, prompts(*[PAGE - 8] * 4), 14)
        assert counter(llm, "num_preemptions") > 0
        assert errors(folder, crowded).max() < 1e-4

        grammar = StructuredOutputsParams(regex="[0-9]+")
        (number,) = answers(llm, prompts(5), logprobs=None, structured_outputs=grammar)
    digits = torch.tensor(models.byte_tokenizer().encode("0123456789"))
    best = our_logits(fp4kit.load(folder), number)[:, digits].argmax(1)
    assert len(best) == 6 and number.outputs[0].token_ids == digits[best].tolist()


def test_chunks_prefixes_preemption_and_grammars(ranks, folder):
    ranks(schedules, folder)


def decode_steps(folder):
    """For each step, its requests and their tokens each, if vLLM takes it for a decode step."""
    with engine(folder) as llm:
        from vllm.v1.worker.gpu.model_runner import GPUModelRunner

        from fp4kit.plugin.vllm import hooks

        hooks._adapt_runner()  # as on a GPU
        guarded, steps = GPUModelRunner.gather_batch_req_state, []

        def watched(*arguments):
            batch, tokens_each = guarded(*arguments)
            steps.append((batch.num_scheduled_tokens.tolist(), tokens_each))
            return batch, tokens_each

        (start,) = prompts(PAGE)
        answers(llm, [start], 1)
        with mock.patch.object(GPUModelRunner, "gather_batch_req_state", watched):
            answers(llm, [[*start, 1], [*start, 2]], 2)
    return steps


def test_last_tokens_of_prompts_are_no_decode_step(one_rank, folder):
    """They may need each other's keys, which our decode kernel stores as it attends."""
    assert one_rank(decode_steps, folder) == [[([1, 1], None), ([1, 1], 1)]]


def speculates(folder):
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    with engine(folder, speculative_config=drafts | {"prompt_lookup_max": 2}) as llm:
        assert is_fused(llm)
        # A prompt that ends as it began, and holds its own answer, makes for some good drafts.
        first = answers(llm, prompts(4, 9), 12)
        repeats = [each.prompt_token_ids + each.outputs[0].token_ids for each in first]
        second = answers(llm, repeats, 12)
        accepted = counter(llm, "spec_decode_num_accepted_tokens")
        assert 0 < accepted < counter(llm, "spec_decode_num_draft_tokens")
    assert errors(folder, first + second).max() < 1e-4


def test_ngram_speculation(ranks, folder):
    ranks(speculates, folder)


def runs_on_a_config_alone(folder):
    with engine(folder, "bfloat16", load_format="dummy") as llm:
        assert is_fused(llm)
        logits = logits_of(*answers(llm, prompts(5), 2))
        layers = llm.apply_model(lambda model: [vars(each) for each in model.modules()])[0]
    assert logits.isfinite().all() and logits.std() > 0
    assert sum("fp4kit_weight_layout" in each for each in layers) == 4
    assert sum("fp4kit_w13_weight_layout" in each for each in layers) == 2


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_dummy_weights(one_rank, format, tmp_path):
    model = models.moe(head_dim=32)
    fp4kit.patch_model(model, format, method="nearest")
    model.save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    one_rank(runs_on_a_config_alone, tmp_path)
