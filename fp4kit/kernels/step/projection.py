"""Linear layers that share a launch, with the norm before and the gate or addition after."""

from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...formats import get_format
from ..backend import Gate, PackedWeight
from ..cuda import layout
from ..cuda.checks import has_w4a8
from ..cuda.heuristics import MOST_DENSE_TOKENS, choose_rotating_config, choose_step_config
from ..limits import MAX_FEATURES
from ..memory import padded
from ..packing import backend_for
from .dots import dot_rows
from .launch import gpu_of, vector
from .residual import PLAIN, Branch, Norm, Stream, add, folded

_MOST_ADAPTED_TOKENS = 32  # a GEMM keeps each token's update in registers


class Lora(NamedTuple):
    """A LoRA, in the activations' dtype or in float32. It reads a layer's input untransformed."""

    down: Tensor  # [rank, K]
    up: Tensor  # [N, rank]
    scaling: float


class Part(NamedTuple):
    """A weight, or with `half` its first or second half of rows, which must be whole tiles."""

    weight: PackedWeight | Tensor
    bias: Tensor | None = None  # of the whole
    half: int | None = None
    adapter: Lora | None = None
    fp8: bool = False  # W4A8
    after_experts: bool = False  # in its step

    @property
    def data(self) -> Tensor:
        return self.weight if isinstance(self.weight, Tensor) else self.weight.data

    @property
    def format(self) -> str | None:
        return None if isinstance(self.weight, Tensor) else self.weight.format

    @property
    def rows(self) -> int:
        rows = len(self.weight) if isinstance(self.weight, Tensor) else self.weight.rows
        return rows if self.half is None else rows // 2

    @property
    def columns(self) -> int:
        return self.weight.shape[1] if isinstance(self.weight, Tensor) else self.weight.columns

    def addresses(self) -> dict[str, Any]:
        """The fields of Problem::Part."""
        format, first = (
            get_format(self.format) if self.format else None,
            self.rows * (self.half or 0),
        )
        whole, start = self.rows * (1 if self.half is None else 2), self.data.data_ptr()
        return {
            "weights": start + layout.multipliers_offset(format, first, self.columns),
            "multipliers": start
            + layout.multipliers_offset(format, whole, self.columns)
            + 4 * first,
            "bias": 0 if self.bias is None else self.bias[first:].data_ptr(),
        }


def can_fuse(
    parts: Sequence[Part], tokens: int, dtype: torch.dtype, gate: Gate | None = None
) -> bool:
    """Whether `project`, `multiply` and `add_projection` can take these."""

    def is_readable(matrix: Tensor) -> bool:
        is_aligned = matrix.is_contiguous() and matrix.data_ptr() % 16 == 0
        return is_aligned and matrix.dtype in (dtype, torch.float32)

    def fits(part: Part) -> bool:
        weight, bias, half, adapter, *_ = part
        if adapter and (tokens > _MOST_ADAPTED_TOKENS or not all(map(is_readable, adapter[:2]))):
            return False
        if half is not None and part.rows % layout.TILE_ROWS:
            return False
        if bias is not None and (bias.dtype != dtype or not bias.is_contiguous()):
            return False
        if not isinstance(weight, Tensor):
            is_exact = dtype == torch.bfloat16 or weight.fits_16_bits
            return is_exact and weight.backend == backend_for(weight.data.device).name
        is_aligned = weight.data_ptr() % 16 == weight.shape[1] % layout.PIECE_COLUMNS == 0
        is_small = tokens <= MOST_DENSE_TOKENS and max(weight.shape) <= MAX_FEATURES
        return weight.dtype == dtype and weight.is_contiguous() and is_aligned and is_small

    are_whole_pairs = len(parts) == 1 or all(part.rows % 2 == 0 for part in parts)
    return (not gate or len(_runs(parts)) == 1) and are_whole_pairs and all(map(fits, parts))


def project(
    stream: Stream, parts: Sequence[Part], gate: Gate | None = None, transform: Tensor | None = None
) -> Tensor:
    """The parts' results for the normalized stream: side by side, or two through the gate.

    `transform` is one that `transform_blocks` takes, for the input of them all. Neighbours of one
    format share a launch.
    """
    x, rows = stream.values, _count_rows(parts)
    y = x.new_empty(len(x), rows // 2 if gate else rows)
    epsilon = None if stream.squares is None else stream.norm.epsilon
    runs = _runs(parts)
    for run, first in zip(runs, accumulate(map(_count_rows, runs), initial=0), strict=False):
        _multiply(x, run, transform, y[:, first:], stream.squares, gate, epsilon)
    return y


def multiply(x: Tensor, part: Part, transform: Tensor | None = None) -> Tensor:
    y = x.new_empty(len(x), part.rows)
    _multiply(x, [part], transform, y)
    return y


def add_projection(
    hidden: Tensor,
    x: Tensor,
    part: Part,
    norm: Norm,
    transform: Tensor | None = None,
    branch: Branch = PLAIN,
) -> Stream:
    """hidden += part(x), to be read through `norm`."""
    if branch is PLAIN and (stream := folded(hidden, norm)) is not None:
        _multiply(x, [part], transform, None, target=stream)
        return stream
    return add(hidden, multiply(x, part, transform), norm, branch)


def prepare(
    parts: Sequence[Part],
    tokens: int,
    dtype: torch.dtype,
    transform: Tensor | None,
    gate: Gate | None = None,
    epsilon: float | None = None,
    adds: bool = False,
) -> None:
    """Compiles what a launch with these settings needs."""
    for run in _runs(parts):
        _prepared(run, tokens, dtype, transform, gate, epsilon, adds)


def _runs(parts: Sequence[Part]) -> list[list[Part]]:
    return [list(run) for _, run in groupby(parts, lambda part: part.format)]


def _count_rows(parts: Sequence[Part]) -> int:
    return sum(part.rows for part in parts)


def _prepared(
    parts: Sequence[Part],
    tokens: int,
    dtype: torch.dtype,
    transform: Tensor | None,
    gate: Gate | None,
    epsilon: float | None,
    adds: bool,
    width: int = 0,
) -> tuple[Any, bool]:
    """The compiled product, and whether it applies the transform itself."""
    from ..cuda import gemm  # it needs cuda-bindings

    first, rows = parts[0], tuple(part.rows for part in parts)
    gpu, format = gpu_of(first.data), get_format(first.format) if first.format else None
    whole_rows, columns = layout.TILE_ROWS * sum(map(layout.count_tiles, rows)), first.columns
    may_round = all(part.fp8 for part in parts) and has_w4a8(gpu, first.data.device)
    size = (tokens, whole_rows, columns, 2 if gate else 1)
    activations, rotation = "fp8" if may_round else None, 0
    config = choose_step_config(gpu, format, *size, activations, first.after_experts)
    if transform is not None and (
        own := choose_rotating_config(gpu, format, *size, transform.shape)
    ):
        config, rotation = own, len(transform)
    operands = (config, gpu, first.data.get_device(), format, dtype, (tokens, rows, columns))
    extras = {"in_step": True, "adapted": any(part.adapter for part in parts), "width": width}
    return gemm.prepared(*operands, None, gate, epsilon, adds, rotation, **extras), rotation > 0


def _multiply(
    x: Tensor,
    parts: Sequence[Part],
    transform: Tensor | None,
    y: Tensor | None,
    token_data: Tensor | None = None,
    gate: Gate | None = None,
    epsilon: float | None = None,
    target: Stream | None = None,
) -> None:
    from ..cuda import activations  # it needs cuda-bindings

    (tokens, columns), width = x.shape, 0 if y is None or gate else y.stride(0)
    settings = (transform, gate, epsilon, target is not None, width)
    launch, rotates = _prepared(parts, tokens, x.dtype, *settings)
    addresses = [part.addresses() for part in parts]
    reduced = _reduce(x, parts, addresses)
    if transform is not None and not rotates:
        x = activations.transform(gpu_of(x), x, transform)
    if launch.config.fp8_input:  # at more tokens than a norm is folded for
        x, token_data = activations.round_to_fp8(gpu_of(x), x)
    else:
        x = padded(x, columns, layout.PIECE_COLUMNS)
    launch.fused(
        x, addresses, y, token_data, transform, target.as_target() if target else None, reduced
    )


def _reduce(x: Tensor, parts: Sequence[Part], addresses: list[dict[str, Any]]) -> Tensor | None:
    """x through the adapters' first matrices, side by side. It tells each part its place there."""
    matrices: list[tuple[Tensor, float]] = []
    for part, fields in zip(parts, addresses, strict=True):
        if part.adapter:
            down, up, scaling = part.adapter
            first_rank = sum(len(matrix) for matrix, _ in matrices)
            up = up[part.rows * (part.half or 0) :]
            fields["adapter"] = {"up": vector(up), "rank": len(down), "first_rank": first_rank}
            matrices.append((down, scaling))
    return dot_rows(x, matrices) if matrices else None
