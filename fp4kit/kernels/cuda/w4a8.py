"""Whether a GPU may run W4A8. Only Hopper's FP8 tensor cores have run the tests."""

from dataclasses import replace

import torch

from ...formats import FORMATS, narrowed, round_to_fp8
from .. import self_check
from .gpu import Gpu
from .heuristics import choose_config

_SLACK = 2  # FP8 tensor cores cut their sums short


def has_w4a8(gpu: Gpu, device: torch.device) -> bool:
    return gpu.has_fp8 and self_check.passes("w4a8", device, probe_of(gpu))


def probe_of(gpu: Gpu) -> self_check.Probe:
    return lambda device: max(_error(gpu, device, format) for format in FORMATS) / _SLACK


def _error(gpu: Gpu, device: torch.device, format: str) -> float:
    """Of a small product, with the config of a large one."""
    from . import activations, convert, gemm  # they need cuda-bindings

    weight = self_check.random_weight(format, 64, 1056)
    x = torch.randn(150, 1056, generator=torch.Generator().manual_seed(1)).bfloat16()
    config = replace(choose_config(gpu, weight.spec, 2048, 8192, 8192, "fp8"), row_blocks=1)
    launch = gemm.Gemm(config, gpu, device.index, weight.spec, x.dtype, (150, (64,), 1056))
    data, y = convert.shuffle(gpu.arch, weight.to(device))[0], x.new_empty(150, 64, device=device)
    values, multipliers = activations.round_to_fp8(gpu, x.to(device))
    launch(values, data, None, y, False, 0, multipliers.data_ptr())
    values, multipliers = round_to_fp8(x)
    wanted = values.double() @ narrowed(weight).dequantize(torch.float64).T * multipliers
    return self_check.error(y, wanted)
