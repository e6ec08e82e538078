"""Attention over the paged cache."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from ...kernels.step import (
    HEAD_SIZES,
    PAGE_TOKENS,
    Attention,
    Norm,
    Rope,
    attend,
    attend_prompt,
    normalize,
)
from ..cache import Place
from .flow import Flow, Op, rms_norm, unit_rms, widened


class Attend(Op):
    """From x = queries, keys and values to x = the heads' results. It adds to the cache.

    Args:
        window: the keys in sight, the token's own included. The caller turns it into `starts`.
        source: an earlier op whose keys, values and cache it shares. x then holds queries alone,
            and `heads` has that op's rope and key norm.
        spanning_norms: one over all query heads together, and one over all key heads.

    Attributes:
        place: given by the step, unless it has a source.
    """

    place: Place

    def __init__(
        self,
        heads: Attention,
        window: int | None = None,
        source: "Attend | None" = None,
        spanning_norms: tuple[Norm, Norm] | None = None,
    ) -> None:
        self.heads, self.window, self.source = heads, window, source
        self._spanning_norms, self._lends = spanning_norms, False
        if source:
            source._lends = True

    def obstacle(self) -> str | None:
        if self.heads.size not in HEAD_SIZES:
            return "the head size is neither a multiple of 16 up to 256, nor 512"
        return None

    def launch(self, flow: Flow) -> None:
        queries, keys, values = self._inputs(flow)
        if self._spanning_norms:
            queries, keys = map(normalize, (queries, keys), self._spanning_norms)
        group, layer = (self.source or self).place
        operands = ((queries, keys, values), self.heads, flow.batch.sequences(group), layer)
        if flow.batch.is_step:
            flow.x = attend(*operands, flow.arrivals, flow.batch.has_short_cache)
        else:
            flow.x = attend_prompt(*operands)

    def reference(self, flow: Flow) -> None:
        heads, dtype, positions = self.heads, flow.x.dtype, flow.batch.positions
        inputs = list(map(widened, self._inputs(flow)))
        if self._spanning_norms:
            inputs[:2] = (
                widened(rms_norm(x, norm).to(dtype))
                for x, norm in zip(inputs, self._spanning_norms, strict=False)
            )
        queries, keys, values = (each.unflatten(1, (-1, heads.size)) for each in inputs)
        if heads.is_gated:
            queries, gates = queries[:, 0::2], queries[:, 1::2]
        if heads.query_norm and heads.key_norm:
            queries, keys = rms_norm(queries, heads.query_norm), rms_norm(keys, heads.key_norm)
        if heads.value_epsilon is not None:
            values = unit_rms(values, heads.value_epsilon)
        if heads.rope:
            queries, keys = (rotated(each, heads.rope, positions) for each in (queries, keys))
        results = self._attend(flow, queries, torch.stack([keys, values], 2).to(dtype))
        flow.x = (results * gates.sigmoid() if heads.is_gated else results).flatten(1).to(dtype)

    def _inputs(self, flow: Flow) -> tuple[Tensor, Tensor, Tensor]:
        if self.source:
            return flow.x, *flow.lent[self.source]
        queries, keys, values = self.heads.split(flow.x)
        if self._lends:
            flow.lent[self] = keys, values
        return queries, keys, values

    def _attend(self, flow: Flow, queries: Tensor, entries: Tensor) -> Tensor:
        """Stores the new tokens' `entries`, [tokens, kv heads, planes, size], and attends."""
        place = (self.source or self).place
        at, results = flow.batch.sequences(place.group), torch.zeros_like(queries)
        for sequence, (first, end) in enumerate(pairwise(at.offsets.tolist())):
            if first == end:
                continue
            indices, new = np.arange(int(at.starts[first]), int(at.lengths[sequence])), end - first
            addresses = at.pages[:, sequence].cpu().numpy()[indices // PAGE_TOKENS]
            flow.cache.write(place, addresses[-new:], indices[-new:], entries[first:end])
            seen = widened(flow.cache.read(place, addresses, indices))
            index = torch.from_numpy(indices).to(seen.device)
            in_sight = (index >= at.starts[first:end, None]) & (index <= index[-new:, None])
            if at.ancestors is not None:
                bits = at.ancestors[first:end, None] >> torch.arange(new, device=seen.device)
                in_sight[:, -new:] &= (bits & 1).bool()
            results[first:end] = self._softmax(queries[first:end], seen, in_sight)
        return results

    def _softmax(self, queries: Tensor, seen: Tensor, in_sight: Tensor) -> Tensor:
        seen = seen.repeat_interleave(self.heads.group, 1)
        keys, values = seen[:, :, 0], seen[:, :, -1]
        scores = torch.einsum("qhd,khd->hqk", queries, keys) * self.heads.scaling
        if cap := self.heads.cap:
            scores = cap * (scores / cap).tanh()
        scores = scores.where(in_sight, -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if self.heads.sinks is not None:
            total = total.logaddexp(self.heads.sinks.to(total.dtype)[:, None, None])
        return torch.einsum("hqk,khd->qhd", (scores - total).exp(), values)


def rotated(x: Tensor, rope: Rope, positions: Tensor) -> Tensor:
    """[tokens, heads, size]."""
    angles = (positions[:, None, None].float() * rope.frequencies).to(x.dtype)
    pairs = len(rope.frequencies)
    low, high, rest = x.tensor_split([pairs, 2 * pairs], -1)
    turned = torch.complex(low, high) * (1j * angles).exp() * rope.scaling
    return torch.cat([turned.real, turned.imag, rest], -1)
