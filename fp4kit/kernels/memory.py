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


def is_settled(data: Tensor) -> bool:
    """Whether these bytes were already in place when this was last asked.

    A kernel that overlaps the one before reads its weights early, so the first launch after a
    write to them must not overlap.
    """
    state = (data.data_ptr(), 0 if data.is_inference() else data._version)
    if data.__dict__.get("_fp4kit_state") == state:
        return True
    data.__dict__["_fp4kit_state"] = state
    return False
