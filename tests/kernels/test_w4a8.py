"""FP8 activations, against a rounding by search and float64."""

import pytest
import torch
from reference import (
    FORMATS,
    LAYER,
    W4A8_TOLERANCE,
    assert_accurate,
    dense,
    error,
    product,
    random_weight,
    w4a8_operands,
)

from fp4kit import formats, kernels
from fp4kit.kernels import packing, self_check, step
from fp4kit.kernels.cuda.checks import has_w4a8
from fp4kit.runtime.ops.flow import rms_norm

each_format = pytest.mark.parametrize("format", FORMATS)
needs_fp8 = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 9),
    reason="needs FP8 tensor cores",
)


def tokens_of_every_size(tokens, columns, dtype):
    return (torch.randn(tokens, columns) * torch.logspace(-2, 1, tokens)[:, None]).to(dtype)


@each_format
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@needs_fp8
def test_a_layer_rounds_many_tokens_and_leaves_few_alone(format, dtype, any_device):
    tokens, rows, columns = (70, 48, 160) if any_device.type == "cpu" else (1000, 4100, 4128)
    weight, bias = random_weight(format, rows, columns), torch.randn(rows).to(dtype)
    layer = LAYER[format](weight.to(any_device), bias, "fp8")
    x = tokens_of_every_size(tokens, columns, dtype)
    y = layer(x.to(any_device))
    assert y.dtype == dtype and torch.equal(y, layer(x.to(any_device)))
    assert error(y, product(*w4a8_operands(x, weight), bias)) < W4A8_TOLERANCE
    assert 0.02 < error(y, product(x, dense(weight), bias)) < 0.05
    assert_accurate(layer(x[:64].to(any_device)), product(x[:64], dense(weight), bias))


@each_format
@needs_fp8
def test_experts_round_many_tokens(format, any_device):
    tokens, rows, columns = (70, 32, 96) if any_device.type == "cpu" else (2000, 4096, 2880)
    weight, x = random_weight(format, 3 * rows, columns), torch.randn(tokens, columns).bfloat16()
    packed, chosen = kernels.pack(weight.to(any_device)), torch.randint(3, (tokens, 1))
    ordered, routing = kernels.route(x.to(any_device), chosen.to(any_device), packed, 3)
    y = kernels.grouped_linear(ordered, packed, None, routing, None, fp8=True)
    y = kernels.combine(y, routing, y.new_ones(tokens, 1), packed)
    wanted = product(*(each.to(any_device) for each in w4a8_operands(x, weight)))
    assert error(y, wanted.view(tokens, 3, rows)[range(tokens), chosen[:, 0]]) < W4A8_TOLERANCE


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("columns", [16, 4112, 28672, 200_000])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@needs_fp8
def test_the_rounding_kernel_gives_the_references_bits(columns, dtype):
    from fp4kit.kernels.cuda.activations import round_to_fp8  # needs cuda-bindings

    x = tokens_of_every_size(6, columns, dtype)
    x[0], x[1, -1], x[2, 3] = 0, torch.nan, torch.inf
    values, multipliers = round_to_fp8(packing.cuda_gpu(torch.device("cuda", 0)), x.cuda())
    wanted = formats.round_to_fp8(x)
    assert not values[[0, 3], columns:].float().any()
    in_order = values.float()[:, :columns].view(6, -1, 4, 2, 2).transpose(2, 3).flatten(1)
    for found, exact in zip((in_order, multipliers), wanted, strict=True):
        torch.testing.assert_close(
            found.cpu()[[0, 3, 4, 5]], exact.float()[[0, 3, 4, 5]], rtol=0, atol=0
        )
    assert not multipliers[1:3].isfinite().any()


@pytest.mark.gpu
@each_format
@needs_fp8
def test_a_steps_projections_round_a_prompt(format):
    weights = [random_weight(format, 3008, 2112, global_scale=each) for each in (1e-3, 3e-3)]
    parts = [step.Part(kernels.pack(each.to("cuda")), fp8=True) for each in weights]
    hidden = torch.randn(900, 2112, device="cuda").bfloat16()
    stream = step.add(hidden, None, step.Norm(torch.rand(2112).to(hidden), 0.1))
    assert error(stream.values, rms_norm(hidden.double(), stream.norm)) < 2e-3
    gate, up = (product(*w4a8_operands(stream.values, each)) for each in weights)
    assert error(step.project(stream, parts), torch.cat([gate, up], 1)) < W4A8_TOLERANCE
    joined = step.project(stream, parts, kernels.Gate())
    assert error(joined, torch.nn.functional.silu(gate) * up) < 2 * W4A8_TOLERANCE


@pytest.mark.parametrize(
    ("format", "scale_bytes", "cause"),
    [("nvfp4", range(8, 24), "below 1 on average"), ("mxfp4", range(110, 128), "binades apart")],
)
def test_a_weight_that_fp8_would_spoil_keeps_its_activations(format, scale_bytes, cause):
    weight, x = random_weight(format, 32, 256, scale_bytes), torch.randn(70, 256).bfloat16()
    with pytest.warns(UserWarning, match=f"keeps 16-bit activations.*{cause}"):
        built = LAYER[format](weight, None, "fp8")
    loaded = LAYER[format](random_weight(format, 32, 256), None, "fp8")
    with pytest.warns(UserWarning, match=cause):
        loaded.load_state_dict(built.state_dict())
    for layer in (built, loaded):
        assert layer.activations is None
        assert_accurate(layer(x), product(x, dense(weight)))


def test_loud_rows_do_not_hide_a_quiet_one():
    linear, x = torch.nn.Linear(256, 64, bias=False), torch.randn(70, 256)
    linear.weight.data[5] *= 1e-4
    with pytest.warns(UserWarning, match="keeps 16-bit activations"):
        layer = LAYER["nvfp4"].from_linear(linear, "fp8")
    assert error(layer(x)[:, 5], linear(x)[:, 5]) < 0.2


@pytest.mark.parametrize(
    "gpu", [pytest.param(n, marks=pytest.mark.gpu) for n in ("ampere", "triton")], indirect=True
)
def test_a_gpu_without_fp8_kernels_says_so(gpu):
    weight, x = random_weight("nvfp4", 64, 256), torch.randn(300, 256).bfloat16()
    with pytest.warns(UserWarning, match="activations='fp8' has no effect"):
        y = LAYER["nvfp4"](weight.to(gpu), None, "fp8")(x.to(gpu))
    assert_accurate(y, product(x, dense(weight)))


@pytest.mark.parametrize("spoiled", [False, True])
@needs_fp8
def test_it_checks_itself_on_other_cards(spoiled, cuda, monkeypatch):
    from fp4kit.kernels.cuda import activations  # needs cuda-bindings

    gpu, sound = packing.BACKENDS[kernels.backend_for(cuda).name].gpu(0), activations.round_to_fp8
    monkeypatch.setattr(self_check, "is_tested", lambda device: False)
    monkeypatch.setattr(self_check, "_faults", {})
    if spoiled and gpu.has_fp8:
        monkeypatch.setattr(activations, "round_to_fp8", lambda gpu, x: sound(gpu, x.roll(1, 1)))
        with pytest.warns(UserWarning, match="w4a8 failed its self-check"):
            assert not has_w4a8(gpu, cuda)
    else:
        assert has_w4a8(gpu, cuda) == gpu.has_fp8


def test_gradients_pass_the_rounding_unchanged():
    weight, x = random_weight("nvfp4", 48, 256), torch.randn(2, 40, 256, requires_grad=True)
    y = LAYER["nvfp4"](weight, None, "fp8")(x)
    assert error(y.flatten(0, 1), product(*w4a8_operands(x.flatten(0, 1), weight))) < 1e-6
    y.backward(gradient := torch.randn_like(y))
    assert_accurate(x.grad, gradient.double() @ dense(weight))
