"""Launches a kernel of the decode step on the GPU that holds its operands."""

import torch
from torch import Tensor

from ..cuda.compiler import Variant
from ..cuda.gpu import Gpu
from ..packing import cuda_gpu


def has_kernels(device: torch.device) -> bool:
    return cuda_gpu(device) is not None


def gpu_of(tensor: Tensor) -> Gpu:
    gpu = cuda_gpu(tensor.device)
    assert gpu is not None
    return gpu


def vector(values: Tensor | None) -> dict[str, object]:
    """The fields of a Vector, in common/vector.cuh."""
    return {} if values is None else {"data": values, "is_wide": values.dtype == torch.float32}


def launch(
    variant: Variant,
    near: Tensor,
    grid: tuple[int, int, int],
    threads: int,
    argument: bytes,
    shared_bytes: int = 0,
) -> None:
    from ..cuda import driver

    launcher = driver.launcher(variant, near.get_device(), grid, threads, shared_bytes)
    launcher([argument], gpu_of(near).overlaps_launches)
