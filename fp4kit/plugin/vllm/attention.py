"""Attention over vLLM's cache: by our kernel in a decode step's graph, and else by vLLM's layer."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger
from vllm.model_executor.layers.attention.attention import get_attention_context

from ...kernels.step import Attention, Pool, attend_pooled, prepare_pooled, rotate_heads
from ...runtime.ops import Attend, Flow
from ...runtime.ops.attention import rotated
from ...runtime.ops.flow import rms_norm, widened

_logger = init_logger("vllm.fp4kit")


class AttendInEngine(Attend):
    """vLLM's layer finds the batch in its forward context, and ends a piece of a piecewise graph.

    Args:
        is_watched: whether a KV connector must see each call of vLLM's layer.
    """

    def __init__(self, heads: Attention, layer: Any, is_watched: bool) -> None:
        super().__init__(heads, layer.sliding_window)
        self._layer, self._is_watched = layer, is_watched

    def launch(self, flow: Flow) -> None:
        heads, positions = self.heads, flow.batch.positions
        qkv, pool = heads.split(flow.x), self.decoding_pool(len(positions), flow.x.dtype)
        mode = get_forward_context().cudagraph_runtime_mode
        if pool and mode == CUDAGraphMode.FULL:
            flow.batch = flow.batch._replace(lengths=pool.lengths)  # which size the arrivals
            flow.x = attend_pooled(qkv, heads, positions, pool, flow.arrivals)
            return
        if pool and mode == CUDAGraphMode.NONE:  # vLLM rehearses each graph before its capture
            prepare_pooled(heads, pool)
        rotate_heads(qkv, heads, positions)
        flow.x = self._through_layer(*qkv)

    def reference(self, flow: Flow) -> None:
        heads, (queries, keys, values) = self.heads, self.heads.split(flow.x)
        by_head = queries.unflatten(1, (heads.query_heads, -1))[..., : heads.size]
        keys_by_head = keys.unflatten(1, (-1, heads.size))
        for x, norm in ((by_head, heads.query_norm), (keys_by_head, heads.key_norm)):
            y = rms_norm(x, norm) if norm else widened(x)
            x.copy_(rotated(y, heads.rope, flow.batch.positions) if heads.rope else y)
        flow.x = self._through_layer(queries, keys, values)

    def decoding_pool(self, tokens: int, dtype: torch.dtype) -> Pool | None:
        """vLLM's cache, if each sequence brings one token and our kernel can take it from here."""
        batch, layer, data, slots = get_attention_context(self._layer.layer_name)
        if batch is None or slots is None:  # vLLM only measures its memory
            return None
        if self._is_watched:
            reason = "a KV connector is on"
        elif (backend := layer.attn_backend.get_name()) != "FLASH_ATTN":
            reason = f"the cache is that of {backend}, not of FLASH_ATTN"
        else:
            pool = Pool(data, batch.block_table, batch.seq_lens, slots, self.window)
            if pool.suits(self.heads, dtype):
                return pool if batch.max_query_len == 1 and len(pool.lengths) == tokens else None
            reason = f"the cache is {list(data.shape[1:])} of {data.dtype} a page"
        _logger.warning_once("The fused step decodes with vLLM's attention, because %s", reason)
        return None

    def _through_layer(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if not self.heads.is_gated:
            return self._layer(queries, keys, values)
        queries, gates = queries.unflatten(1, (-1, 2, self.heads.size)).unbind(2)
        results = self._layer(queries.flatten(1).contiguous(), keys, values)
        return (results.view(gates.shape) * gates.sigmoid()).flatten(1)
