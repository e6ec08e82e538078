"""DeepSeek-V3: latent attention, and experts that a sigmoid router chooses."""

from typing import Any

from torch import Tensor

from ...kernels.step import Latent
from ...runtime.ops import AddProjection, AttendLatent, Op, Project
from .family import Family
from .mixtures import sigmoid_mixture
from .modules import linear
from .reader import Reader


def ops(read: Reader, layer: Any) -> list[Op]:
    attention = read.own(layer.self_attn)
    first, query = attention.q_proj, None
    if attention.q_lora_rank is not None:
        first = attention.q_a_proj
        query = read.norm(attention.q_a_layernorm), linear(attention.q_b_proj)
    inputs = linear(first), linear(attention.kv_a_proj_with_mqa)
    return [
        Project(read.norm(layer.input_layernorm), *inputs),
        AttendLatent(_latent(read, attention), query),
        AddProjection(linear(attention.o_proj), read.dtype),
        *sigmoid_mixture(read, layer.post_attention_layernorm, layer.mlp),
    ]


def _latent(read: Reader, attention: Any) -> Latent:
    heads, plain_size = attention.num_heads, attention.qk_nope_head_dim

    def for_each_head(matrix: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = matrix.unflatten(0, (heads, -1)).tensor_split([plain_size], 1)
        return keys.mT, values

    to_latent, to_values = read.matrices(attention, "kv_b_proj", for_each_head)
    norm, is_interleaved = read.norm(attention.kv_a_layernorm), bool(read.config.rope_interleave)
    return Latent(to_latent, to_values, norm, read.rope(), is_interleaved, attention.scaling)


FAMILY = Family(ops)
