"""Chooses a device's back end, and moves weights into and out of its layout."""

import os
import warnings

import torch

from ..formats import FP4Tensor
from .backend import Backend, PackedWeight
from .cuda.backend import CudaBackend
from .plain import PlainBackend

# Fastest first.
BACKENDS: dict[str, Backend] = {
    backend.name: backend
    for backend in (CudaBackend("hopper", True), CudaBackend("mma", False), PlainBackend())
}


def backend_for(device: torch.device) -> Backend:
    """The fastest that runs there. FP4KIT_BACKEND overrides the choice for GPUs."""
    forced = os.environ.get("FP4KIT_BACKEND")
    if forced and forced not in BACKENDS:
        raise ValueError(f"FP4KIT_BACKEND is {forced!r}: choose one of {', '.join(BACKENDS)}")
    if device.type in ("cpu", "meta"):
        return BACKENDS["torch"]
    if forced:
        if obstacle := BACKENDS[forced].obstacle(device):
            raise RuntimeError(f"FP4KIT_BACKEND={forced} cannot run on {device}: {obstacle}")
        return BACKENDS[forced]
    chosen = next(backend for backend in BACKENDS.values() if not backend.obstacle(device))
    if chosen.name == "torch":
        warnings.warn(
            f"fp4kit takes its slow plain-torch path on {device}, where no kernel can run: "
            f"{BACKENDS['mma'].obstacle(device)}",
            stacklevel=1,
        )
    return chosen


def pack(weight: FP4Tensor) -> PackedWeight:
    """Shuffle a weight for the device it is on."""
    # Outside inference mode the bytes get a version counter, which tells of later writes.
    with torch.inference_mode(False):
        return _settled(backend_for(weight.device).pack(weight))


def unpack(weight: PackedWeight) -> FP4Tensor:
    return BACKENDS[weight.backend].unpack(weight)


def move(weight: PackedWeight, device: torch.device) -> PackedWeight:
    """The weight on `device`, in the layout of the back end there."""
    if backend_for(device).name == weight.backend:
        return _settled(weight._replace(data=weight.data.to(device)))
    # Reshuffle on the GPU's side of the move, where it is quick.
    if device.type == "cuda":
        weight = weight._replace(data=weight.data.to(device))
    return pack(unpack(weight).to(device))


def _settled(weight: PackedWeight) -> PackedWeight:
    BACKENDS[weight.backend].settle(weight.data)
    return weight
