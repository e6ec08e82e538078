"""What fp4kit runs on here."""

import platform
import warnings
from collections.abc import Iterator
from importlib import metadata

import torch
from torch import nn

from .. import kernels
from ..kernels import packing, self_check
from ..kernels.cuda import checks, compiler
from ..plugin.patch.expanding import packed_weights
from ..plugin.patch.report import model_bytes, readable_bytes

_PACKAGES = ("torch", "transformers", "accelerate", "safetensors", "cuda-bindings", "triton")


def describe() -> dict[str, str]:
    """Devices with their back ends, then versions."""
    facts = {}
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        facts[f"cuda:{index}"] = (
            f"{gpu.name}, compute capability {gpu.major}.{gpu.minor}, "
            f"{gpu.total_memory / 2**30:.0f} GiB; {_backend_on(torch.device('cuda', index))}"
        )
    threads = torch.get_num_threads()
    facts["cpu"] = f"{platform.machine()}, {threads} threads; {_backend_on(torch.device('cpu'))}"
    facts["python"] = platform.python_version()
    facts |= {package: _version(package) for package in _PACKAGES}
    try:
        facts["nvrtc"] = "{}.{}".format(*compiler.nvrtc_version())
    except (ImportError, RuntimeError):
        facts["nvrtc"] = "not installed"
    return facts | {"kernel cache": str(compiler.cache_folder())}


def _backend_on(device: torch.device) -> str:
    with warnings.catch_warnings(action="ignore"):  # the notes below repeat its warnings
        name, reason = kernels.backend_for(device).name, kernels.slowness(device)
        rounded = kernels.backend_for(device, "fp4").name
    notes = [f"{rounded} for W4A4"] * (rounded != name) + [f"slow: {reason}"] * bool(reason)
    notes += [f"{failed} failed its self-check" for failed in self_check.failures(device)]
    return f"back end: {name}" + (f" ({'; '.join(notes)})" if notes else "")


def check() -> Iterator[tuple[str, str | None]]:
    """Each back end and operator that can run here, and its fault against the reference, if any."""
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    for device in (*gpus, torch.device("cpu")):
        probes = {
            name: self_check.probe_of(backend)
            for name, backend in packing.BACKENDS.items()
            if backend.device_type == device.type and not backend.obstacle(device)
        }
        if gpu := packing.cuda_gpu(device):
            probes |= self_check.OPERATORS | checks.probes_of(gpu)
        for name, probe in probes.items():
            yield f"{device} {name}", self_check.fault(device, probe)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def summarize(model: nn.Module) -> str:
    """One line on how a model will run."""
    layers = list(packed_weights(model))
    size = readable_bytes(model_bytes(model))
    if not layers:
        return f"{size}, with no FP4 layers: --format quantizes a dense model"
    formats = " and ".join(sorted({layer.packed_weight().format for layer in layers}))
    backend = layers[0].packed_weight().backend
    return (
        f"{size}, with {len(layers)} {formats} layers on {layers[0].packed.device}; "
        f"back end: {backend}{' (exact, but slow)' if backend == 'torch' else ''}"
    )
