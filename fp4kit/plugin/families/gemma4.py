"""Gemma 4: Gemma 3 with wider heads in the full layers, and a factor on each layer's result.

Its sizes add keys as values, layers that share keys, experts, or an embedding for each layer.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...kernels.step import Attention, Branch, Norm, Part, Router
from ...runtime.ops import (
    AddExperts,
    AddProjection,
    Attend,
    Embed,
    GateLayerInput,
    Op,
    Project,
    Shared,
)
from .family import Family
from .mixtures import shared_expert
from .modules import epsilon_of, linear, stacks
from .reader import Ends, Reader, UnfusableError


def ops(read: Reader, layer: Any) -> list[Op]:
    if read.config.use_bidirectional_attention != "vision":  # under which text stays causal
        read.refuse("use_bidirectional_attention")
    factor, has_input = read.number(layer, "layer_scalar"), layer.hidden_size_per_layer_input
    last = Branch(
        read.norm(layer.post_feedforward_layernorm), sum_factor=1 if has_input else factor
    )
    found = _attention(read, layer)
    if layer.enable_moe_block:
        found += _mixture(read, layer, last)
    else:
        found += read.mlp(layer.pre_feedforward_layernorm, layer.mlp, last)
    if has_input:
        last = Branch(read.norm(layer.post_per_layer_input_norm), sum_factor=factor)
        found += [
            Project(read.norm(None), linear(layer.per_layer_input_gate)),
            GateLayerInput(layer.layer_idx, layer.act_fn),
            AddProjection(linear(layer.per_layer_projection), read.dtype, last),
        ]
    return found


def _attention(read: Reader, layer: Any) -> list[Op]:
    module = read.own(layer.self_attn)
    layers, window, kind = [module.q_proj], read.window(module), module.layer_type
    if module.is_kv_shared_layer:
        if not (source := read.lenders.get(kind)):
            raise UnfusableError("its `num_kv_shared_layers` leaves no layer to take keys from")
        heads = source.heads._replace(query_norm=read.norm(module.q_norm), scaling=module.scaling)
        attend = Attend(heads, window, source)
    else:
        layers += [each for each in (module.k_proj, module.v_proj) if each is not None]
        count = read.config.num_attention_heads
        heads = Attention(
            *(count, count // module.num_key_value_groups, module.head_dim),
            scaling=module.scaling,
            rope=read.rope(kind),
            keys_as_values=module.v_proj is None,
            value_epsilon=epsilon_of(read.own(module.v_norm)),
            **read.head_norms(module),
        )
        attend = read.lenders[kind] = Attend(heads, window)
    after = Branch(read.norm(layer.post_attention_layernorm))
    return [
        Project(read.norm(layer.input_layernorm), *map(linear, layers)),
        attend,
        AddProjection(linear(module.o_proj), read.dtype, after),
    ]


def _mixture(read: Reader, layer: Any, branch: Branch) -> list[Op]:
    """The layer's MLP is the shared expert."""
    router, experts = read.own(layer.router), layer.experts
    if not (shared := shared_expert(read, layer.pre_feedforward_layernorm, read.own(layer.mlp))):
        raise UnfusableError("no kernel has the `hidden_activation` of the MLP beside its experts")
    choice = Router(
        read.config.top_k_experts,
        renormalize=True,
        scales=read.floats(router, "per_expert_scale"),
        norm=Norm(read.vector(router, "scale"), epsilon_of(read.own(router.norm))),
        input_factor=router.scalar_root_size,
    )
    norm, logits = read.norm(layer.pre_feedforward_layernorm_2), read.matrices(router, "proj")[0]
    ours, theirs = layer.post_feedforward_layernorm_1, layer.post_feedforward_layernorm_2
    both = Shared(norms=(read.norm(ours), read.norm(theirs)))
    return [*shared, AddExperts(norm, Part(logits), choice, experts, stacks(experts), both, branch)]


def ends(read: Reader) -> Ends:
    decoder, as_text = read.decoder, _placeholders_as_padding(read)

    def layer_inputs(ids: Tensor, hidden: Tensor) -> Tensor:
        own = decoder.get_per_layer_inputs(as_text(ids), None)
        return decoder.project_per_layer_inputs(hidden, own)

    embed = Embed(
        lambda ids: decoder.embed_tokens(as_text(ids)),
        read.dtype,
        layer_inputs=layer_inputs if decoder.hidden_size_per_layer_input else None,
    )
    return Ends(logit_cap=read.config.final_logit_softcapping, embed=embed)


def _placeholders_as_padding(read: Reader) -> Callable[[Tensor], Tensor]:
    """So the multimodal class embeds those that no image or sound replaces."""
    if not read.is_multimodal:
        return lambda ids: ids
    names = ("image_token_id", "video_token_id", "audio_token_id")
    marks = [id for name in names if (id := getattr(read.outer_config, name)) is not None]
    size = max(read.config.vocab_size, 1 + max(marks, default=0))
    with torch.inference_mode(False):
        table = torch.arange(size, device=read.decoder.device)
        table[marks] = read.config.pad_token_id
    return lambda ids: table[ids]


FAMILY = Family(ops, ends=ends)
