"""Copies between the host and a device that do not wait for the work in its queue."""

from collections.abc import Callable

import torch
from torch import Tensor

_MOST_INLINED_BYTES = 2**16


def sendable(tensor: Tensor) -> Tensor:
    """For a `non_blocking` copy to a GPU.

    CUDA puts a small one from pageable memory into the queue itself, which is faster than DMA.
    """
    return tensor if tensor.nbytes <= _MOST_INLINED_BYTES else tensor.pin_memory()


def send_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    return sendable(tensor).to(device, non_blocking=True) if device.type == "cuda" else tensor


def send_to_host(tensor: Tensor) -> Callable[[], Tensor]:
    return once_written(tensor.to("cpu", non_blocking=True, copy=True), tensor.device)


def once_written(copy: Tensor, device: torch.device) -> Callable[[], Tensor]:
    """The result waits for the work that is now in the queue, and not for what comes after it."""
    if device.type != "cuda":
        return lambda: copy
    event = torch.cuda.current_stream(device).record_event()

    def receive() -> Tensor:
        event.synchronize()
        return copy

    return receive
