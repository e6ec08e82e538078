"""Runs one product: it rounds or pads the input, and hands the operands to what multiplies them."""

from typing import Protocol

from torch import Tensor

from ...formats import get_format
from ..backend import Mode, PackedWeight
from ..memory import is_settled, padded
from . import layout
from .gpu import Gpu


class Launch(Protocol):
    """A `Gemm`, or `cublas.multiply`. `table` and `multipliers` are addresses, or 0 for none."""

    def __call__(
        self,
        x: Tensor,
        data: Tensor,
        bias: Tensor | None,
        y: Tensor,
        overlap: bool,
        table: int = 0,
        multipliers: int = 0,
    ) -> None: ...


def run(
    launch: Launch, gpu: Gpu, x: Tensor, weight: PackedWeight, bias: Tensor | None, mode: Mode
) -> Tensor:
    """`launch` was prepared for these sizes and this mode."""
    values, multipliers = _input(gpu, x.reshape(-1, weight.columns), weight, mode)
    rows, routing = weight.rows // mode.experts, mode.routing
    y = x.new_empty(*x.shape[:-1], rows // 2 if mode.gate else rows)
    # Experts' weights are read only once the routing is there, so they may always overlap.
    overlap = routing is not None or is_settled(weight.data)
    table = 0 if routing is None else routing.table.data_ptr()
    address = 0 if multipliers is None else multipliers.data_ptr()
    launch(values, weight.data, bias, y, overlap, table, address)
    return y


def _input(gpu: Gpu, x: Tensor, weight: PackedWeight, mode: Mode) -> tuple[Tensor, Tensor | None]:
    """x [M, K] as the kernels read it, and each token's multiplier if the rounding gives one."""
    if mode.activations is None:
        return padded(x, weight.columns, layout.PIECE_COLUMNS), None
    from . import activations  # it needs cuda-bindings

    if mode.activations == "fp8":
        return activations.round_to_fp8(gpu, x)
    return activations.round_activations(gpu, x, get_format(weight.format), mode.input_scales)
