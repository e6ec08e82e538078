"""The gated delta rule and Mamba-2, each with its short convolution and its gated norm."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..cuda.arguments import pack
from ..cuda.compiler import Variant
from ..cuda.kernel import ACTIVATIONS
from .launch import gpu_of, launch, vector

_BLOCK_VALUES, _SCAN_THREADS, _NORM_WARPS = 32, 256, 4
_MOST_KEY_SIZE, _MOST_TAPS, _MOST_NORMED = 256, 8, 2048


class Columns(NamedTuple):
    """Where one input lies in a token's row: key head h's share starts at first + h * stride."""

    first: int
    stride: int


class MixerInputs(NamedTuple):
    """Mamba-2 calls the first five C, B, x, z and dt. A value head has one of the last two each."""

    queries: Columns
    keys: Columns
    values: Columns
    gates: Columns
    steps: Columns
    strengths: Columns | None = None  # beta, before its sigmoid. Only the delta rule has them.


class Recurrence(NamedTuple):
    """Its tensors are contiguous, and in the model's dtype or in float32.

    The delta rule norms each value head, then applies the gates. Mamba-2 applies the gates, then
    norms each key head's group of value heads.
    """

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    inputs: MixerInputs
    channels: tuple[int, int, int]  # the convolution's first of the queries, keys and values
    filters: Tensor  # [channels, taps]
    filter_bias: Tensor | None
    log_rates: Tensor  # [value heads]: A_log
    step_bias: Tensor  # [value heads]: dt_bias
    norm_weight: Tensor  # [value size] for the delta rule, and for all value heads for Mamba-2
    epsilon: float
    skips: Tensor | None = None  # [value heads]: Mamba-2's D
    step_limits: tuple[float, float] = (0.0, math.inf)

    @property
    def group(self) -> int:
        return self.value_heads // self.key_heads

    @property
    def state_size(self) -> int:
        """In floats, for one sequence: the matrices, then the convolution's last inputs."""
        size = self.value_heads * self.value_size * self.key_size + self.filters.numel()
        return size + -size % 4

    @property
    def normed_size(self) -> int:
        return self.value_size * (1 if self.inputs.strengths else self.group)

    @property
    def has_kernels(self) -> bool:
        are_small = self.filters.shape[1] <= _MOST_TAPS and self.normed_size <= _MOST_NORMED
        return are_small and self.key_size % 4 == 0 and self.key_size <= _MOST_KEY_SIZE


def recur(x: Tensor, rule: Recurrence, offsets: Tensor, slots: Tensor, first: int) -> Tensor:
    """Any number of new tokens a sequence, from its old state to its new one.

    Args:
        slots: [2, sequences]: the addresses of those. The old may be 0, for zeros.
        first: this layer's offset in a state.
    """
    y, sequences = x.new_empty(len(x), rule.value_heads * rule.value_size), slots.shape[1]
    vectors = ("filters", "filter_bias", "log_rates", "step_bias", "skips", "norm_weight")
    argument = pack(
        "recur",
        x=x,
        y=y,
        offsets=offsets,
        slots=slots,
        **{name: vector(getattr(rule, name)) for name in vectors},
        **{name: each._asdict() for name, each in rule.inputs._asdict().items() if each},
        **dict(zip(("query_channel", "key_channel", "value_channel"), rule.channels, strict=True)),
        **dict(zip(("least_step", "most_step"), rule.step_limits, strict=True)),
        width=x.stride(0),
        sequences=sequences,
        value_heads=rule.value_heads,
        state_offset=first,
        epsilon=rule.epsilon,
    )
    scan, norm = recurrent_variants(gpu_of(x).arch, x.dtype, rule)
    grid = (-(-rule.value_size // _BLOCK_VALUES), rule.value_heads, sequences)
    launch(scan, x, grid, _scan_threads(rule), argument)
    groups = y.shape[1] // rule.normed_size
    launch(norm, x, (len(x), -(-groups // _NORM_WARPS), 1), 32 * _NORM_WARPS, argument)
    return y


def recurrent_variants(arch: str, dtype: torch.dtype, rule: Recurrence) -> list[Variant]:
    macros = {
        "activation": ACTIVATIONS[dtype],
        "key_dim": rule.key_size,
        "value_dim": rule.value_size,
        "group": rule.group,
        "taps": rule.filters.shape[1],
        "delta": int(bool(rule.inputs.strengths)),
    }
    threads = {"recur": _scan_threads(rule), "gated_norm": 32 * _NORM_WARPS}
    return [Variant.of(name, arch, **macros, threads=count) for name, count in threads.items()]


def _scan_threads(rule: Recurrence) -> int:
    """At least one for each channel that a block convolves."""
    return max(_SCAN_THREADS, 2 * (rule.key_size + -rule.key_size % 32) + _BLOCK_VALUES)
