"""What an op is, and what it hands to the next."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...kernels.step import Branch, Norm, Stream
from ..batch import Batch
from ..cache import Cache


class Flow:
    """The state of one run of a step.

    Attributes:
        hidden: the residual stream, [tokens, width], which ops add to in place.
        x: the last op's result, if it added nothing to the stream.
        layer_inputs: [tokens, layers, features], where each layer has an embedding of its own.
        routing: the experts that the last mixture chose, and their weights.
        stream: for kernels, `hidden` with the next norm applied.
        next_norm: for kernels, the norm that the stream is read through next.
        lent: the new keys and values of each attention whose cache later layers share.
        mixed: in a draft's check, the input of each recurrent mixer.
        cache: for references, which cannot follow an address themselves.
    """

    hidden: Tensor
    x: Tensor
    layer_inputs: Tensor
    routing: tuple[Tensor, Tensor]
    stream: Stream
    next_norm: Norm
    cache: Cache

    def __init__(self, batch: Batch, most_heads: int) -> None:
        self.batch, self._most_heads = batch, most_heads
        self.lent: dict[Op, tuple[Tensor, Tensor]] = {}
        self.mixed: dict[Op, Tensor] = {}

    @functools.cached_property
    def arrivals(self) -> Tensor:
        """The counters of attention's split-K, which the layers share."""
        lengths = self.batch.lengths
        return lengths.new_zeros(len(lengths), 2 * self._most_heads, dtype=torch.int32)


class Op(ABC):
    """A piece of a layer.

    Attributes:
        norm: the one that it reads the residual stream through, if it does.
        apart: the modules that it cannot fuse, and so calls.
    """

    norm: Norm | None = None
    apart: Sequence[Callable[..., Tensor]] = ()

    @abstractmethod
    def reference(self, flow: Flow) -> None:
        """On any device, in float32 or wider, and rounded where the kernels write a result."""

    @abstractmethod
    def launch(self, flow: Flow) -> None:
        """Never waits for the GPU, so that a graph can hold it."""

    def obstacle(self) -> str | None:
        """Why the kernels cannot run it, if they cannot."""
        return None

    def bytes_read(self, tokens: int) -> float:
        """Of its weights, for an estimate of its time."""
        return 0

    def compile(self, tokens: int, is_folded: bool) -> None:  # noqa: B027
        """Readies kernels for a launch, in any thread. Any others compile at their first use."""


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def unit_rms(x: Tensor, epsilon: float) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt()


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    x = widened(x) if norm.epsilon is None else unit_rms(widened(x), norm.epsilon)
    return x * (widened(norm.weight) + norm.offset)


def add_through(branch: Branch, hidden: Tensor, x: Tensor) -> None:
    hidden += branch.factor * (rms_norm(x, branch.norm) if branch.norm else widened(x))
    if branch.sum_factor != 1:
        hidden *= branch.sum_factor
