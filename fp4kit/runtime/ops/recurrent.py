"""Mixers that keep a state instead of keys: the gated delta rule, and Mamba-2."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from ...kernels.step import Columns, Recurrence, recur
from .flow import Flow, Op, unit_rms, widened

_UNIT_EPSILON = 1e-6  # under the root, where the delta rule scales queries and keys to length 1


class Recur(Op):
    """From x = the mixer's inputs to x = its result, after the gated norm.

    Attributes:
        offset: of its part of a sequence's state, given by the step.
    """

    offset: int

    def __init__(self, rule: Recurrence) -> None:
        self.rule = rule

    def obstacle(self) -> str | None:
        if self.rule.has_kernels:
            return None
        return "its recurrent layers have sizes that the kernels do not take"

    def state_in(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """Views of a cache's state.

        They are the matrices, [sequences, value heads, value size, key size], and the last inputs
        of the convolution, [sequences, channels, taps].
        """
        rule = self.rule
        shape = torch.Size([rule.value_heads, rule.value_size, rule.key_size])
        sizes = [shape.numel(), rule.filters.numel()]
        matrices, tails = state[:, self.offset : self.offset + sum(sizes)].split(sizes, 1)
        return matrices.unflatten(1, shape), tails.unflatten(1, rule.filters.shape)

    def launch(self, flow: Flow) -> None:
        self._note_input(flow)
        flow.x = recur(flow.x, self.rule, flow.batch.offsets, flow.batch.slots, self.offset)

    def reference(self, flow: Flow) -> None:
        self._note_input(flow)
        cache, x, rule = flow.cache, widened(flow.x), self.rule
        assert cache.next_state is not None
        matrices, tails = self.state_in(cache.next_state)
        for index, part in enumerate((matrices, tails)):
            part[:] = 0 if cache.state is None else self.state_in(cache.state)[index]
        y = x.new_zeros(len(x), rule.value_heads, rule.value_size)
        for sequence, (first, end) in enumerate(pairwise(flow.batch.offsets.tolist())):
            if first < end:
                y[first:end] = self._scan(x[first:end], matrices[sequence], tails[sequence])
        flow.x = self._gated_norm(widened(y.to(flow.x.dtype)), x).flatten(1).to(flow.x.dtype)

    def _note_input(self, flow: Flow) -> None:
        if flow.batch.ancestors is not None:  # it will run again, on the tokens that were accepted
            flow.mixed[self] = flow.x

    def _scan(self, x: Tensor, matrices: Tensor, tail: Tensor) -> Tensor:
        """One sequence. It brings `matrices` and `tail` up to date."""
        rule, inputs = self.rule, self.rule.inputs
        queries, keys, values = self._convolve(x, tail)
        steps = softplus(self._take(x, inputs.steps, rule.group) + rule.step_bias)
        steps = steps.clamp(*rule.step_limits)
        decays = (-steps * widened(rule.log_rates).exp()).exp()
        strengths = steps
        if inputs.strengths:
            strengths = self._take(x, inputs.strengths, rule.group).sigmoid()
            queries, keys = (
                each * (each.square().sum(2, keepdim=True) + _UNIT_EPSILON).rsqrt()
                for each in (queries, keys)
            )
            queries = queries * rule.key_size**-0.5
        state, results = matrices.to(x.dtype), []
        for query, key, value, decay, strength in zip(
            queries, keys, values, decays, strengths, strict=True
        ):
            state = state * decay[:, None, None]
            if inputs.strengths:  # the delta rule writes only what the state lacks
                value = value - (state * key[:, None]).sum(2)
            state = state + (strength[:, None] * value)[:, :, None] * key[:, None]
            results.append((state * query[:, None]).sum(2))
        matrices.copy_(state)
        return torch.stack(results) + (0 if rule.skips is None else rule.skips[:, None] * values)

    def _convolve(self, x: Tensor, tail: Tensor) -> list[Tensor]:
        """Queries, keys and values, each [tokens, value heads, size]."""
        rule = self.rule
        sizes = (rule.key_size, rule.key_size, rule.group * rule.value_size)
        spans = [
            slice(first, first + rule.key_heads * size)
            for first, size in zip(rule.channels, sizes, strict=True)
        ]
        new = x.new_empty(len(x), len(tail))
        for span, columns, size in zip(spans, rule.inputs[:3], sizes, strict=True):
            new[:, span] = self._take(x, columns, size)
        windows = torch.cat([tail.T.to(x.dtype), new]).unfold(0, tail.shape[1], 1)[1:]
        tail.copy_(windows[-1])
        mixed = (windows * rule.filters).sum(2)
        mixed = silu(mixed if rule.filter_bias is None else mixed + rule.filter_bias)
        *shared, values = (mixed[:, span].unflatten(1, (rule.key_heads, -1)) for span in spans)
        values = values.reshape(len(x), rule.value_heads, -1)
        return [*(each.repeat_interleave(rule.group, 1) for each in shared), values]

    def _gated_norm(self, y: Tensor, x: Tensor) -> Tensor:
        rule = self.rule
        gates = silu(self._take(x, rule.inputs.gates, rule.group * rule.value_size)).view_as(y)
        if rule.inputs.strengths:
            return unit_rms(y, rule.epsilon) * rule.norm_weight * gates
        groups = (y * gates).view(len(y), rule.key_heads, -1)
        return unit_rms(groups, rule.epsilon).flatten(1) * rule.norm_weight

    def _take(self, x: Tensor, columns: Columns, size: int) -> Tensor:
        """[tokens, key heads * size]."""
        heads = x[:, columns.first :].unfold(1, size, columns.stride)
        return heads[:, : self.rule.key_heads].flatten(1)
