"""Ops that start the residual stream, or add any module's result to it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...kernels.step import PLAIN, Branch, Norm, add, normalized
from .flow import Flow, Op, add_through, rms_norm


class Embed(Op):
    """`layer_inputs` makes the flow's from the ids and their embeddings. It then needs ids."""

    def __init__(
        self,
        embedding: Callable[[Tensor], Tensor],
        dtype: torch.dtype,
        factor: float = 1.0,
        layer_inputs: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> None:
        self.layer_inputs = layer_inputs
        self._embedding, self._dtype, self._factor = embedding, dtype, factor

    def reference(self, flow: Flow) -> None:
        tokens = flow.batch.tokens
        hidden = tokens.clone() if tokens.ndim == 2 else self._look_up(tokens)
        hidden = hidden if self._factor == 1 else hidden * self._factor
        flow.hidden = hidden.to(self._dtype).contiguous()
        if self.layer_inputs:
            flow.layer_inputs = self.layer_inputs(tokens, flow.hidden)

    def launch(self, flow: Flow) -> None:
        self.reference(flow)
        flow.stream = add(flow.hidden, None, flow.next_norm)

    def _look_up(self, ids: Tensor) -> Tensor:
        """torch fetches up to 16 rows one after another, and more side by side."""
        return self._embedding(ids.repeat(3) if 8 <= len(ids) <= 16 else ids)[: len(ids)]


class GateLayerInput(Op):
    """x = activation(x) times a layer's own embedding of the tokens."""

    def __init__(self, layer: int, activation: Callable[[Tensor], Tensor]) -> None:
        self._layer, self._activation = layer, activation

    def reference(self, flow: Flow) -> None:
        flow.x = self._activation(flow.x) * flow.layer_inputs[:, self._layer]

    launch = reference


class AddModule(Op):
    """A module that treats each token by itself, by its own forward."""

    norm: Norm

    def __init__(self, norm: Norm, module: Callable[[Tensor], Any], branch: Branch = PLAIN) -> None:
        self.norm, self._module, self._branch, self.apart = norm, module, branch, [module]

    def reference(self, flow: Flow) -> None:
        x = rms_norm(flow.hidden, self.norm).to(flow.hidden.dtype)
        add_through(self._branch, flow.hidden, self._call(x))

    def launch(self, flow: Flow) -> None:
        y = self._call(normalized(flow.stream))
        flow.stream = add(flow.hidden, y, flow.next_norm, self._branch)

    def _call(self, x: Tensor) -> Tensor:
        y = self._module(x[:, None])
        return (y[0] if isinstance(y, tuple) else y).to(x.dtype).reshape(x.shape).contiguous()
