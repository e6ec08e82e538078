"""Tensors as the kernels' loads need them."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def aligned(tensor: Tensor) -> Tensor:
    """Contiguous, from a multiple of 16 bytes on."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def padded(x: Tensor, columns: int, multiple: int) -> Tensor:
    """Aligned, with zeros after its `columns` up to a multiple."""
    spare = -columns % multiple
    return aligned(pad(x, (0, spare)) if spare else x)
