"""What fp4kit runs on here."""

import platform
from importlib import metadata

import torch
from torch import nn

from .. import kernels
from ..kernels.cuda import compiler
from .packed import PackedModule
from .report import model_bytes, readable_bytes

_PACKAGES = ("torch", "transformers", "accelerate", "safetensors", "cuda-bindings")


def describe() -> dict[str, str]:
    """Devices with their back ends, then versions."""
    facts = {}
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        backend = kernels.backend_for(torch.device("cuda", index))
        facts[f"cuda:{index}"] = (
            f"{gpu.name}, compute capability {gpu.major}.{gpu.minor}, "
            f"{gpu.total_memory / 2**30:.0f} GiB; back end: {backend.name}"
        )
    backend = kernels.backend_for(torch.device("cpu"))
    facts["cpu"] = (
        f"{platform.machine()}, {torch.get_num_threads()} threads; "
        f"back end: {backend.name} (exact, but slower than dense weights)"
    )
    facts["python"] = platform.python_version()
    facts |= {package: _version(package) for package in _PACKAGES}
    try:
        facts["nvrtc"] = "{}.{}".format(*compiler.nvrtc_version())
    except (ImportError, RuntimeError):
        facts["nvrtc"] = "not installed"
    return facts | {"kernel cache": str(compiler.cache_folder())}


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def summarize(model: nn.Module) -> str:
    """One line on how a model will run."""
    layers = [module for module in model.modules() if isinstance(module, PackedModule)]
    size = readable_bytes(model_bytes(model))
    if not layers:
        return f"{size}, with no FP4 layers: --format quantizes a dense model"
    formats = " and ".join(sorted({layer.packed_weight().format for layer in layers}))
    backend = layers[0].packed_weight().backend
    return (
        f"{size}, with {len(layers)} {formats} layers on {layers[0].packed.device}; "
        f"back end: {backend}{' (exact, but slow)' if backend == 'torch' else ''}"
    )
