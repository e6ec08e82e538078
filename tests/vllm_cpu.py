"""vLLM's CPU worker, with torch in place of the C++ operators that its wheel has for GPUs alone."""

import os

import numpy as np
import torch
import triton.language as tl
from torch.nn import functional
from triton.runtime import interpreter
from vllm import _cpu_ops, _custom_ops
from vllm.forward_context import get_forward_context
from vllm.model_executor.kernels.linear import EmulationNvFp4LinearKernel
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import (
    compressed_tensors_w4a4_nvfp4 as nvfp4,
)
from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import dequantize_to_dtype
from vllm.v1.worker.cpu_worker import CPUWorker

_splat = interpreter.InterpreterBuilder.create_splat


class Worker(CPUWorker):
    def __init__(self, *arguments, **settings):
        torch.ops._C.init_cpu_memory_env = _nothing
        _cpu_ops.cpu_attn_get_scheduler_metadata = _nothing
        _cpu_ops.cpu_attn_reshape_and_cache = _write_cache
        _cpu_ops.cpu_attention_with_kv_cache = _paged_attention
        _custom_ops.topk_softmax = _choose_experts
        gdn_attention.cpu_gdn_attention_core = _gated_delta_rule
        interpreter.InterpreterBuilder.create_splat = _splat_keeping_booleans
        if os.environ.get("FP4KIT_VLLM") != "1":
            nvfp4.init_nvfp4_linear_kernel = lambda *_, **__: _Dequantizing(None)
        super().__init__(*arguments, **settings)


class _Dequantizing(EmulationNvFp4LinearKernel):
    """In Marlin's place: vLLM's own reading of a weight, with one global scale for merged parts."""

    def apply_weights(self, layer, x, bias=None):
        parts = (layer.weight, layer.weight_scale, layer.weight_global_scale)
        return functional.linear(x, dequantize_to_dtype(*parts, x.dtype, swizzle=False), bias)


def _nothing(*_, **__):
    return None


def _write_cache(keys, values, key_cache, value_cache, slots, *_, **__):
    """A cache is [pages, heads, tokens in a page, head size]. Padding has the slot -1."""
    (tokens,) = (slots >= 0).nonzero(as_tuple=True)
    page, place = torch.unravel_index(slots[tokens], (len(key_cache), key_cache.shape[2]))
    key_cache[page, :, place], value_cache[page, :, place] = keys[tokens], values[tokens]


def _paged_attention(*, query, output, scale, sliding_window, s_aux, **cache):
    """Causal. `s_aux` has gpt-oss's sinks: a logit for each head, whose value is zero."""
    assert cache["causal"] and not cache["softcap"] and cache["alibi_slopes"] is None
    heads, (_, cached_heads, page_size, _) = query.shape[1], cache["key_cache"].shape
    sinks = torch.full((heads,), -torch.inf) if s_aux is None else s_aux.float()
    for index, length in enumerate(cache["seq_lens"].tolist()):
        new = slice(*cache["query_start_loc"][index : index + 2].tolist())
        positions = torch.arange(length)
        own = positions[length - len(query[new]) :, None]
        is_hidden = positions > own
        if sliding_window > 0:
            is_hidden |= positions <= own - sliding_window
        is_read = ~is_hidden.all(0)  # pages behind a window have been given away
        positions, is_hidden = positions[is_read], is_hidden[:, is_read]
        pages = cache["block_table"][index, positions // page_size]
        keys, values = (
            cache[name][pages, :, positions % page_size].repeat_interleave(heads // cached_heads, 1)
            for name in ("key_cache", "value_cache")
        )
        logits = torch.einsum("qhd,khd->hqk", query[new].float(), keys.float()) * scale
        logits = logits.masked_fill(is_hidden, -torch.inf)
        total = torch.logaddexp(logits.logsumexp(-1), sinks[:, None])
        output[new] = torch.einsum(
            "hqk,khd->qhd", (logits - total[..., None]).exp(), values.float()
        )


def _choose_experts(weights, chosen, _, logits, renormalize, is_padding):
    best = logits.float().softmax(-1).topk(chosen.shape[1])
    weights[:] = best.values / best.values.sum(-1, keepdim=True) if renormalize else best.values
    chosen[:] = best.indices
    if is_padding is not None:
        chosen[is_padding] = -1


def _gated_delta_rule(
    mixed_qkv: torch.Tensor,
    b: torch.Tensor,
    a: torch.Tensor,
    core_attn_out: torch.Tensor,
    layer_name: gdn_attention.LayerNameType,
) -> None:
    """Qwen3.5's recurrent mixer, a token at a time. vLLM makes an operator of this signature."""
    context, name = get_forward_context(), gdn_attention._resolve_layer_name(layer_name)
    layer, batch = context.no_compile_layers[name], context.attn_metadata[name]
    windows, states = layer.kv_cache[:2]
    taps, heads = layer.conv1d.weight[:, 0].T, core_attn_out.shape[1]
    decays = (-layer.A_log.exp() * functional.softplus(a + layer.dt_bias)).exp()
    for index, slot in enumerate(batch.non_spec_state_indices_tensor.tolist()):
        window, state = windows[slot].view(-1, taps.shape[1]), states[slot]
        if batch.has_initial_state is not None and not batch.has_initial_state[index]:
            window.zero_(), state.zero_()
        for token in range(*batch.non_spec_query_start_loc[index : index + 2].tolist()):
            recent = torch.cat([window, mixed_qkv[token, None]])
            window[:] = recent[1:]
            *qk, v = layer.rearrange_mixed_qkv(
                functional.silu((recent.float() * taps).sum(0))[None]
            )
            q, k = (
                (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt())[0, 0].repeat_interleave(
                    heads // x.shape[2], 0
                )
                for x in qk
            )
            state *= decays[token, :, None, None]
            news = (v[0, 0] - torch.einsum("hvk,hk->hv", state, k)) * b[token, :, None].sigmoid()
            state += torch.einsum("hv,hk->hvk", news, k)
            core_attn_out[token] = torch.einsum("hvk,hk->hv", state, q) * q.shape[1] ** -0.5


def _splat_keeping_booleans(builder, shape, scalar):
    """Triton's interpreter gives a comparison its operands' type, and then refuses it as a mask."""
    if scalar.data.dtype == np.bool_:
        scalar = interpreter.TensorHandle(scalar.data, tl.int1)
    return _splat(builder, shape, scalar)
