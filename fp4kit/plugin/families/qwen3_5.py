"""Qwen3.5 and 3.6: the gated delta rule in most layers, and gated attention in the others."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

from ...kernels.step import Columns, MixerInputs, Recurrence
from ...runtime.ops import Op
from .family import Family
from .mixtures import softmax_mixture
from .reader import Reader, UnfusableError

MixerLayout = tuple[list[Any], MixerInputs]  # a mixer's first layers, and where their results lie


def four_layers(mixer: Any) -> MixerLayout:
    key, group = mixer.head_k_dim, mixer.num_v_heads // mixer.num_k_heads
    shares = (key, key, group * mixer.head_v_dim, group * mixer.head_v_dim, group, group)
    firsts = accumulate((mixer.num_k_heads * share for share in shares), initial=0)
    layers = [mixer.in_proj_qkv, mixer.in_proj_z, mixer.in_proj_a, mixer.in_proj_b]
    return layers, MixerInputs(*map(Columns, firsts, shares))


def ops(read: Reader, layer: Any, layout: Callable[[Any], MixerLayout] = four_layers) -> list[Op]:
    mixing = (
        _delta_rule(read, layer, layout) if hasattr(layer, "linear_attn") else _gated(read, layer)
    )
    return [*mixing, *softmax_mixture(read, layer.post_attention_layernorm, layer.mlp)]


def _gated(read: Reader, layer: Any) -> list[Op]:
    attention = read.own(layer.self_attn)
    norms = read.head_norms(attention)
    return read.attention(layer.input_layernorm, attention, is_gated=True, **norms)


def _delta_rule(read: Reader, layer: Any, layout: Callable[[Any], MixerLayout]) -> list[Op]:
    mixer = read.own(layer.linear_attn)
    norm, (layers, inputs) = read.own(mixer.norm), layout(mixer)
    if not {mixer.activation, norm.activation} <= {"silu", "swish"}:
        raise UnfusableError("the `hidden_act` of its recurrent layers is not SiLU")
    rule = Recurrence(
        *(mixer.num_k_heads, mixer.num_v_heads, mixer.head_k_dim, mixer.head_v_dim),
        inputs,
        (0, mixer.key_dim, 2 * mixer.key_dim),
        *read.filters(mixer.conv1d),
        log_rates=read.floats(mixer, "A_log"),
        step_bias=read.floats(mixer, "dt_bias"),
        norm_weight=read.floats(norm, "weight"),
        epsilon=norm.variance_epsilon,
    )
    return read.recurrent(layer.input_layernorm, mixer, layers, rule)


FAMILY = Family(ops, norm_offset=1.0, in_vllm=True)
