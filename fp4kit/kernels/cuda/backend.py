"""The back ends that run our CUDA kernels."""

import functools
import math
import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from ...formats import QuantizedTensor, get_format
from ..backend import Backend, Gate, Mode, PackedWeight
from ..limits import check_features, has_kernel, has_whole_tiles
from ..memory import is_settled, padded
from ..routing import Routing, table_length
from . import fp8_layout, layout
from .checks import has_cublas, has_w4a8
from .compiler import nvrtc_version
from .gpu import Gpu
from .heuristics import (
    choose_config,
    choose_grouped_config,
    prefers_cublas,
    size_of,
    tokens_per_expert_block,
)
from .kernel import ACTIVATIONS, Config
from .product import Launch, run


class _Problem(NamedTuple):
    """All that a launch is prepared from."""

    device: int
    format: str
    dtype: torch.dtype
    size: tuple[int, int, int]  # M, N and K. For experts, M counts pairs and N is each expert's
    activations: str | None = None
    routing: tuple[int, int, int] | None = None  # counts tokens, experts a token, and experts
    gate: Gate | None = None

    @classmethod
    def of(cls, x: Tensor, weight: PackedWeight, mode: Mode) -> "_Problem":
        size = (x.numel() // weight.columns, weight.rows // mode.experts, weight.columns)
        counts = None
        if mode.routing:
            tokens, top_k = mode.routing.positions.shape
            counts = (tokens, top_k, mode.experts)
        operands = (x.get_device(), weight.format, x.dtype, size)
        return cls(*operands, mode.activations, counts, mode.gate)


class CudaBackend(Backend):
    device_type = "cuda"

    def __init__(self, name: str, use_wgmma: bool) -> None:
        self.name, self._use_wgmma = name, use_wgmma
        self._linear = functools.lru_cache(maxsize=4096)(self._prepare_linear)
        self.gpu = functools.cache(self.gpu)  # type: ignore[method-assign]
        self._config = functools.lru_cache(maxsize=4096)(self._choose_config)
        self._launch = functools.lru_cache(maxsize=4096)(self._prepare_launch)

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
        launch, shape = self._linear(x.get_device(), x.shape, dtype, weight.format, weight.rows)
        y, data = x.new_empty(*shape), weight.data
        launch(padded(x, weight.columns, layout.PIECE_COLUMNS), data, bias, y, is_settled(data))
        return y

    def multiply(self, x: Tensor, weight: PackedWeight, bias: Tensor | None, mode: Mode) -> Tensor:
        if not _has_kernel(x.dtype, weight, mode):
            return super().multiply(x, weight, bias, mode)
        problem = _Problem.of(x, weight, mode)
        return run(self._launch(problem), self.gpu(problem.device), x, weight, bias, mode)

    def rounds_to_fp8(self, x: Tensor, weight: PackedWeight, mode: Mode) -> bool:
        if _has_kernel(x.dtype, weight, mode) and has_w4a8(self.gpu(x.get_device()), x.device):
            return self._config(_Problem.of(x, weight, mode)).fp8_input
        return super().rounds_to_fp8(x, weight, mode)

    def round_activations(
        self, x: Tensor, format: str, global_scale: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        if x.dtype not in ACTIVATIONS:
            return super().round_activations(x, format, global_scale)
        from .activations import round_activations

        gpu = self.gpu(x.get_device())
        values, multipliers = round_activations(gpu, x, get_format(format), global_scale)
        return values[:, : x.shape[1]], multipliers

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

    def _prepare_linear(
        self, device: int, shape: torch.Size, dtype: torch.dtype, format: str, rows: int
    ) -> tuple[Launch, tuple[int, ...]]:
        """What multiplies, and the result's shape."""
        *batch, columns = shape
        problem = _Problem(device, format, dtype, (math.prod(batch), rows, columns))
        return self._launch(problem), (*batch, rows)

    def _choose_config(self, problem: _Problem) -> Config:
        device, format, _, (tokens, rows, columns), activations, routing, _ = problem
        self.check_size(rows, columns)
        gpu, spec = self.gpu(device), get_format(format)
        if routing:
            return choose_grouped_config(gpu, spec, routing, rows, columns, activations)
        return choose_config(gpu, spec, tokens, rows, columns, activations)

    def _prepare_launch(self, problem: _Problem) -> Launch:
        from . import cublas
        from .gemm import Gemm

        device, format, dtype, (tokens, rows, columns), activations, routing, gate = problem
        gpu, spec, config = self.gpu(device), get_format(format), self._config(problem)
        groups = None
        if routing:
            block = tokens_per_expert_block(gpu, *routing)
            groups = (routing[2], table_length(tokens, routing[2], block))
        elif prefers_cublas(gpu, config, size_of(spec, *problem.size, activations)):
            if config.fp8_input:  # it rounds all the same, as a fused step does
                warnings.warn(
                    f"fp4kit: on cuda:{device}, long inputs are estimated to run faster without "
                    "activations='fp8', through cuBLAS, unless `optimize_decode` runs them.",
                    stacklevel=1,
                )
            elif has_cublas(gpu, torch.device("cuda", device)):
                return functools.partial(cublas.multiply, gpu, spec, (rows, columns))
        size, rounded = (tokens, (rows,), columns), activations == "fp4"
        return Gemm(config, gpu, device, spec, dtype, size, groups, gate, rounded=rounded)


def _has_kernel(dtype: torch.dtype, weight: PackedWeight, mode: Mode) -> bool:
    """A rounded input is not float16, so the weight's scales need not fit that."""
    takes_input = dtype in ACTIVATIONS if mode.activations else has_kernel(dtype, weight)
    return takes_input and (mode.routing is None or has_whole_tiles(weight, mode.experts))
