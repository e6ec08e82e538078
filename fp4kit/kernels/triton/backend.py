"""The back end for AMD GPUs, for NVIDIA ones without NVRTC, and for W4A4 on Blackwell."""

import functools
from importlib.util import find_spec

import torch
from torch import Tensor

from ...formats import QuantizedTensor, get_format
from ..backend import Backend, Mode, PackedWeight
from ..limits import check_features, has_kernel
from ..memory import aligned
from . import layout
from .config import Target, choose_config, token_block

_ELEMENTS = 1024  # that a program of the small kernels takes


@functools.cache
def target_of(device: torch.device) -> Target:
    found = torch.cuda.get_device_properties(device)
    arch = (
        found.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{found.major}{found.minor}"
    )
    return Target(arch, found.multi_processor_count)


class TritonBackend(Backend):
    name = "triton"
    device_type = "cuda"

    def obstacle(self, device: torch.device) -> str | None:
        if device.type != "cuda":
            return "it needs an NVIDIA or AMD GPU"
        if not torch.version.hip and torch.cuda.get_device_capability(device) < (8, 0):
            return "it needs compute capability 8.0 or more"
        return None if find_spec("triton") else "Triton is not installed"

    def holds(self, data: Tensor) -> bool:
        return data.is_cuda

    def check_size(self, rows: int, columns: int) -> None:
        check_features(rows, columns)

    def pack(self, weight: QuantizedTensor) -> PackedWeight:
        weight.check_finite()
        data, fits = layout.shuffle(weight)
        return PackedWeight(data, self.name, weight.format, weight.shape[0], weight.shape[1], fits)

    def unpack(self, weight: PackedWeight) -> QuantizedTensor:
        return layout.unshuffle(weight, slice(0, weight.rows))

    def dense_rows(self, weight: PackedWeight, rows: slice, dtype: torch.dtype) -> Tensor:
        return layout.unshuffle(weight, rows).dequantize(dtype)

    def tokens_per_block(self, device: torch.device, tokens: int, top_k: int, experts: int) -> int:
        return token_block(min(tokens, 2 * tokens * top_k // experts, 64))

    def linear(self, x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
        return self.multiply(x, weight, bias, Mode())

    def multiply(self, x: Tensor, weight: PackedWeight, bias: Tensor | None, mode: Mode) -> Tensor:
        from . import gemm  # imports Triton

        activations, input_scales, routing, gate = mode
        rounded, experts = activations == "fp4", mode.experts
        if not has_kernel(x.dtype, weight._replace(fits_16_bits=True) if rounded else weight):
            return super().multiply(x, weight, bias, mode)
        flat, format = aligned(x.reshape(-1, weight.columns)), get_format(weight.format)
        size = tokens, rows, columns = len(flat), weight.rows // experts, weight.columns
        block = None
        if routing:
            routed, top_k = routing.positions.shape
            block = self.tokens_per_block(x.device, routed, top_k, experts)
        config = choose_config(target_of(x.device), format, size, rounded, block)
        y = flat.new_empty((tokens, rows), dtype=torch.float32 if gate else x.dtype)
        is_split = config.split_k > 1
        partials = (
            flat.new_empty((config.split_k, tokens, rows), dtype=torch.float32) if is_split else y
        )
        token_blocks = len(routing.table) if routing else -(-tokens // config.tokens)

        with torch.cuda.device_of(flat):
            token_scales = None
            if rounded and format.has_global_scale and input_scales is not None:
                token_scales = input_scales.flatten().expand(tokens).contiguous()
            elif rounded and format.has_global_scale:
                token_scales = flat.new_empty(tokens, dtype=torch.float32)
                gemm.own_global_scales[(tokens,)](flat, token_scales, columns, _ELEMENTS)
            gemm.gemm[token_blocks, -(-rows // config.rows), config.split_k](
                *(flat, *layout.split(weight), token_scales, None if is_split else bias),
                *(routing and routing.table, partials, *size),
                *(format.code_bits, format.block_size, rounded, config.dot_scaled, *config[:3]),
                num_warps=config.warps,
                num_stages=config.stages,
            )
            if is_split:
                grid = (-(-y.numel() // _ELEMENTS),)
                gemm.add_up[grid](partials, bias, y, config.split_k, y.numel(), rows, _ELEMENTS)
        return gate(y).to(x.dtype) if gate else y.view(*x.shape[:-1], rows)
