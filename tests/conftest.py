import ctypes
import dataclasses
import os
import platform

import pytest
import torch

from fp4kit.kernels import packing
from fp4kit.kernels.cpu import widening
from fp4kit.kernels.cuda import compiler
from fp4kit.kernels.cuda.backend import CudaBackend

NO_GPU = "needs an NVIDIA GPU"
CPU_BACKENDS = ["avx512bf16", "avx512", "avx2", "portable", "torch"]
CUDA_BACKENDS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("hopper", "mma", "ampere")]
TRITON = pytest.param("triton", marks=pytest.mark.gpu)


class AmpereBackend(CudaBackend):
    """The mma back end as an sm_86 card gets it, through PTX that any later GPU can run."""

    def gpu(self, device):
        return dataclasses.replace(super().gpu(device), arch="compute_80", shared_bytes=102400)


def force_backend(name, monkeypatch):
    if name == "ampere":
        monkeypatch.setitem(packing.BACKENDS, name, AmpereBackend(name, use_wgmma=False))
    device = torch.device("cpu" if name in CPU_BACKENDS else "cuda:0")
    if obstacle := packing.BACKENDS[name].obstacle(device):
        if name == "portable" and os.environ.get("CI"):
            pytest.fail(obstacle)
        pytest.skip(obstacle)
    monkeypatch.setenv("FP4KIT_BACKEND", name)
    return device


@pytest.fixture(params=[*CPU_BACKENDS, *CUDA_BACKENDS, TRITON])
def device(request, monkeypatch):
    """Each back end in turn."""
    return force_backend(request.param, monkeypatch)


@pytest.fixture(params=CPU_BACKENDS[:-1])
def cpu(request, monkeypatch):
    """Each instruction set of the C kernel."""
    return force_backend(request.param, monkeypatch)


@pytest.fixture(params=[*CUDA_BACKENDS, TRITON])
def gpu(request, monkeypatch):
    return force_backend(request.param, monkeypatch)


@pytest.fixture(params=CUDA_BACKENDS)
def cuda(request, monkeypatch):
    """Each back end that runs our CUDA kernels."""
    return force_backend(request.param, monkeypatch)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def any_device(request):
    """Each device, with its own choice of back end."""
    return torch.device(request.param)


@pytest.fixture
def slow_bfloat16(monkeypatch):
    """As on a CPU without AVX-512 BF16 or AMX."""
    monkeypatch.setattr(widening, "multiplies_bfloat16_natively", lambda: False)


@pytest.fixture
def nvrtc():
    try:
        compiler.nvrtc_version()
    except (ImportError, RuntimeError):
        if os.environ.get("CI"):
            raise
        pytest.skip("needs NVRTC")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def pytest_configure():
    """Left alone, glibc maps and clears fresh pages for every large tensor."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        for option in (trim_threshold, mmap_threshold):
            ctypes.CDLL(None).mallopt(option, 1 << 30)


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason=NO_GPU))


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", [])
    count = sum(NO_GPU in str(report.longrepr) for report in skipped)
    terminalreporter.write_line(f"{count} tests were skipped for want of a GPU")
