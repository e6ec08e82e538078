"""A matrix for each block of a layer's input features, in one launch before the layer."""

import torch
from torch import Tensor

from .cuda.kernel import ACTIVATIONS
from .limits import MAX_FEATURES
from .linear import needs_operator
from .packing import cuda_gpu

_SIZES = range(8, 129, 8)


def is_block_transform(matrices: Tensor, features: int) -> bool:
    """Whether the kernel takes these, for an input of that many features."""
    size = matrices.shape[-1]
    fits = matrices.shape in ((size, size), (features // size, size, size)) and features % size == 0
    return fits and size in _SIZES and features <= MAX_FEATURES and matrices.dtype == torch.float32


def transform_blocks(x: Tensor, matrices: Tensor) -> Tensor | None:
    """x @ H / sqrt(n) for float32 H, [n, n] or [K / n, n, n], or None if that is torch's to do."""
    if not x.is_cuda or needs_operator(x, matrices) or x.dtype not in ACTIVATIONS or not x.numel():
        return None
    gpu = cuda_gpu(x.device)
    if gpu is None or matrices.device != x.device or not is_block_transform(matrices, x.shape[-1]):
        return None
    from .cuda.activations import transform  # needs cuda-bindings

    return transform(gpu, x, matrices)
