"""Nemotron-H: each layer is one block, of Mamba-2, attention without a rope, an MLP or experts."""

from typing import Any

from ...kernels.step import Columns, MixerInputs, Recurrence
from ...runtime.ops import AddModule, AddProjection, Op, Project, Recur
from .family import Family
from .mixtures import sigmoid_mixture
from .modules import is_original, linear
from .reader import Reader, UnfusableError


def ops(read: Reader, layer: Any) -> list[Op]:
    norm, mixer = layer.norm, layer.mixer
    if layer.block_type == "linear_attention":
        return [
            Project(read.norm(norm), linear(read.own(mixer).in_proj)),
            Recur(_mamba(read, mixer)),
            AddProjection(linear(mixer.out_proj), read.dtype),
        ]
    if layer.block_type == "full_attention":
        return read.attention(norm, mixer, rope=None)
    if layer.block_type == "moe" and read.config.moe_latent_size:  # the experts are narrower
        return [AddModule(read.norm(norm), mixer)]
    return sigmoid_mixture(read, norm, mixer)


def _mamba(read: Reader, mixer: Any) -> Recurrence:
    if mixer.activation not in ("silu", "swish"):
        raise UnfusableError("its `mamba_hidden_act` is not SiLU")
    # transformers 5.17 borrows the norm from another family.
    norm = mixer.norm if is_original(mixer.norm, "zamba2") else read.own(mixer.norm)
    groups, size, width = mixer.n_groups, mixer.ssm_state_size, mixer.intermediate_size
    keys = 2 * width  # a row holds z, x, B, C and dt, and the convolution takes the middle three
    queries, steps = keys + groups * size, keys + 2 * groups * size
    inputs = MixerInputs(
        Columns(queries, size),
        Columns(keys, size),
        Columns(width, width // groups),
        Columns(0, width // groups),
        Columns(steps, mixer.num_heads // groups),
    )
    return Recurrence(
        *(groups, mixer.num_heads, size, mixer.head_dim),
        inputs,
        (queries - width, keys - width, 0),
        *read.filters(mixer.conv1d),
        log_rates=read.floats(mixer, "A_log"),
        step_bias=read.floats(mixer, "dt_bias"),
        norm_weight=read.floats(norm, "weight"),
        epsilon=norm.variance_epsilon,
        skips=read.floats(mixer, "D"),
        step_limits=tuple(mixer.time_step_limit),
    )


FAMILY = Family(ops)
