"""What a back end provides, and the exact products that any of them can fall back on."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..formats import (
    FEWEST_FP8_TOKENS,
    QuantizedTensor,
    narrowed,
    round_activations,
    round_to_fp8,
    row_chunks,
)
from .routing import Routing, pair_scales, sort_by_expert, weighted_sum


class PackedWeight(NamedTuple):
    """A weight in its back end's layout. The fields are plain, for operators to take."""

    data: Tensor  # flat uint8, scales included, so that casting a model cannot touch them
    backend: str
    format: str
    rows: int
    columns: int
    fits_16_bits: bool = True  # whether the back end's 16-bit shortcut is exact for these scales


class Gate(NamedTuple):
    """Joins each even output, g, with the odd one after it, u. The defaults give SiLU(g) * u."""

    sharpness: float = 1.0
    limit: float = math.inf
    shift: float = 0.0
    cubic: float = 0.0  # the sigmoid is of sharpness * g + cubic * g^3

    def __call__(self, y: Tensor) -> Tensor:
        return self.join(y[..., 0::2], y[..., 1::2])

    def join(self, gate: Tensor, up: Tensor) -> Tensor:
        gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        sharpness = self.sharpness + self.cubic * gate * gate if self.cubic else self.sharpness
        return (up + self.shift) * gate * torch.sigmoid(sharpness * gate)


# GELU's tanh approximation, as (1 + tanh(x)) / 2 = sigmoid(2 * x).
GELU_GATE = Gate(sharpness=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))


class Mode(NamedTuple):
    """What a product does besides x @ weight.T + bias."""

    activations: str | None = None  # "fp4" rounds x to the weight's format, and "fp8" to E4M3
    input_scales: Tensor | None = None  # NVFP4's global scale for x: one, or [M, 1]
    routing: Routing | None = None  # of sorted tokens, each of which meets its own expert's rows
    gate: Gate | None = None  # only with a routing

    @property
    def experts(self) -> int:
        return self.routing.experts if self.routing else 1


class Backend(ABC):
    name: str
    device_type: str | None = None  # the one that it runs on, or None for any

    @abstractmethod
    def obstacle(self, device: torch.device) -> str | None:
        """Why it cannot run on this device, if it cannot."""

    @abstractmethod
    def pack(self, weight: QuantizedTensor) -> PackedWeight:
        """Refuses what `weight.check_finite` does."""

    @abstractmethod
    def unpack(self, weight: PackedWeight) -> QuantizedTensor:
        """A copy in standard bytes, on whichever device `weight` is, with a global scale a row."""

    @abstractmethod
    def dense_rows(self, weight: PackedWeight, rows: slice, dtype: torch.dtype) -> Tensor:
        """Some rows, from a multiple of 16 on, in float32 or float64."""

    @abstractmethod
    def holds(self, data: Tensor) -> bool:
        """A quick test that these bytes are where the back end would have put them."""

    def check_size(self, rows: int, columns: int) -> None:  # noqa: B027
        """Refuses a weight that is too large."""

    def settle(self, data: Tensor) -> None:  # noqa: B027
        """Called after a write to a weight's bytes."""

    def tokens_per_block(self, device: torch.device, tokens: int, top_k: int, experts: int) -> int:
        """The most pairs that a row of the routing table may name."""
        return tokens * top_k

    def route(self, x: Tensor, chosen: Tensor, experts: int) -> tuple[Tensor, Routing]:
        """Each token once for each of its experts, sorted by expert."""
        block = self.tokens_per_block(x.device, chosen.shape[0], chosen.shape[1], experts)
        return sort_by_expert(x, chosen, experts, block)

    def combine(self, y: Tensor, routing: Routing, weights: Tensor) -> Tensor:
        """Each token's weighted sum over its experts."""
        return weighted_sum(y, routing, weights)

    def linear(self, x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
        """`multiply` in the plain mode, by the route that takes the least host time."""
        y = self.product(x.reshape(-1, weight.columns), weight, bias, slice(0, weight.rows))
        return y.view(*x.shape[:-1], weight.rows)

    def multiply(self, x: Tensor, weight: PackedWeight, bias: Tensor | None, mode: Mode) -> Tensor:
        """The product in any mode, though in "fp8" only where `rounds_to_fp8` agrees."""
        part = self._parts(x.reshape(-1, weight.columns), weight, bias, mode)
        if mode.routing is None:
            return part(slice(None), slice(0, weight.rows)).view(*x.shape[:-1], weight.rows)
        y = x.new_zeros((len(x), weight.rows // mode.experts))
        for tokens, rows in _groups(weight, mode.routing):
            y[tokens] = part(tokens, rows)
        return mode.gate(y) if mode.gate else y

    # 0.2.0's names for three of the modes.
    def grouped_linear(
        self,
        x: Tensor,
        weight: PackedWeight,
        bias: Tensor | None,
        routing: Routing,
        gate: Gate | None,
    ) -> Tensor:
        return self.multiply(x, weight, bias, Mode(None, None, routing, gate))

    def rounded_linear(
        self, x: Tensor, weight: PackedWeight, bias: Tensor | None, input_scale: Tensor | None
    ) -> Tensor:
        return self.multiply(x, weight, bias, Mode("fp4", input_scale))

    def rounded_grouped_linear(
        self,
        x: Tensor,
        weight: PackedWeight,
        bias: Tensor | None,
        routing: Routing,
        gate: Gate | None,
        input_scales: Tensor | None,
    ) -> Tensor:
        scales = pair_scales(input_scales, routing, len(x))
        return self.multiply(x, weight, bias, Mode("fp4", scales, routing, gate))

    def rounds_to_fp8(self, x: Tensor, weight: PackedWeight, mode: Mode) -> bool:
        """Whether W4A8 applies to this product. A CPU imitates the rounding, to score it."""
        if not x.is_cpu:
            warnings.warn(
                f"fp4kit: activations='fp8' has no effect on {x.dtype} in the {self.name} back end "
                f"on {x.device}. It needs bfloat16 or float16, and our CUDA kernels on compute "
                "capability 8.9 or more.",
                stacklevel=1,
            )
        tokens = len(mode.routing.positions) if mode.routing else x.numel() // weight.columns
        return x.is_cpu and tokens >= FEWEST_FP8_TOKENS

    def round_activations(
        self, x: Tensor, format: str, global_scale: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """`formats.round_activations` of x [M, K], bit for bit: values and multipliers."""
        if not x.is_cpu:
            warnings.warn(
                f"fp4kit: activations='fp4' takes an exact but slow path on {x.device}",
                stacklevel=1,
            )
        return round_activations(x, format, global_scale)

    def _parts(
        self, x: Tensor, weight: PackedWeight, bias: Tensor | None, mode: Mode
    ) -> Callable[[slice, slice], Tensor]:
        """What multiplies some tokens of x [M, K], rounded as the mode says, by some rows."""
        if mode.activations == "fp8":
            whole = self.unpack(weight)
            return lambda tokens, rows: _fp8_product(
                x[tokens], whole.rows(rows), None if bias is None else bias[rows]
            )
        values, multipliers = x, None
        if mode.activations:
            values, multipliers = self.round_activations(x, weight.format, mode.input_scales)
        if multipliers is None and values.dtype is x.dtype:
            return lambda tokens, rows: self.product(values[tokens], weight, bias, rows)

        def scaled(tokens: slice, rows: slice) -> Tensor:
            """Wide sums, times each token's multiplier, plus the bias, and only then rounded."""
            wide = values[tokens].to(torch.promote_types(x.dtype, torch.float32))
            sums = self.product(wide, weight, None, rows)
            if multipliers is not None:
                sums.mul_(multipliers[tokens])
            return (sums if bias is None else sums.add_(bias[rows])).to(x.dtype)

        return scaled

    def input_gradient(
        self, gradient: Tensor, weight: PackedWeight, routing: Routing | None
    ) -> Tensor:
        """gradient [M, N] @ weight."""
        dtype = torch.promote_types(gradient.dtype, torch.float32)
        sums = gradient.new_zeros((len(gradient), weight.columns), dtype=dtype)
        groups = _groups(weight, routing) if routing else [(slice(None), slice(0, weight.rows))]
        with torch.autocast(gradient.device.type, enabled=False):
            for tokens, rows in groups:
                for outputs, stored in _chunks(weight, rows):
                    part, dense = gradient[tokens, outputs], self._any_rows(weight, stored, dtype)
                    if part.is_cuda and part.dtype == torch.bfloat16:
                        # On tensor cores, rounding the weights as a bf16 layer would hold them.
                        sums[tokens] += torch.mm(part, dense.bfloat16(), out_dtype=dtype)
                    else:
                        sums[tokens].addmm_(part.to(dtype), dense)
        return sums.to(gradient.dtype)

    def product(self, x: Tensor, weight: PackedWeight, bias: Tensor | None, rows: slice) -> Tensor:
        """x [M, K] times some rows. Here: decode a few, multiply, drop them."""
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        y = x.new_empty((len(x), rows.stop - rows.start))
        with torch.autocast(x.device.type, enabled=False):
            for outputs, stored in _chunks(weight, rows):
                sums = wide @ self._any_rows(weight, stored, wide.dtype).T
                y[:, outputs] = sums if bias is None else sums.add_(bias[stored])
        return y

    def _any_rows(self, weight: PackedWeight, rows: slice, dtype: torch.dtype) -> Tensor:
        """An expert's rows may start inside a tile of 16."""
        spare = rows.start % 16
        return self.dense_rows(weight, slice(rows.start - spare, rows.stop), dtype)[spare:]


def _fp8_product(x: Tensor, weight: QuantizedTensor, bias: Tensor | None) -> Tensor:
    dtype, (values, multipliers) = torch.promote_types(x.dtype, torch.float32), round_to_fp8(x)
    values, y = values.to(dtype), x.new_empty((len(x), weight.shape[0]))
    with torch.autocast(x.device.type, enabled=False):
        for rows in row_chunks(weight.shape[0], weight.shape[1], x.device):
            sums = (values @ narrowed(weight.rows(rows)).dequantize(dtype).T).mul_(multipliers)
            y[:, rows] = sums if bias is None else sums.add_(bias[rows])
    return y


def _chunks(weight: PackedWeight, rows: slice) -> Iterator[tuple[slice, slice]]:
    """Short runs of `rows`, counted from their start and from the weight's."""
    for chunk in row_chunks(rows.stop - rows.start, weight.columns, weight.data.device):
        yield chunk, slice(rows.start + chunk.start, rows.start + chunk.stop)


def _groups(weight: PackedWeight, routing: Routing) -> list[tuple[slice, slice]]:
    """The tokens and the rows of each expert in use. On a GPU this waits for the routing."""
    height, spans = weight.rows // routing.experts, dict[int, slice]()
    for expert, first, count, _ in routing.table.tolist():
        if count:
            spans[expert] = slice(spans[expert].start if expert in spans else first, first + count)
    return [(span, slice(expert * height, (expert + 1) * height)) for expert, span in spans.items()]
