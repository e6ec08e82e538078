"""CUDA graphs for the steps that read prompts."""

from typing import Any

from vllm.config import CUDAGraphMode

from ...kernels.cuda.heuristics import bucket

_MOST_TOKENS = 2048  # beyond which the GPU's work hides the launches from Python
_SIZE_SETTINGS = (
    "cudagraph_capture_sizes",
    "max_cudagraph_capture_size",
    "prefill_cudagraph_capture_token_sizes",
    "max_prefill_cudagraph_capture_tokens",
    "decode_cudagraph_capture_request_sizes",
    "max_decode_cudagraph_capture_requests",
)


def has_sizes(compilation: Any) -> bool:
    """vLLM also resolves configs that it has resolved before, and those have them all."""
    return any(getattr(compilation, name) is not None for name in _SIZE_SETTINGS)


def add_prompt_sizes(config: Any) -> None:
    """One for each of our GEMMs' buckets beyond vLLM's own sizes, so the padding stays in one."""
    compilation, scheduler = config.compilation_config, config.scheduler_config
    if compilation.cudagraph_mode.mixed_mode() != CUDAGraphMode.PIECEWISE:
        return
    if not (theirs := compilation.prefill_cudagraph_capture_token_sizes):
        return
    possible = scheduler.max_num_seqs * config.model_config.max_model_len
    most = min(_MOST_TOKENS, scheduler.max_num_batched_tokens, possible)
    ours = {min(bucket(count + 1), most) for count in range(max(theirs), most)}
    prompts, every = sorted({*theirs, *ours}), sorted({*compilation.cudagraph_capture_sizes, *ours})
    compilation.prefill_cudagraph_capture_token_sizes = prompts
    compilation.max_prefill_cudagraph_capture_tokens = prompts[-1]
    compilation.cudagraph_capture_sizes, compilation.max_cudagraph_capture_size = every, every[-1]


def free_prompt_splits(runner: Any) -> None:
    """Lets FlashAttention choose its split-KV for a prompt, as it does outside any graph.

    Up to the largest capture size vLLM fixes 32 splits, which a whole graph needs. A piecewise one
    does not, and for 2048 tokens in 32 heads of 128 their partial results would take 1 GiB.
    """
    config, compilation = runner.vllm_config, runner.compilation_config
    if compilation.cudagraph_mode != CUDAGraphMode.FULL_AND_PIECEWISE:
        return
    most = compilation.max_decode_cudagraph_capture_requests * config.uniform_decode_query_len
    for group in (group for groups in runner.attn_groups for group in groups):
        if group.backend.get_name() == "FLASH_ATTN":
            for builder in group.metadata_builders:
                builder.max_cudagraph_size = min(builder.max_cudagraph_size, most)
