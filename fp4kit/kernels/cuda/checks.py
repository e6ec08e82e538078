"""The self-checks of W4A8 and of the way through cuBLAS, without which a back end still runs."""

import functools
from dataclasses import replace

import torch

from ...formats import FORMATS, Format
from .. import self_check
from ..backend import Mode
from ..plain import PlainBackend
from .gpu import Gpu
from .heuristics import choose_config
from .product import Launch, run

_TOKENS, _ROWS, _COLUMNS = 150, 64, 1056
_FP8_SLACK = 2  # FP8 tensor cores cut their sums short


def has_w4a8(gpu: Gpu, device: torch.device) -> bool:
    return gpu.has_fp8 and self_check.passes("w4a8", device, functools.partial(_w4a8_error, gpu))


def has_cublas(gpu: Gpu, device: torch.device) -> bool:
    return self_check.passes("cublas", device, functools.partial(_cublas_error, gpu))


def probes_of(gpu: Gpu) -> dict[str, self_check.Probe]:
    errors = {"cublas": _cublas_error} | ({"w4a8": _w4a8_error} if gpu.has_fp8 else {})
    return {name: functools.partial(error, gpu) for name, error in errors.items()}


def _w4a8_error(gpu: Gpu, device: torch.device) -> float:
    """Of a small product, with the config of a large one."""
    from .gemm import Gemm  # it needs cuda-bindings

    errors = []
    for format in FORMATS.values():
        config = replace(choose_config(gpu, format, 2048, 8192, 8192, "fp8"), row_blocks=1)
        size = (_TOKENS, (_ROWS,), _COLUMNS)
        launch = Gemm(config, gpu, device.index, format, torch.bfloat16, size)
        errors.append(_error(launch, gpu, device, format, torch.bfloat16, Mode("fp8")))
    return max(errors) / _FP8_SLACK


def _cublas_error(gpu: Gpu, device: torch.device) -> float:
    from . import cublas  # it needs cuda-bindings

    errors = []
    for format, dtype in zip(FORMATS.values(), (torch.float16, torch.bfloat16), strict=True):
        launch = functools.partial(cublas.multiply, gpu, format, (_ROWS, _COLUMNS))
        errors += [_error(launch, gpu, device, format, dtype, Mode(each)) for each in (None, "fp4")]
    return max(errors)


def _error(
    launch: Launch, gpu: Gpu, device: torch.device, format: Format, dtype: torch.dtype, mode: Mode
) -> float:
    """Against the plain back end, in float64."""
    from .convert import shuffle  # it needs cuda-bindings

    weight, reference = self_check.random_weight(format.name, _ROWS, _COLUMNS), PlainBackend()
    x = torch.randn(_TOKENS, _COLUMNS, generator=torch.Generator().manual_seed(1)).to(dtype)
    bias, plain = x[0, :_ROWS], reference.pack(weight)
    shuffled = plain._replace(data=shuffle(gpu.arch, weight.to(device))[0])
    found = run(launch, gpu, x.to(device), shuffled, bias.to(device), mode)
    return self_check.error(found, reference.multiply(x.double(), plain, bias.double(), mode))
