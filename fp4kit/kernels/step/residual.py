"""The residual stream, and the RMS norm through which the next layer reads it."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..cuda.arguments import pack
from ..cuda.compiler import Variant
from ..cuda.kernel import ACTIVATIONS, Residual
from .launch import gpu_of, launch

WIDTH_MULTIPLE = 64
NORM_THREADS = 512
_COLUMNS_PER_SQUARE = 16
# Every block of the next GEMM reads its tokens' squares, which for more costs what a launch does.
_MOST_FOLDED_TOKENS = 64


class Norm(NamedTuple):
    weight: Tensor
    epsilon: float | None  # None: it does not divide by the rms, for a stream that is read bare
    offset: float = 0.0  # added to the weight


class Branch(NamedTuple):
    """What a result goes through on its way into the stream."""

    norm: Norm | None = None
    factor: float = 1.0
    sum_factor: float = 1.0  # on the stream, after the addition


PLAIN = Branch()


class Stream(NamedTuple):
    """`hidden`, [tokens, width], which additions change in place, and its norm.

    `values` is the norm's result, or, with `squares`, that result before its division by the rms.
    """

    hidden: Tensor
    norm: Norm
    values: Tensor
    squares: Tensor | None = None

    def as_target(self) -> Residual:
        results = {"hidden": self.hidden, "weighted": self.values, "squares": self.squares}
        return {"norm_weight": self.norm.weight, "norm_offset": self.norm.offset, **results}


def add(hidden: Tensor, addend: Tensor | None, norm: Norm, branch: Branch = PLAIN) -> Stream:
    """Add and normalize, in a launch of its own."""
    stream = Stream(hidden, norm, hidden.new_empty(hidden.shape))
    variant = normalize_variant(gpu_of(hidden).arch, hidden.dtype, hidden.shape[1])
    way = {"addend_factor": branch.factor, "sum_factor": branch.sum_factor}
    fields = {**norm_fields(stream), **way, "addend_scaling": scaling_fields(branch.norm)}
    argument = pack("normalize", **fields, addend=addend)
    launch(variant, hidden, (len(hidden), 1, 1), NORM_THREADS, argument)
    return stream


def normalize(x: Tensor, norm: Norm) -> Tensor:
    """`x` may be some columns of a wider matrix."""
    return add(x, None, norm).values


def normalized(stream: Stream) -> Tensor:
    return (stream if stream.squares is None else add(stream.hidden, None, stream.norm)).values


def folds(dtype: torch.dtype, tokens: int) -> bool:
    # Before the division, values could leave float16's range.
    return dtype == torch.bfloat16 and tokens <= _MOST_FOLDED_TOKENS


def folded(hidden: Tensor, norm: Norm) -> Stream | None:
    """The stream for a kernel to fill as it adds to `hidden`, unless that is slower or unsafe."""
    if norm.epsilon is None or not folds(hidden.dtype, len(hidden)):
        return None
    shape = (len(hidden), hidden.shape[1] // _COLUMNS_PER_SQUARE)
    return Stream(
        hidden, norm, torch.empty_like(hidden), hidden.new_empty(shape, dtype=torch.float)
    )


def norm_fields(stream: Stream) -> dict[str, object]:
    tensors = {"hidden": stream.hidden, "normalized": stream.values}
    sizes = {"octets": stream.hidden.shape[1] // 8, "stride": stream.hidden.stride(0) // 8}
    return {**tensors, **sizes, "scaling": scaling_fields(stream.norm)}


def scaling_fields(norm: Norm | None) -> dict[str, object]:
    if norm is None:
        return {}
    return {**norm._asdict(), "epsilon": norm.epsilon or 0, "divides": norm.epsilon is not None}


def norm_macros(dtype: torch.dtype, width: int) -> dict[str, object]:
    turns = -(-width // (8 * NORM_THREADS))
    return {"activation": ACTIVATIONS[dtype], "threads": NORM_THREADS, "turns": turns}


def normalize_variant(arch: str, dtype: torch.dtype, width: int) -> Variant:
    return Variant.of("normalize", arch, **norm_macros(dtype, width))
