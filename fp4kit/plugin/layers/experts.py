"""A mixture of experts over packed FP4 weights."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from ... import kernels
from ...formats import QuantizedTensor
from ...kernels.experts import rounded_grouped_linear
from ...kernels.routing import Routing
from ...quantize import quantize_tensor
from ...quantize.grid import one_warning
from . import dense_experts
from .packed import PackedModule
from .surgery import hollow_copy


class ExpertStack(PackedModule):
    """One projection of all the experts, [E * N, K], each with its own global scale.

    In the first projection gate and up rows alternate, and keep their own global scales too.
    """

    def before(self, x: Tensor) -> Tensor:
        return x if self.input_transform is None else self.input_transform(x)

    def multiply(
        self, x: Tensor, weight: kernels.PackedWeight, routing: Routing, gate: kernels.Gate | None
    ) -> Tensor:
        bias = self._parameters["bias"]
        if self.activations != "fp4":
            return kernels.grouped_linear(x, weight, bias, routing, gate, self.activations == "fp8")
        scales = self.input_scale
        # Gate and up read one rounded input, so the larger scale serves both.
        if scales is not None:
            scales = scales.view(routing.experts, -1).amax(1)
        return rounded_grouped_linear(x, weight, bias, routing, gate, scales)


class FP4Experts(nn.Module):
    """Takes the place of one of transformers' fused experts modules.

    Args:
        dense: the module to imitate. Its weights are not kept, and may be on the meta device.
        up: the gate and up projections, or up alone if the experts have no gate.
    """

    blueprint: nn.Module

    def __init__(self, dense: nn.Module, up: ExpertStack, down: ExpertStack) -> None:
        super().__init__()
        self.num_experts = dense_experts.projection_shape(dense, "down_proj")[0]
        self.up, self.down = up, down
        up.matrices = self.num_experts * (2 if dense.has_gate else 1)
        down.matrices = self.num_experts
        self._gate = dense_experts.fusable_gate(dense)
        # Not a child: it only lends its activation function and its conventions.
        self.__dict__["blueprint"] = hollow_copy(dense)

    @classmethod
    @one_warning()
    def from_dense(
        cls, dense: nn.Module, format: str, method: str = "search", activations: str | None = None
    ) -> "FP4Experts":
        """Quantize fused experts, one at a time. They are left as they are."""
        stacks = []
        for name in dense_experts.projection_names(dense):
            weights, bias = getattr(dense, name), getattr(dense, f"{name}_bias", None)
            matrices = (dense_experts.to_our_order(dense, name, each) for each in weights.detach())
            quantized = (quantize_tensor(matrix, format, method) for matrix in matrices)
            weight = stack_experts(quantized, len(weights))
            stacks.append(ExpertStack(weight, stack_biases(dense, name, bias), weights.dtype))
        experts = cls(dense, *stacks).train(dense.training)
        experts.activations = activations
        return experts

    @property
    def activations(self) -> str | None:
        """With "fp4", rounds the input of both projections to their weights' format."""
        return self.up.activations

    @activations.setter
    def activations(self, mode: str | None) -> None:
        self.up.activations = self.down.activations = mode

    @property
    def format(self) -> str:
        return " and ".join(dict.fromkeys(s.packed_weight().format for s in (self.up, self.down)))

    def stacks(self) -> dict[str, ExpertStack]:
        """By the name of the dense parameter that each stands for."""
        names = dense_experts.projection_names(self.blueprint)
        return dict(zip(names, (self.up, self.down), strict=True))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """[tokens, width], with each token's experts and their weights, [tokens, top k]."""
        if hidden_states.shape[0] == 0:
            return hidden_states.clone()
        up, down = self.up, self.down
        first, second = up.packed_weight(), down.packed_weight()
        x, routing = kernels.route(up.before(hidden_states), top_k_index, first, self.num_experts)
        if self._gate and up.output_transform is None:
            x = up.multiply(x, first, routing, self._gate)
        else:
            x = up.multiply(x, first, routing, None)
            if up.output_transform is not None:
                x = up.output_transform(x, 2 if self.blueprint.has_gate else 1)
            x = dense_experts.activate(self.blueprint, x)
        y = down.multiply(down.before(x), second, routing, None)
        y = kernels.combine(y, routing, top_k_weights, second)
        return y if down.output_transform is None else down.output_transform(y)

    def extra_repr(self) -> str:
        mode = f", activations={self.activations}" * bool(self.activations)
        return f"num_experts={self.num_experts}, format={self.format}{mode}"


def stack_experts(
    parts: Iterable[QuantizedTensor], experts: int, ways: int = 1, pinned: bool = False
) -> QuantizedTensor:
    """Weights of one shape, one under the other. Each run of `ways` has its rows alternate."""
    for index, part in enumerate(parts):
        if index == 0:
            shape = (experts, part.shape[0], ways)
            codes = part.codes.new_empty((*shape, part.codes.shape[1]), pin_memory=pinned)
            scales = part.scales.new_empty((*shape, part.scales.shape[1]), pin_memory=pinned)
            multipliers = codes.new_empty((*shape, 1), dtype=torch.float32)
        place = (index // ways, slice(None), index % ways)
        codes[place], scales[place] = part.codes, part.scales
        if part.global_scale is not None:
            multipliers[place] = part.global_scale
    global_scale = None if part.global_scale is None else multipliers.flatten(0, 2)
    return type(part)(codes.flatten(0, 2), scales.flatten(0, 2), global_scale)


def unstack_experts(
    stacked: QuantizedTensor, experts: int, ways: int = 1
) -> Iterator[QuantizedTensor]:
    height = stacked.shape[0] // experts
    for start in range(0, stacked.shape[0], height):
        for way in range(ways):
            yield stacked.rows(slice(start + way, start + height, ways)).with_one_global_scale()


def stack_biases(dense: nn.Module, name: str, bias: Tensor | None) -> Tensor | None:
    if bias is None:
        return None
    return torch.cat([dense_experts.to_our_order(dense, name, each) for each in bias.detach()])
