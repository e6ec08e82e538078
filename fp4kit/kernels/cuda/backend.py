"""The back ends that run our CUDA kernels."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from ...formats import QuantizedTensor, get_format
from ..backend import Backend, Gate, PackedWeight
from ..limits import check_features, has_kernel, has_whole_tiles
from ..memory import is_settled, padded
from ..routing import Routing, pair_scales, table_length
from . import fp8_layout, layout
from .compiler import nvrtc_version
from .gpu import Gpu
from .heuristics import (
    choose_config,
    choose_grouped_config,
    prefers_cublas,
    size_of,
    tokens_per_expert_block,
)
from .kernel import ACTIVATIONS
from .w4a8 import has_w4a8


class CudaBackend(Backend):
    device_type = "cuda"

    def __init__(self, name: str, use_wgmma: bool) -> None:
        self.name, self._use_wgmma = name, use_wgmma
        self._linear = functools.lru_cache(maxsize=4096)(self._prepare_linear)
        self.gpu = functools.cache(self.gpu)  # type: ignore[method-assign]
        self._gemm = functools.lru_cache(maxsize=4096)(self._prepare_gemm)

    def obstacle(self, device: torch.device) -> str | None:
        if device.type != "cuda" or torch.version.hip:
            return "it needs an NVIDIA GPU"
        capability = torch.cuda.get_device_capability(device)
        if capability < (8, 0) or (self._use_wgmma and capability != (9, 0)):
            needed = "9.0" if self._use_wgmma else "8.0 or more"
            return f"it needs compute capability {needed}, not {capability[0]}.{capability[1]}"
        try:
            nvrtc_version()
        except (ImportError, RuntimeError) as error:
            return f"NVRTC is missing; install cuda-bindings and nvidia-cuda-nvrtc ({error})"
        return None

    def holds(self, data: Tensor) -> bool:
        return data.is_cuda

    def gpu(self, device: int) -> Gpu:
        found = torch.cuda.get_device_properties(device)
        arch = f"sm_{found.major}{found.minor}{'a' if self._use_wgmma else ''}"
        shared_bytes = found.shared_memory_per_multiprocessor
        # Two transfers a clock, of which kernels reach 92.5%. Unified memory may report no clock.
        peak = found.memory_clock_rate / 1e3 * 2 * found.memory_bus_width / 8
        bandwidth = max(round(0.925 * peak, -5), 2e5)
        return Gpu(arch, found.multi_processor_count, shared_bytes, self._use_wgmma, bandwidth)

    def check_size(self, rows: int, columns: int) -> None:
        check_features(rows, columns)

    def pack(self, weight: QuantizedTensor) -> PackedWeight:
        from .convert import shuffle  # needs cuda-bindings, which a CPU build of torch lacks

        data, fits = shuffle(self.gpu(weight.device.index).arch, weight)
        return PackedWeight(data, self.name, weight.format, weight.shape[0], weight.shape[1], fits)

    def unpack(self, weight: PackedWeight) -> QuantizedTensor:
        format = get_format(weight.format)
        unshuffle = layout.unshuffle if format.code_bits == 4 else fp8_layout.unshuffle
        return unshuffle(weight.data, format, weight.rows, weight.columns)

    def settle(self, data: Tensor) -> None:
        if data.is_cuda:
            torch.cuda.current_stream(data.device).synchronize()
            is_settled(data)

    def dense_rows(self, weight: PackedWeight, rows: slice, dtype: torch.dtype) -> Tensor:
        from .convert import expand

        arch, format = self.gpu(weight.data.get_device()).arch, get_format(weight.format)
        shape = (weight.rows, weight.columns)
        dense, multipliers = expand(arch, weight.data, format, shape, rows, torch.bfloat16)
        dense = dense[: len(multipliers), : weight.columns].to(dtype)
        if format.has_float_blocks:
            pieces, _ = layout.split(weight.data, format, weight.rows, weight.columns)
            tiles = slice(rows.start // layout.TILE_ROWS, layout.count_tiles(rows.stop))
            dense *= fp8_layout.significands(pieces[tiles])[: len(dense), : weight.columns]
        return dense.mul_(multipliers[:, None] * layout.CORRECTIONS[format][0])

    def linear(self, x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
        dtype = x.dtype
        if dtype is not torch.bfloat16 and not has_kernel(dtype, weight):
            return super().linear(x, weight, bias)
        gemm, shape = self._linear(x.get_device(), x.shape, dtype, weight.format, weight.rows)
        y, data = x.new_empty(*shape), weight.data
        gemm(padded(x, weight.columns, layout.PIECE_COLUMNS), data, bias, y, is_settled(data))
        return y

    def fp8_linear(self, x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
        from .activations import round_to_fp8

        device = x.get_device()
        if x.dtype not in ACTIVATIONS or not has_w4a8(self.gpu(device), x.device):
            return super().fp8_linear(x, weight, bias)
        gemm, shape = self._linear(device, x.shape, x.dtype, weight.format, weight.rows, "fp8")
        if not _takes_fp8(gemm):
            return self.linear(x, weight, bias)
        values, multipliers = round_to_fp8(self.gpu(device), x.reshape(-1, weight.columns))
        y, data = x.new_empty(*shape), weight.data
        gemm(values, data, bias, y, is_settled(data), 0, multipliers.data_ptr())
        return y

    def round_activations(
        self, x: Tensor, format: str, global_scale: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        if x.dtype not in ACTIVATIONS:
            return super().round_activations(x, format, global_scale)
        values, multipliers = self._round(x, format, global_scale)
        return values[:, : x.shape[1]], multipliers

    def rounded_linear(
        self, x: Tensor, weight: PackedWeight, bias: Tensor | None, input_scale: Tensor | None
    ) -> Tensor:
        if x.dtype not in ACTIVATIONS:
            return super().rounded_linear(x, weight, bias, input_scale)
        values, multipliers = self._round(x.reshape(-1, weight.columns), weight.format, input_scale)
        gemm, shape = self._linear(
            x.get_device(), x.shape, x.dtype, weight.format, weight.rows, "fp4"
        )
        y, data = x.new_empty(*shape), weight.data
        gemm(values, data, bias, y, is_settled(data), 0, _address(multipliers))
        return y

    def _round(
        self, x: Tensor, format: str, global_scales: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        from .activations import round_activations

        return round_activations(self.gpu(x.get_device()), x, get_format(format), global_scales)

    def _prepare_linear(
        self,
        device: int,
        shape: torch.Size,
        dtype: torch.dtype,
        format: str,
        rows: int,
        activations: str | None = None,
    ) -> tuple[Any, tuple[int, ...]]:
        """What multiplies, and the result's shape."""
        *batch, columns = shape
        size = (math.prod(batch), rows, columns)
        return self._gemm(device, format, dtype, *size, activations), (*batch, rows)

    def tokens_per_block(self, device: torch.device, tokens: int, top_k: int, experts: int) -> int:
        return tokens_per_expert_block(self.gpu(device.index), tokens, top_k, experts)

    def route(self, x: Tensor, chosen: Tensor, experts: int) -> tuple[Tensor, Routing]:
        if x.dtype not in ACTIVATIONS:
            return super().route(x, chosen, experts)
        from .routing import route

        return route(self.gpu(x.get_device()), x, chosen.long().contiguous(), experts)

    def combine(self, y: Tensor, routing: Routing, weights: Tensor) -> Tensor:
        if y.dtype not in ACTIVATIONS:
            return super().combine(y, routing, weights)
        from .routing import combine

        weights = weights if weights.dtype == y.dtype else weights.float()
        return combine(self.gpu(y.get_device()), y, routing, weights.contiguous())

    def grouped_linear(
        self,
        x: Tensor,
        weight: PackedWeight,
        bias: Tensor | None,
        routing: Routing,
        gate: Gate | None,
    ) -> Tensor:
        if not (has_kernel(x.dtype, weight) and has_whole_tiles(weight, routing.experts)):
            return super().grouped_linear(x, weight, bias, routing, gate)
        inputs = padded(x, weight.columns, layout.PIECE_COLUMNS)
        return self._grouped(inputs, weight, bias, routing, gate, x.dtype)

    def rounded_grouped_linear(
        self,
        x: Tensor,
        weight: PackedWeight,
        bias: Tensor | None,
        routing: Routing,
        gate: Gate | None,
        input_scales: Tensor | None,
    ) -> Tensor:
        if x.dtype not in ACTIVATIONS or not has_whole_tiles(weight, routing.experts):
            return super().rounded_grouped_linear(x, weight, bias, routing, gate, input_scales)
        values, multipliers = self._round(
            x, weight.format, pair_scales(input_scales, routing, len(x))
        )
        return self._grouped(values, weight, bias, routing, gate, x.dtype, "fp4", multipliers)

    def fp8_grouped_linear(
        self,
        x: Tensor,
        weight: PackedWeight,
        bias: Tensor | None,
        routing: Routing,
        gate: Gate | None,
    ) -> Tensor:
        from .activations import round_to_fp8

        gpu = self.gpu(x.get_device())
        if x.dtype not in ACTIVATIONS or not (
            has_w4a8(gpu, x.device) and has_whole_tiles(weight, routing.experts)
        ):
            return super().fp8_grouped_linear(x, weight, bias, routing, gate)
        if not _takes_fp8(self._grouped_gemm(x, weight, routing, gate, x.dtype, "fp8")):
            return self.grouped_linear(x, weight, bias, routing, gate)
        values, multipliers = round_to_fp8(gpu, x)
        return self._grouped(values, weight, bias, routing, gate, x.dtype, "fp8", multipliers)

    def _grouped(
        self,
        x: Tensor,
        weight: PackedWeight,
        bias: Tensor | None,
        routing: Routing,
        gate: Gate | None,
        dtype: torch.dtype,
        activations: str | None = None,
        multipliers: Tensor | None = None,
    ) -> Tensor:
        rows = weight.rows // routing.experts
        y = x.new_empty(len(x), rows // 2 if gate else rows, dtype=dtype)
        gemm = self._grouped_gemm(x, weight, routing, gate, dtype, activations)
        gemm(x, weight.data, bias, y, True, routing.table.data_ptr(), _address(multipliers))
        return y

    def _grouped_gemm(
        self,
        x: Tensor,
        weight: PackedWeight,
        routing: Routing,
        gate: Gate | None,
        dtype: torch.dtype,
        activations: str | None,
    ) -> Any:
        size = (len(x), weight.rows // routing.experts, weight.columns)
        counts = (*routing.positions.shape, routing.experts)
        return self._gemm(x.get_device(), weight.format, dtype, *size, activations, counts, gate)

    def _prepare_gemm(
        self,
        device: int,
        format: str,
        dtype: torch.dtype,
        tokens: int,
        rows: int,
        columns: int,
        activations: str | None,
        routing: tuple[int, int, int] | None = None,
        gate: Gate | None = None,
    ) -> Any:
        from . import cublas
        from .gemm import Gemm

        self.check_size(rows, columns)
        gpu, spec, groups = self.gpu(device), get_format(format), None
        if routing is None:
            product = (spec, tokens, rows, columns, activations)
            config = choose_config(gpu, *product)
            if prefers_cublas(gpu, config, size_of(*product)):
                return functools.partial(cublas.multiply, gpu, spec, (rows, columns))
        else:
            config = choose_grouped_config(gpu, spec, routing, rows, columns, activations)
            block = tokens_per_expert_block(gpu, *routing)
            groups = (routing[2], table_length(tokens, routing[2], block))
        size, rounded = (tokens, (rows,), columns), activations == "fp4"
        return Gemm(config, gpu, device, spec, dtype, size, groups, gate, rounded=rounded)


def _takes_fp8(gemm: Any) -> bool:
    return hasattr(gemm, "config") and gemm.config.fp8_input


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
