"""Back ends on hardware that the tests never ran on."""

import re

import pytest
import torch
from reference import assert_accurate, dense, make_layer, product, random_weight
from typer.testing import CliRunner

from fp4kit import kernels
from fp4kit.cli import app
from fp4kit.kernels import packing, self_check
from fp4kit.kernels.plain import PlainBackend
from fp4kit.kernels.triton.config import Target


@pytest.fixture(autouse=True)
def unknown_hardware(monkeypatch):
    monkeypatch.setattr(self_check, "is_tested", lambda device: False)
    monkeypatch.setattr(self_check, "_faults", {})


def test_every_back_end_passes(device):
    backend = packing.BACKENDS[kernels.backend_for(device).name]
    state = torch.get_rng_state()
    assert self_check.fault(device, self_check.probe_of(backend)) is None
    assert not any(self_check._faults.values()) and torch.equal(torch.get_rng_state(), state)


def swap_two_rows(y):
    return y[..., [1, 0, *range(2, y.shape[-1])]]


def crash(*_):
    raise RuntimeError("no such instruction")


@pytest.mark.parametrize("kind", ["linear", "activations", "routing"])
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (swap_two_rows, "off by"),
        (lambda y: y * torch.nan, "off by inf"),
        (crash, "no such instruction"),
    ],
)
def test_a_broken_back_end_warns_once_and_gives_way(kind, spoil, cause, any_device, monkeypatch):
    broken = kernels.backend_for(any_device)
    if type(broken) is PlainBackend:
        pytest.skip("needs a kernel")
    method = "linear" if kind == "linear" else "multiply"
    sound = getattr(broken, method)

    def spoiled(*arguments):
        y = sound(*arguments)
        return spoil(y) if kind == "linear" or getattr(arguments[-1], kind) else y

    monkeypatch.setattr(broken, method, spoiled)
    self_check._faults.clear()

    weight, x = random_weight("nvfp4", 64, 128), torch.randn(20, 128).bfloat16()
    with pytest.warns(UserWarning, match=f"{broken.name} failed its self-check.*{cause}") as caught:
        layers = [make_layer(weight, any_device) for _ in range(2)]
    assert len(caught) == 1 and layers[1].packed_weight().backend != broken.name
    assert_accurate(layers[0](x.to(any_device)), product(x, dense(weight)))


@pytest.mark.gpu
def test_the_other_operators_check_themselves_too(monkeypatch):
    from fp4kit.kernels.householder import kernels as householder

    a = torch.randn(40, 20, device="cuda")
    codes = torch.zeros(3, 8, 1, device="cuda").byte()
    kernels.qr(a), kernels.nvfp4_gemv(codes, codes, *[codes[:, :1].view(torch.float8_e4m3fn)] * 2)
    assert self_check._faults["qr", a.device] is self_check._faults["nvfp4_gemv", a.device] is None
    del self_check._faults["qr", a.device]
    monkeypatch.setattr(householder, "_polish", lambda q: q.mul_(1.0001))
    with pytest.warns(UserWarning, match="qr failed its self-check|slower path"):
        assert torch.equal(kernels.qr(a).Q, torch.linalg.qr(a).Q)


@pytest.mark.gpu
def test_on_blackwell_a_layer_changes_its_one_copy_for_w4a4(monkeypatch):
    monkeypatch.setattr(packing, "target_of", lambda device: Target("sm_100", 148))
    weight, x = random_weight("mxfp4", 64, 128), torch.randn(20, 128).bfloat16().cuda()
    layer = make_layer(weight, "cuda")
    first, plain = layer.packed_weight().backend, layer(x)
    layer.activations = "fp4"
    assert layer.cpu().cuda().packed_weight().backend == "triton" != first
    layer.load_state_dict(layer.state_dict())
    assert layer.packed_weight().backend == "triton" and not torch.equal(layer(x), plain)
    layer.activations = None
    assert layer.packed_weight().backend == first and torch.equal(layer(x), plain)


def test_info_reports_each_check_and_fails_on_a_fault(any_device, monkeypatch):
    backend = kernels.backend_for(any_device)
    if type(backend) is PlainBackend:
        pytest.skip("needs a kernel")
    result = CliRunner().invoke(app, ["info", "--check"])
    assert result.exit_code == 0 and re.search(f"{backend.name} +matches the", result.output)
    monkeypatch.setattr(backend, "linear", crash)
    self_check._faults.clear()
    result = CliRunner().invoke(app, ["info", "--check"])
    assert result.exit_code == 1 and re.search(f"{backend.name} +WRONG", result.output)
    assert f"{backend.name} failed its self-check" in result.output
