"""Spares vLLM's runner some of its Python in a decode step, which can outlast our step on the GPU.

Only a worker imports this.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.worker.gpu.input_batch import combine_sampled_and_draft_tokens, prepare_pos_seq_lens
from vllm.v1.worker.gpu.sample.greedy_argmax import greedy_argmax
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.sample.sampler import Sampler

_MOST_REQUESTS = 128  # each holds a row of logits for good, and longer steps hide more of the host


def has_plain_decode_graphs(config: Any) -> bool:
    """Whether decode steps have graphs of their own, with one token a request, on one GPU."""
    return (
        config.compilation_config.cudagraph_mode.separate_routine()
        and config.speculative_config is None
        and config.parallel_config.world_size_across_dp == 1
    )


class DecodeSteps:
    """Acts in the graphs whose attention is all ours, and leaves any other step to vLLM.

    A method that gets the `original` first wraps one of the runner or of its model state.
    """

    def __init__(self, runner: Any) -> None:
        self._runner = runner
        largest = runner.compilation_config.max_decode_cudagraph_capture_requests
        self._most = min(largest, _MOST_REQUESTS)
        self._sizes: set[int] = set()  # of those graphs
        self._logits = self._best = torch.empty(0)  # what they leave
        self._batch: Any = None  # the latest step's InputBatch, if it takes one of them
        self._counts: tuple[Tensor, Tensor] | None = None  # sampled and rejected, if it is greedy

    def end_graph(self, hidden: Tensor) -> None:
        """Puts the head and an argmax into the graph, and into vLLM's rehearsal of it."""
        size, mode = len(hidden), get_forward_context().cudagraph_runtime_mode
        if size > self._most or mode == CUDAGraphMode.PIECEWISE:
            return
        logits = self._runner.model.compute_logits(hidden)
        if not len(self._logits):  # in a rehearsal, so outside the pool that the graphs share
            self._logits = logits.new_empty(self._most, logits.shape[1])
            self._best = logits.new_empty(self._most, dtype=torch.long)
        self._logits[:size] = logits
        self._best[:size] = greedy_argmax(self._logits[:size])
        if mode == CUDAGraphMode.FULL:
            self._sizes.add(size)

    def prepare_inputs(
        self, original: Any, scheduled: Any, state: Any, graph: Any, *others: Any
    ) -> Any:
        """While the same requests decode, most of the last step's inputs still hold."""
        last, self._batch = self._batch, None
        if graph.cg_mode != CUDAGraphMode.FULL or graph.num_tokens not in self._sizes:
            return original(scheduled, state, graph, *others)
        if last is not None and _goes_on(last, state):
            self._batch = self._advanced(last, state)
        else:
            self._batch = original(scheduled, state, graph, *others)
            self._counts = self._greedy_counts(self._batch)
        return self._batch

    def prepare_attn(
        self,
        original: Any,
        batch: Any,
        mode: Any,
        tables: Any,
        slots: Tensor,
        groups: list[list[Any]],
        *others: Any,
        **named: Any,
    ) -> dict[str, Any]:
        """Our kernel reads the runner's own buffers, and needs nothing built for FlashAttention."""
        if batch is not self._batch:
            self._batch = None  # a dummy run, too, has overwritten the last step's inputs
        else:
            groups = [[group for group in each if _needs_building(group)] for each in groups]
            if not any(groups):
                return {}
        return original(batch, mode, tables, slots, groups, *others, **named)

    def compute_sample_logits(self, original: Any, hidden: Tensor) -> Tensor:
        return original(hidden) if self._batch is None else self._logits[: len(hidden)]

    def sample(self, original: Any, hidden: Tensor, batch: Any, grammar: Any) -> Any:
        if batch is not self._batch or self._counts is None or grammar is not None:
            return original(hidden, batch, grammar)
        # A copy, because another stream takes them to the host while the next graph runs.
        tokens = self._best[: batch.num_reqs, None].clone()
        return SamplerOutput(tokens, None, None, *self._counts), *self._counts

    def _advanced(self, last: Any, state: Any) -> Any:
        """What vLLM's `prepare_inputs` would give. The same requests have the same graph."""
        requests, buffers = self._runner.req_states, self._runner.input_buffers
        rows, starts = last.idx_mapping, last.query_start_loc
        computed = requests.num_computed_tokens.gpu
        prepare_pos_seq_lens(rows, starts, computed, buffers.positions, buffers.seq_lens)
        logits_indices = combine_sampled_and_draft_tokens(
            *(buffers.input_ids, rows, requests.last_sampled_tokens, starts, last.seq_lens),
            *(requests.prefill_len.gpu, requests.draft_tokens, last.cu_num_logits, last.num_reqs),
        )
        before = requests.num_computed_tokens_np[state.idx_mapping_np]
        lengths = np.zeros(last.num_reqs_after_padding, np.int32)
        lengths[: last.num_reqs] = before + 1
        return replace(
            last,
            logits_indices=logits_indices,
            num_computed_tokens_np=before,
            seq_lens_cpu_upper_bound=torch.from_numpy(lengths),
        )

    def _greedy_counts(self, batch: Any) -> tuple[Tensor, Tensor] | None:
        """If vLLM's sampler would give each request its best token and nothing else."""
        sampler, rows = self._runner.sampler, batch.idx_mapping_np
        does_more = (
            batch.has_prefill
            or self._runner.masked_token_ids is not None
            or type(sampler) is not Sampler
            or sampler.compute_nans
            or sampler.return_sampling_mask
            or sampler.trace_replay_state is not None
            or sampler.sampling_states.temperature.np[rows].any()
            or sampler.needs_logits_processing[rows].any()
            or sampler.get_logprobs_dims(rows) is not None
        )
        lengths = batch.seq_lens
        return None if does_more else (lengths.new_ones(len(rows)), lengths.new_zeros(len(rows)))


def _goes_on(last: Any, state: Any) -> bool:
    """A request that is new, resumed or given more input starts with a prefill."""
    return (
        not (last.has_prefill or state.has_prefill)
        and last.req_ids == state.req_ids
        and np.array_equal(last.idx_mapping_np, state.idx_mapping_np)
    )


def _needs_building(group: Any) -> bool:
    """Recurrent layers do, and so does a page table that vLLM rewrites for smaller pages."""
    return not isinstance(group.kv_cache_spec, AttentionSpec) or group.kernel_block_size is not None
