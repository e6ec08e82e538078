"""The runner's shortened decode steps, against its own.

vLLM schedules, dispatches and pads as on a GPU. A graph's replay runs the captured function again,
so it too sees only the tensors and the attention metadata of its capture.
"""

import contextlib
import dataclasses
from collections import Counter
from functools import partial
from types import SimpleNamespace
from unittest import mock

import models
import numpy as np
import pytest
import torch
from vllm_engines import PAGE, QWEN, counter, engine, import_image_processors, prompts

import fp4kit

pytestmark = pytest.mark.filterwarnings("ignore:fp4kit")
FAMILIES = {"llama": {"head_dim": 32}, "qwen3_5_text": QWEN}


def capture(manager, create_forward, *_):
    from vllm.config import CUDAGraphMode

    for graph in manager._capture_descs[CUDAGraphMode.FULL]:
        create_forward(graph)(CUDAGraphMode.NONE)
        replay = partial(create_forward(graph), CUDAGraphMode.FULL)
        replay()
        manager.graphs[graph] = SimpleNamespace(replay=replay)
    manager._graphs_captured = True


def takes_our_kernel(op, tokens, _):
    from vllm.model_executor.layers.attention.attention import get_attention_context

    batch = get_attention_context(op._layer.layer_name)[0]
    return batch is not None and batch.max_query_len == 1 and len(batch.seq_lens) == tokens


@contextlib.contextmanager
def engine_with_graphs(folder, is_shortened, **settings):
    """The engine, its runner, and how often each of the runner's own parts has run."""
    import_image_processors()
    from vllm.config import CUDAGraphMode
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.attention.backend import AttentionCGSupport
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionMetadataBuilder as Builder
    from vllm.v1.worker.gpu import cudagraph_utils
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    from fp4kit.plugin.vllm import hooks
    from fp4kit.plugin.vllm.attention import AttendInEngine

    hooks._adapt_runner()
    initialize, runners, calls = GPUModelRunner.initialize_kv_cache, [], Counter()

    def schedule_ahead(config, for_a_cpu=CpuPlatform.check_and_update_config):
        for_a_cpu(config)
        config.scheduler_config.async_scheduling = True

    def counted(name, original, *arguments, **named):
        calls[name] += 1
        return original(*arguments, **named)

    def initialize_for_graphs(runner, *arguments, **named):
        runners.append(runner)
        compilation = runner.compilation_config
        compilation.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY
        compilation.decode_cudagraph_capture_request_sizes = [1, 2, 4]
        compilation.max_decode_cudagraph_capture_requests = 4
        compilation.max_cudagraph_capture_size = 4
        parts = dict.fromkeys(("prepare_attn", "compute_sample_logits"), runner.model_state)
        for name, owner in (parts | dict.fromkeys(("prepare_inputs", "sample"), runner)).items():
            hooks._wrap(owner, name, partial(counted, name))
        initialize(runner, *arguments, **named)

    with (
        mock.patch.object(hooks, "_IS_TESTED", is_shortened),
        mock.patch.object(CpuPlatform, "check_and_update_config", staticmethod(schedule_ahead)),
        mock.patch.object(GPUModelRunner, "initialize_kv_cache", initialize_for_graphs),
        mock.patch.object(cudagraph_utils.CudaGraphManager, "capture", capture),
        mock.patch.object(cudagraph_utils, "current_platform"),
        mock.patch.object(Builder, "_cudagraph_support", AttentionCGSupport.ALWAYS),
        mock.patch.object(AttendInEngine, "decoding_pool", takes_our_kernel),
        engine(folder, skip_tokenizer_init=False, **settings) as llm,
    ):
        (runner,) = runners
        assert runner.vllm_config.max_concurrent_batches == 2
        with torch.inference_mode():
            runner.cudagraph_manager.capture(
                *(runner.model, runner.model_state, runner.input_buffers, None),
                *(runner.block_tables, runner.attn_groups, runner.kv_cache_config),
            )
        calls.clear()
        yield llm, runner, calls


def generate(llm, requests):
    """Each request's tokens, and their log probabilities if it asked for them."""
    from vllm import SamplingParams

    usual = {"temperature": 0, "max_tokens": 5, "ignore_eos": True}
    sampling = [SamplingParams(**usual | settings) for _, settings in requests]
    inputs = [{"prompt_token_ids": prompt} for prompt, _ in requests]
    found = (each.outputs[0] for each in llm.generate(inputs, sampling, use_tqdm=False))
    return [
        (list(each.token_ids), [sorted(step) for step in each.logprobs or ()]) for each in found
    ]


def plain(value):
    return value.tolist() if isinstance(value, torch.Tensor | np.ndarray) else value


def record_inputs(runner):
    """Every field of each step's batch, but the requests' random ids."""
    from fp4kit.plugin.vllm import hooks

    def recorded(original, *arguments):
        batch = original(*arguments)
        names = (field.name for field in dataclasses.fields(batch) if field.name != "req_ids")
        steps.append({name: plain(getattr(batch, name)) for name in names})
        return batch

    steps = []
    hooks._wrap(runner, "prepare_inputs", recorded)
    return steps


def workload(folder, is_shortened, settings):
    import_image_processors()
    from vllm.sampling_params import StructuredOutputsParams

    torch.manual_seed(0)
    first, second, third, long = prompts(3, 5, 4, PAGE)
    kinds = [
        {"temperature": 0.7, "seed": 1},
        {"temperature": 1.0, "seed": 2},
        {"logprobs": 2},
        {"logit_bias": {7: 100.0}},
        {"structured_outputs": StructuredOutputsParams(regex="[0-9]+")},
    ]
    rounds = [
        # Padded, and then fewer and fewer. A fifth takes the place of the one that ends first.
        [(first, {"max_tokens": count}) for count in (3, 9, 6, 5, 4)],
        *([(second, {}), (third, kind)] for kind in kinds),
        [(long, {"max_tokens": 2})],
        [([*long, 1], {})],  # a prompt's last token in a decode step's graph
        [(prompt, {"max_tokens": 8}) for prompt in prompts(*[PAGE - 4] * 3)],  # into new pages
    ]
    with engine_with_graphs(folder, is_shortened, **settings) as (llm, runner, calls):
        steps = record_inputs(runner)
        found = [generate(llm, requests) for requests in rounds]
        assert (calls["prepare_inputs"] < len(steps)) == is_shortened
        return found, steps, counter(llm, "num_preemptions")


def saved(folder, family="llama"):
    model = models.causal_lm(family, initializer_range=0.1, **FAMILIES[family])
    model.save_pretrained(folder / "dense")
    fp4kit.load(folder / "dense", "nvfp4").save_pretrained(folder := folder / "fp4")
    models.byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", {"num_gpu_blocks_override": 6}), ("qwen3_5_text", {})],
)
def test_inputs_and_answers_are_vllms_own(one_rank, family, settings, tmp_path):
    folder = saved(tmp_path, family)
    (theirs,), (ours,) = (one_rank(workload, folder, each, settings) for each in (False, True))
    assert ours == theirs
    assert bool(ours[-1]) == ("num_gpu_blocks_override" in settings)  # preemptions


def parts_that_ran(folder):
    with engine_with_graphs(folder, True) as (llm, runner, calls):
        found = []
        for settings in ({}, {"temperature": 0.7}):
            generate(llm, [(prompt, settings) for prompt in prompts(3, 4, 5)])
            found.append(dict(calls))
            calls.clear()

        requests, sample = [(prompt, {}) for prompt in prompts(3, 4, 5)], runner.sample_tokens

        def sample_and_run_a_dummy(*arguments):
            output = sample(*arguments)
            runner._dummy_run(7)
            return output

        wanted = generate(llm, requests)
        with mock.patch.object(runner, "sample_tokens", sample_and_run_a_dummy):
            assert generate(llm, requests) == wanted
    return found


def test_steps_that_go_on_skip_the_runners_parts(one_rank, tmp_path):
    """Of a prompts' step and four decode steps."""
    greedy = {"prepare_inputs": 2, "prepare_attn": 1, "compute_sample_logits": 1, "sample": 1}
    assert one_rank(parts_that_ran, saved(tmp_path)) == [[greedy, greedy | {"sample": 5}]]
