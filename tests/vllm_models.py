"""A model on the CPU, built and filled by vLLM's own loader, without its engine.

With no engine there is no cache, so torch's attention stands in. All else is vLLM's.
"""

import contextlib
import os
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from vllm_engines import import_vllm


class Attention(nn.Module):
    """Causal, over one sequence."""

    def __init__(self, head_size, scale, **_):
        super().__init__()
        self.head_size, self.scale = head_size, scale

    def forward(self, *qkv):
        heads = (each.unflatten(-1, (-1, self.head_size)).transpose(0, 1)[None] for each in qkv)
        mixed = nn.functional.scaled_dot_product_attention(
            *heads, is_causal=True, scale=self.scale, enable_gqa=True
        )
        return mixed[0].transpose(0, 1).flatten(1)


@contextlib.contextmanager
def configured(folder, dtype="float32", parallel=None, **settings):
    """The VllmConfig, made current. Runs on every rank of a group."""
    import_vllm()
    from vllm import config, distributed

    rank, ranks = dist.get_rank(), dist.get_world_size()
    asked_mode = getattr(settings.get("compilation_config"), "mode", None)
    whole = config.VllmConfig(
        model_config=config.ModelConfig(str(folder), dtype=dtype, skip_tokenizer_init=True),
        device_config=config.DeviceConfig("cpu"),
        parallel_config=config.ParallelConfig(
            tensor_parallel_size=ranks, distributed_executor_backend="mp", **parallel or {}
        ),
        **{"compilation_config": config.CompilationConfig(mode=0, custom_ops=["none"])} | settings,
    )
    # The CPU platform puts plain Dynamo in its compiler's place. Inductor's passes need CUDA.
    if asked_mode:
        whole.compilation_config.mode, whole.compilation_config.backend = asked_mode, "eager"
    with config.set_current_vllm_config(whole), torch.no_grad():
        distributed.init_distributed_environment(ranks, rank, local_rank=rank, backend="gloo")
        distributed.initialize_model_parallel(ranks)
        try:
            yield whole
        finally:
            distributed.destroy_model_parallel()


@contextlib.contextmanager
def loaded(folder, dtype="float32", **settings):
    """The model, and its VllmConfig."""
    with configured(folder, dtype, **settings) as whole:
        from vllm.model_executor.layers.quantization.compressed_tensors.transform import module
        from vllm.model_executor.model_loader import get_model
        from vllm.model_executor.models.transformers import base

        module.HadamardTransform.cpu_linear = staticmethod(nn.functional.linear)  # which it lacks
        with (
            mock.patch.object(base, "Attention", Attention),
            mock.patch.dict(os.environ, FP4KIT_VLLM_STEP="0"),  # which needs vLLM's attention
        ):
            model = get_model(vllm_config=whole)
        yield model, whole


def logits(model, ids):
    positions = torch.arange(ids.shape[1])
    return torch.stack([model.compute_logits(model(row, positions)) for row in ids])
