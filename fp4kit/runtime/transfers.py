"""Copies between the host and a device that do not wait for the work in its queue."""

from collections.abc import Callable

import torch
from torch import Tensor


def send_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def send_to_host(tensor: Tensor) -> Callable[[], Tensor]:
    """The result waits for this copy, and not for what is launched after it."""
    copy = tensor.to("cpu", non_blocking=True, copy=True)
    if not tensor.is_cuda:
        return lambda: copy
    event = torch.cuda.Event()
    event.record(torch.cuda.current_stream(tensor.device))

    def receive() -> Tensor:
        event.synchronize()
        return copy

    return receive
