"""Linear layers, with the norm before them and the gate or the addition after."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from ...kernels import Gate, unpack
from ...kernels.step import (
    PLAIN,
    Branch,
    Norm,
    Part,
    add,
    add_projection,
    can_fuse,
    folds,
    multiply,
    normalized,
    prepare,
    project,
)
from .flow import Flow, Op, add_through, rms_norm, widened


class Linear(NamedTuple):
    """A layer. Without a `part` it does more than a kernel can, and runs by its `forward`."""

    forward: Callable[[Tensor], Tensor]
    part: Part | None = None
    transform: Tensor | None = None  # of its input, in blocks

    def reference(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        if self.part is None:
            return widened(self.forward(x.to(dtype)))
        update: Tensor | float = 0.0
        if adapter := self.part.adapter:
            update = adapter.scaling * x @ adapter.down.to(x.dtype).T @ adapter.up.to(x.dtype).T
        if self.transform is not None:
            size = self.transform.shape[-1]
            x = (x.unflatten(1, (-1, 1, size)) @ self.transform.to(x.dtype)).flatten(1) / size**0.5
        return linear(x, *dense(self.part, x.dtype)) + update


def dense(part: Part, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    weight, bias = part.weight, part.bias
    weight = weight.to(dtype) if isinstance(weight, Tensor) else unpack(weight).dequantize(dtype)
    return weight, None if bias is None else bias.to(dtype)


class _Product(Op):
    """Layers that share their input, and a launch if they can. Their weights are not joined."""

    def __init__(
        self, layers: tuple[Linear, ...], dtype: torch.dtype, gate: Gate | None = None
    ) -> None:
        self._layers, self._dtype, self._transform = layers, dtype, layers[0].transform
        self._parts = [layer.part for layer in layers if layer.part]
        self._are_alike = len(self._parts) == len(layers) and all(map(self._is_shared, layers))
        self._gate = gate
        if gate and len(layers) == 1:
            self._parts = [part._replace(half=half) for part in self._parts for half in (0, 1)]
        self.apart = [] if self._is_fused(1) else [layers[0].forward]

    def bytes_read(self, tokens: int) -> float:
        return sum(layer.part.data.nbytes for layer in self._layers if layer.part)

    def _is_shared(self, layer: Linear) -> bool:
        ours, theirs = self._transform, layer.transform
        return ours is theirs or (ours is not None and theirs is not None and ours.equal(theirs))

    def _is_fused(self, tokens: int) -> bool:
        return self._are_alike and can_fuse(self._parts, tokens, self._dtype, self._gate)

    def _one_by_one(self, x: Tensor) -> list[Tensor]:
        return [layer.forward(x).to(self._dtype).contiguous() for layer in self._layers]


class Project(_Product):
    """x = the layers' results for the normalized stream: side by side, or through a gate.

    That joins two layers, or the two halves of one. `squared_relu` is for a single layer.
    """

    norm: Norm

    def __init__(
        self, norm: Norm, *layers: Linear, gate: Gate | None = None, squared_relu: bool = False
    ) -> None:
        super().__init__(layers, norm.weight.dtype, gate)
        self.norm, self._squared_relu = norm, squared_relu

    def follow_experts(self) -> None:
        self._parts = [part._replace(after_experts=True) for part in self._parts]

    def reference(self, flow: Flow) -> None:
        x = rms_norm(flow.hidden, self.norm)
        flow.x = self._join([each.reference(x, self._dtype) for each in self._layers])
        if self._squared_relu:
            flow.x = flow.x.relu().square()

    def launch(self, flow: Flow) -> None:
        if self._is_fused(len(flow.hidden)):
            flow.x = project(flow.stream, self._parts, self._gate, self._transform)
        else:
            flow.x = self._join(self._one_by_one(normalized(flow.stream)))
        if self._squared_relu:
            flow.x.relu_().square_()

    def compile(self, tokens: int, is_folded: bool) -> None:
        if self._is_fused(tokens):
            epsilon = self.norm.epsilon if is_folded and folds(self._dtype, tokens) else None
            prepare(self._parts, tokens, self._dtype, self._transform, self._gate, epsilon)

    def _join(self, results: list[Tensor]) -> Tensor:
        if self._gate:
            gate, up = results if len(results) == 2 else results[0].chunk(2, 1)
            joined = silu(gate) * up if self._gate == Gate() else self._gate.join(gate, up)
            return joined.to(self._dtype)
        return (torch.cat(results, 1) if len(results) > 1 else results[0]).to(self._dtype)


class Multiply(_Product):
    """x = layer(x)."""

    def __init__(self, layer: Linear, dtype: torch.dtype) -> None:
        super().__init__((layer,), dtype)

    def reference(self, flow: Flow) -> None:
        flow.x = self._layers[0].reference(widened(flow.x), self._dtype).to(self._dtype)

    def launch(self, flow: Flow) -> None:
        if self._is_fused(len(flow.x)):
            flow.x = multiply(flow.x, self._parts[0], self._transform)
        else:
            (flow.x,) = self._one_by_one(flow.x)


class AddProjection(_Product):
    """hidden += layer(x), through the branch."""

    def __init__(self, layer: Linear, dtype: torch.dtype, branch: Branch = PLAIN) -> None:
        super().__init__((layer,), dtype)
        self._branch = branch

    def reference(self, flow: Flow) -> None:
        y = self._layers[0].reference(widened(flow.x), self._dtype)
        add_through(self._branch, flow.hidden, y)

    def launch(self, flow: Flow) -> None:
        hidden, x, norm = flow.hidden, flow.x, flow.next_norm
        if self._is_fused(len(x)):
            flow.stream = add_projection(
                hidden, x, self._parts[0], norm, self._transform, self._branch
            )
        else:
            flow.stream = add(hidden, self._one_by_one(x)[0], norm, self._branch)

    def compile(self, tokens: int, is_folded: bool) -> None:
        if self._is_fused(tokens):
            adds = is_folded and folds(self._dtype, tokens)
            prepare(self._parts, tokens, self._dtype, self._transform, adds=adds)
