"""A model on the CPU, built and filled by vLLM's own loader, without its engine.

The wheel has no attention kernel for a CPU, so torch's stands in. All else is vLLM's.
"""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn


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
def loaded(folder, dtype="float32", **settings):
    """The model, and its VllmConfig. Runs on every rank of a group."""
    from vllm import config, distributed, plugins
    from vllm.model_executor.model_loader import get_model
    from vllm.model_executor.models.transformers import base

    plugins.load_general_plugins()
    rank, ranks = dist.get_rank(), dist.get_world_size()
    whole = config.VllmConfig(
        model_config=config.ModelConfig(str(folder), dtype=dtype, skip_tokenizer_init=True),
        device_config=config.DeviceConfig("cpu"),
        parallel_config=config.ParallelConfig(
            tensor_parallel_size=ranks, distributed_executor_backend="mp"
        ),
        **{"compilation_config": config.CompilationConfig(mode=0, custom_ops=["none"])} | settings,
    )
    with config.set_current_vllm_config(whole), torch.no_grad():
        if not distributed.model_parallel_is_initialized():
            distributed.init_distributed_environment(ranks, rank, local_rank=rank, backend="gloo")
            distributed.initialize_model_parallel(ranks)
        with mock.patch.object(base, "Attention", Attention):
            model = get_model(vllm_config=whole)
        yield model, whole


def logits(model, ids):
    positions = torch.arange(ids.shape[1])
    return torch.stack([model.compute_logits(model(row, positions)) for row in ids])
