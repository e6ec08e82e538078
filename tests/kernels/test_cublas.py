"""When a product of many tokens goes through cuBLAS."""

import functools
import re

import pytest
import torch
from reference import (
    W4A8_TOLERANCE,
    assert_accurate,
    dense,
    error,
    product,
    random_weight,
    w4a8_operands,
)
from typer.testing import CliRunner

from fp4kit import kernels
from fp4kit.cli import app
from fp4kit.kernels import packing, self_check
from fp4kit.kernels.cuda import backend
from fp4kit.kernels.cuda.gpu import Gpu
from fp4kit.kernels.linear import fp8_linear

B200 = Gpu("sm_100", 148, 233472, False, 7.1e6)


@pytest.fixture
def launch_on_b200(nvrtc, monkeypatch):
    """What would multiply a long prompt there: a config for our kernel, or else cuBLAS's launch."""
    from fp4kit.kernels.cuda import gemm  # needs cuda-bindings

    monkeypatch.setattr(gemm, "Gemm", lambda config, *_, **__: config)
    monkeypatch.setattr(backend.CudaBackend, "gpu", lambda self, device: B200)

    def launch(activations, passes=True):
        monkeypatch.setattr(self_check, "passes", lambda *_: passes)
        problem = backend._Problem(0, "nvfp4", torch.bfloat16, (2048, 6144, 4096), activations)
        return backend.CudaBackend("mma", False)._launch(problem)

    return launch


@pytest.mark.parametrize("activations", [None, "fp4"])
def test_cublas_is_taken_only_if_it_passes_its_check(activations, launch_on_b200):
    assert isinstance(launch_on_b200(activations), functools.partial)
    assert launch_on_b200(activations, passes=False).kernel == "tiled_gemm"


def test_w4a8_goes_before_cublas_and_says_what_that_costs(launch_on_b200):
    with pytest.warns(UserWarning, match="faster without activations='fp8'"):
        assert launch_on_b200("fp8").fp8_input


@pytest.fixture
def eager_for_cublas(cuda, monkeypatch):
    """An untested card on which cuBLAS wins from 257 tokens on. The back end's caches are new."""
    name = kernels.backend_for(cuda).name
    fresh = type(packing.BACKENDS[name])(name, use_wgmma=name == "hopper")
    monkeypatch.setitem(packing.BACKENDS, name, fresh)
    monkeypatch.setattr(backend, "prefers_cublas", lambda gpu, config, size: size.tokens > 256)
    monkeypatch.setattr(self_check, "is_tested", lambda device: False)
    monkeypatch.setattr(self_check, "_faults", {(name, cuda): None})
    return cuda


def spoil_cublas(monkeypatch):
    from fp4kit.kernels.cuda import cublas  # needs cuda-bindings

    sound = cublas.expand

    def expand(*arguments):
        matrix, multipliers = sound(*arguments)
        return matrix.roll(1, 1), multipliers

    monkeypatch.setattr(cublas, "expand", expand)


@pytest.mark.parametrize("spoiled", [False, True])
def test_it_checks_itself_and_gives_way_to_our_kernel(spoiled, eager_for_cublas, monkeypatch):
    weight, x = random_weight("nvfp4", 96, 256), torch.randn(300, 256).bfloat16()
    operands = (x.to(eager_for_cublas), kernels.pack(weight.to(eager_for_cublas)))
    if spoiled:
        spoil_cublas(monkeypatch)
        with pytest.warns(UserWarning, match="cublas failed its self-check.*off by"):
            y = kernels.linear(*operands)
    else:
        y = kernels.linear(*operands)
    assert bool(self_check._faults["cublas", eager_for_cublas]) == spoiled
    assert_accurate(y, product(x, dense(weight)))


def test_w4a8_rounds_where_cublas_would_be_faster(eager_for_cublas):
    if not kernels.backend_for(eager_for_cublas).gpu(0).has_fp8:
        pytest.skip("needs FP8 tensor cores")
    weight, x = random_weight("nvfp4", 4096, 4096), torch.randn(2048, 4096).bfloat16()
    with pytest.warns(UserWarning, match="faster without activations='fp8'"):
        y = fp8_linear(x.to(eager_for_cublas), kernels.pack(weight.to(eager_for_cublas)))
    assert error(y[:64], product(*w4a8_operands(x[:64], weight))) < W4A8_TOLERANCE


@pytest.mark.gpu
def test_info_reports_its_check(monkeypatch):
    assert re.search("cublas +matches the", CliRunner().invoke(app, ["info", "--check"]).output)
    spoil_cublas(monkeypatch)
    result = CliRunner().invoke(app, ["info", "--check"])
    assert result.exit_code == 1 and re.search("cublas +WRONG", result.output)
