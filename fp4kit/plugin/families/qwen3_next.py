"""Qwen3-Next: Qwen3.5, whose recurrent layers have their inputs side by side for each key head."""

from functools import partial
from itertools import accumulate
from typing import Any

from ...kernels.step import Columns, MixerInputs
from . import qwen3_5
from .family import Family


def two_layers(mixer: Any) -> qwen3_5.MixerLayout:
    key, group = mixer.head_k_dim, mixer.num_v_heads // mixer.num_k_heads
    values = group * mixer.head_v_dim
    *firsts, stride = accumulate((key, key, values, values), initial=0)
    end = mixer.num_k_heads * stride
    steps, strengths = Columns(end + group, 2 * group), Columns(end, 2 * group)
    queries, keys, values, gates = (Columns(first, stride) for first in firsts)
    inputs = MixerInputs(queries, keys, values, gates, steps, strengths)
    return [mixer.in_proj_qkvz, mixer.in_proj_ba], inputs


FAMILY = Family(partial(qwen3_5.ops, layout=two_layers), norm_offset=1.0)
