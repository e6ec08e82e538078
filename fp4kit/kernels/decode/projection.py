"""Up to three linear layers in one launch, with the norm before and the gate or addition after."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ...formats import get_format
from ..backend import Gate, PackedWeight
from ..cuda import layout
from ..cuda.backend import MAX_FEATURES
from ..cuda.config import MOST_DENSE_TOKENS, Gpu, choose_step_config
from ..memory import padded
from ..packing import backend_for
from .launch import gpu_of
from .residual import Norm, Stream, add, folded

if TYPE_CHECKING:
    from ..cuda.gemm import Gemm


class Part(NamedTuple):
    weight: PackedWeight | Tensor
    bias: Tensor | None = None

    @property
    def data(self) -> Tensor:
        return self.weight if isinstance(self.weight, Tensor) else self.weight.data

    @property
    def format(self) -> str | None:
        return None if isinstance(self.weight, Tensor) else self.weight.format

    @property
    def rows(self) -> int:
        return len(self.weight) if isinstance(self.weight, Tensor) else self.weight.rows


def fits_one_launch(parts: Sequence[Part], tokens: int, dtype: torch.dtype) -> bool:
    """Whether `project` and `add_projection` can take these."""

    def fits(part: Part) -> bool:
        weight, bias = part
        if bias is not None and (bias.dtype != dtype or not bias.is_contiguous()):
            return False
        if not isinstance(weight, Tensor):
            is_exact = dtype == torch.bfloat16 or weight.fits_16_bits
            return is_exact and weight.backend == backend_for(weight.data.device).name
        is_aligned = weight.data_ptr() % 16 == weight.shape[1] % layout.PIECE_COLUMNS == 0
        is_small = tokens <= MOST_DENSE_TOKENS and max(weight.shape) <= MAX_FEATURES
        return weight.dtype == dtype and weight.is_contiguous() and is_aligned and is_small

    are_whole_pairs = len(parts) == 1 or all(part.rows % 2 == 0 for part in parts)
    return len({part.format for part in parts}) == 1 and are_whole_pairs and all(map(fits, parts))


def project(stream: Stream, parts: Sequence[Part], gate: Gate | None = None) -> Tensor:
    """The parts' results for the normalized stream: side by side, or two through the gate."""
    x, rows = stream.values, tuple(part.rows for part in parts)
    epsilon = None if stream.squares is None else stream.norm.epsilon
    y = x.new_empty(len(x), rows[0] if gate else sum(rows))
    gemm = _gemm(gpu_of(x), x.get_device(), parts[0].format, x.dtype, x.shape, rows, gate, epsilon)
    gemm.fused(x, [(part.data, part.bias) for part in parts], y, stream.squares)
    return y


def add_projection(hidden: Tensor, x: Tensor, part: Part, norm: Norm) -> Stream:
    """hidden += part(x), to be read through `norm`."""
    stream, x = folded(hidden, norm), padded(x, x.shape[1], layout.PIECE_COLUMNS)
    size = (part.format, x.dtype, x.shape, (part.rows,))
    gemm = _gemm(gpu_of(x), x.get_device(), *size, residual=stream is not None)
    if stream is None:
        y = torch.empty_like(hidden)
        gemm.fused(x, [(part.data, part.bias)], y)
        return add(hidden, y, norm)
    gemm.fused(x, [(part.data, part.bias)], None, None, stream.as_target())
    return stream


@functools.lru_cache(maxsize=1024)
def _gemm(
    gpu: Gpu,
    device: int,
    format: str | None,
    dtype: torch.dtype,
    shape: torch.Size,
    rows: tuple[int, ...],
    gate: Gate | None = None,
    epsilon: float | None = None,
    residual: bool = False,
) -> "Gemm":
    from ..cuda.gemm import Gemm

    (tokens, columns), spec = shape, None if format is None else get_format(format)
    size = (tokens, layout.TILE_ROWS * sum(map(layout.count_tiles, rows)), columns)
    config = choose_step_config(gpu, spec, *size, ways=2 if gate else 1)
    return Gemm(
        config, gpu, device, spec, dtype, (tokens, rows, columns), None, gate, epsilon, residual
    )
