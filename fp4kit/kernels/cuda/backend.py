"""The back ends that run our CUDA kernels."""

import functools
import math
from collections.abc import Callable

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
from .heuristics import TOKEN_BUCKETS, choose_config, choose_grouped_config, tokens_per_expert_block
from .kernel import ACTIVATIONS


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
        return Gpu(arch, found.multi_processor_count, shared_bytes, self._use_wgmma)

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
        dense, multipliers = self._expand(weight, rows, torch.bfloat16)
        dense, format = dense.to(dtype), get_format(weight.format)
        if format.has_float_blocks:
            pieces, _ = layout.split(weight.data, format, weight.rows, weight.columns)
            tiles = slice(rows.start // layout.TILE_ROWS, layout.count_tiles(rows.stop))
            dense *= fp8_layout.significands(pieces[tiles])[: len(dense), : weight.columns]
        return dense.mul_(multipliers[:, None])

    def linear(self, x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
        dtype = x.dtype
        if dtype is not torch.bfloat16 and not has_kernel(dtype, weight):
            return super().linear(x, weight, bias)
        gemm, shape = self._linear(x.get_device(), x.shape, dtype, weight.format, weight.rows)
        y, data = x.new_empty(*shape), weight.data
        if gemm is None:
            self._prefill(x.reshape(-1, weight.columns), weight, bias, y)
        else:
            gemm(padded(x, weight.columns, layout.PIECE_COLUMNS), data, bias, y, is_settled(data))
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
            x.get_device(), x.shape, x.dtype, weight.format, weight.rows, True
        )
        y, data = x.new_empty(*shape), weight.data
        if gemm is None:
            self._prefill(values[:, : weight.columns], weight, bias, y, multipliers)
        else:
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
        rounded: bool = False,
    ) -> tuple[Callable[..., None] | None, tuple[int, ...]]:
        """The kernel, or None for cuBLAS, and the result's shape."""
        *batch, columns = shape
        tokens = math.prod(batch)
        # cuBLAS would need the weights rounded to 16 bits, if they do not fit those.
        if tokens > TOKEN_BUCKETS[-1] and not (
            self._use_wgmma or get_format(format).has_float_blocks
        ):
            return None, (*batch, rows)
        return self._gemm(device, format, dtype, tokens, rows, columns, rounded), (*batch, rows)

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
        return self._grouped(values, weight, bias, routing, gate, x.dtype, True, multipliers)

    def _grouped(
        self,
        x: Tensor,
        weight: PackedWeight,
        bias: Tensor | None,
        routing: Routing,
        gate: Gate | None,
        dtype: torch.dtype,
        rounded: bool = False,
        multipliers: Tensor | None = None,
    ) -> Tensor:
        rows, counts = weight.rows // routing.experts, (*routing.positions.shape, routing.experts)
        y = x.new_empty(len(x), rows // 2 if gate else rows, dtype=dtype)
        size = (len(x), rows, weight.columns)
        gemm = self._gemm(x.get_device(), weight.format, dtype, *size, rounded, counts, gate)
        gemm(x, weight.data, bias, y, True, routing.table.data_ptr(), _address(multipliers))
        return y

    def _prepare_gemm(
        self,
        device: int,
        format: str,
        dtype: torch.dtype,
        tokens: int,
        rows: int,
        columns: int,
        rounded: bool,
        routing: tuple[int, int, int] | None = None,
        gate: Gate | None = None,
    ) -> Callable[..., None]:
        from .gemm import Gemm

        self.check_size(rows, columns)
        gpu, spec, size = self.gpu(device), get_format(format), (tokens, (rows,), columns)
        if routing is None:
            config = choose_config(gpu, spec, tokens, rows, columns, rounded=rounded)
            return Gemm(config, gpu, device, spec, dtype, size, rounded=rounded)
        config = choose_grouped_config(gpu, spec, routing, rows, columns)
        blocks = table_length(tokens, routing[2], tokens_per_expert_block(gpu, *routing))
        return Gemm(
            config, gpu, device, spec, dtype, size, (routing[2], blocks), gate, rounded=rounded
        )

    def _expand(
        self, weight: PackedWeight, rows: slice, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        from .convert import expand

        arch, format = self.gpu(weight.data.get_device()).arch, get_format(weight.format)
        return expand(arch, weight.data, format, (weight.rows, weight.columns), rows, dtype)

    def _prefill(
        self,
        flat: Tensor,
        weight: PackedWeight,
        bias: Tensor | None,
        y: Tensor,
        token_multipliers: Tensor | None = None,
    ) -> None:
        """cuBLAS over decoded rows. It returns float32, so that there is still one rounding."""
        y, shift = y.view(-1, weight.rows), y.new_zeros(weight.rows) if bias is None else bias
        step = max(1, 2**26 // max(weight.columns, 2 * len(flat)) // 128) * 128  # about 128 MiB
        for start in range(0, weight.rows, step):
            rows = slice(start, min(start + step, weight.rows))
            dense, multipliers = self._expand(weight, rows, flat.dtype)
            with torch.autocast("cuda", enabled=False):
                sums = torch.mm(flat, dense.T, out_dtype=torch.float32)
                if token_multipliers is not None:
                    sums *= token_multipliers
                torch.addcmul(shift[rows], sums, multipliers, out=y[:, rows])


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
