"""Chooses a device's back end, and moves weights into and out of its layout."""

import functools
import os
import warnings

import torch

from ..formats import QuantizedTensor
from . import self_check
from .backend import Backend, PackedWeight
from .cpu.backend import CpuBackend
from .cpu.library import torch_parallel
from .cuda.backend import CudaBackend
from .cuda.gpu import Gpu
from .plain import PlainBackend
from .triton.backend import TritonBackend, target_of

# Fastest first.
BACKENDS: dict[str, Backend] = {
    backend.name: backend
    for backend in (
        CudaBackend("hopper", True),
        CudaBackend("mma", False),
        TritonBackend(),
        *map(CpuBackend, ("avx512bf16", "avx512", "avx2", "portable")),
        PlainBackend(),
    )
}


def backend_for(device: torch.device, activations: str | None = None) -> Backend:
    """The fastest that runs there and is right. FP4KIT_BACKEND puts one first, on its devices."""
    forced = os.environ.get("FP4KIT_BACKEND")
    if forced and forced not in BACKENDS:
        raise ValueError(f"FP4KIT_BACKEND is {forced!r}: choose one of {', '.join(BACKENDS)}")
    if device.type == "meta":
        return BACKENDS["torch"]
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    names = list(BACKENDS)
    if forced and BACKENDS[forced].device_type in (None, device.type):
        if obstacle := BACKENDS[forced].obstacle(device):
            raise NotImplementedError(f"FP4KIT_BACKEND={forced} cannot run on {device}: {obstacle}")
        names.insert(0, forced)
    elif reason := slowness(device):
        warnings.warn(f"fp4kit is slow on {device}: {reason}", stacklevel=1)
    elif activations == "fp4" and device.type == "cuda" and target_of(device).is_blackwell:
        names.insert(0, "triton")  # which alone uses its FP4 tensor cores
    return next(BACKENDS[name] for name in names if _is_usable(BACKENDS[name], device))


def has_kernels(device: torch.device) -> bool:
    return backend_for(device) is not BACKENDS["torch"]


def _is_usable(backend: Backend, device: torch.device) -> bool:
    if backend is BACKENDS["torch"]:  # the reference itself
        return True
    probe = self_check.probe_of(backend)
    return not backend.obstacle(device) and self_check.passes(backend.name, device, probe)


def cuda_gpu(device: torch.device) -> Gpu | None:
    """What our CUDA kernels are built for on this device, if they run there."""
    return _cuda_gpu(device, os.environ.get("FP4KIT_BACKEND")) if device.type == "cuda" else None


@functools.cache
def _cuda_gpu(device: torch.device, forced: str | None) -> Gpu | None:
    backend = backend_for(device)
    return backend.gpu(device.index) if isinstance(backend, CudaBackend) else None


def slowness(device: torch.device) -> str | None:
    """What keeps a device from the speed of the kernels, if anything does."""
    least_demanding = BACKENDS["portable" if device.type == "cpu" else "mma"]
    if obstacle := least_demanding.obstacle(device):
        if not BACKENDS["triton"].obstacle(device):
            return None if torch.version.hip else f"it takes the Triton kernels, because {obstacle}"
        return f"it takes the plain-torch path, because no kernel can run: {obstacle}"
    if device.type == "cpu" and torch_parallel() is None:
        return "the kernel has one thread, because it cannot join this torch's"
    return None


def pack(weight: QuantizedTensor, activations: str | None = None) -> PackedWeight:
    """Shuffle a weight for the device it is on."""
    # Outside inference mode the bytes get a version counter, which tells of later writes.
    with torch.inference_mode(False):
        return _settled(backend_for(weight.device, activations).pack(weight))


def unpack(weight: PackedWeight) -> QuantizedTensor:
    return BACKENDS[weight.backend].unpack(weight)


def move(
    weight: PackedWeight, device: torch.device, activations: str | None = None
) -> PackedWeight:
    """The weight on `device`, in the layout of the back end there."""
    if backend_for(device, activations).name == weight.backend:
        return _settled(weight._replace(data=weight.data.to(device)))
    # Reshuffle on the GPU's side of the move, where it is quick.
    if device.type == "cuda":
        weight = weight._replace(data=weight.data.to(device))
    return pack(unpack(weight).to(device), activations)


def _settled(weight: PackedWeight) -> PackedWeight:
    BACKENDS[weight.backend].settle(weight.data)
    return weight
