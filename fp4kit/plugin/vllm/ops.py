"""The ops at which our step meets vLLM: its attention layer with its cache, and its head."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm import _custom_ops
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from ...kernels.step import Attention, Norm, Rope, normalized
from ...runtime.ops import Attend, Flow, Head, Linear
from ...runtime.ops.flow import rms_norm

NORMED_HEAD_SIZES = (64, 128, 256)  # of vLLM's kernel for the heads' norms and rope together


def rope_table(rope: Rope, length: int) -> Tensor:
    """As vLLM's kernels read it: each position's cosines, then its sines, in float32."""
    positions = torch.arange(length, dtype=torch.float32, device=rope.frequencies.device)
    angles = positions[:, None] * rope.frequencies
    return torch.cat([angles.cos(), angles.sin()], 1) * rope.scaling


class AttendInEngine(Attend):
    """One launch for the heads' norms and rope, then vLLM's write to the cache and its attention.

    vLLM's layer finds the batch in its forward context. It also ends a piece of a piecewise graph.
    """

    def __init__(self, heads: Attention, layer: Any, table: Tensor | None) -> None:
        super().__init__(heads, layer.sliding_window)
        self._layer, self._table = layer, table
        self._counts = (heads.query_heads, heads.kv_heads, heads.kv_heads)
        self._widths = [count * heads.size for count in self._counts]

    def launch(self, flow: Flow) -> None:
        heads, positions = self.heads, flow.batch.positions
        queries, keys, values = flow.x.split(self._widths, 1)
        if heads.query_norm and heads.key_norm:
            norms = (heads.query_norm.epsilon, _factors(heads.query_norm), _factors(heads.key_norm))
            _custom_ops.fused_qk_norm_rope(
                flow.x, *self._counts, heads.size, *norms, self._table, True, positions
            )
        elif self._table is not None:
            _custom_ops.rotary_embedding(positions, queries, keys, heads.size, self._table, True)
        flow.x = self._layer(queries, keys, values)

    def reference(self, flow: Flow) -> None:
        heads, table, dtype = self.heads, self._table, flow.x.dtype
        queries, keys, values = flow.x.split(self._widths, 1)
        if heads.query_norm and heads.key_norm:
            queries, keys = (
                rms_norm(x.unflatten(1, (-1, heads.size)), norm).flatten(1)
                for x, norm in ((queries, heads.query_norm), (keys, heads.key_norm))
            )
        if table is not None:
            operands = (queries.float(), keys.float(), heads.size, table.shape[1], table, True)
            queries, keys = RotaryEmbedding.forward_static(flow.batch.positions, *operands)
        flow.x = self._layer(queries.to(dtype), keys.to(dtype), values)


class LastNorm(Head):
    """x = every token's normalized stream. vLLM picks the tokens and applies the head itself."""

    def __init__(self, norm: Norm) -> None:
        super().__init__(norm, Linear(nn.Identity()))
        self.apart = []

    def launch(self, flow: Flow) -> None:
        flow.x = normalized(flow.stream)

    def reference(self, flow: Flow) -> None:
        flow.x = rms_norm(flow.hidden, self.norm).to(flow.hidden.dtype)


def _factors(norm: Norm) -> Tensor:
    """Added at each launch, because vLLM may load new weights in place."""
    return norm.weight + norm.offset if norm.offset else norm.weight
