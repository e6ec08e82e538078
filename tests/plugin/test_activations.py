"""W4A4: activations="fp4" on layers, experts and whole models."""

import copy
import pickle

import models
import pytest
import samples
import torch
from reference import FORMATS, LAYER, assert_accurate, dense, error, product, random_weight
from rounding import as_rounded
from safetensors.torch import load_file
from torch.nn.functional import silu

import fp4kit
from fp4kit.checkpoints.scheme import StoredActivations
from fp4kit.plugin.layers.experts import unstack_experts

pytestmark = pytest.mark.filterwarnings("ignore:fp4kit")
N, K = 301, 672
SCHEMES = [("mxfp4", None), ("nvfp4", None), ("nvfp4", 0.003)]
W4A4 = ["ct-nvfp4-w4a4-llama", "modelopt-nvfp4-llama", "quark-mxfp4-llama"]


def make(format, scale, device, dtype=torch.bfloat16):
    weight = random_weight(format, N, K)
    layer = LAYER[format](weight.to(device), torch.randn(N).to(dtype), activations="fp4")
    if scale:
        layer.stored_activations = StoredActivations((scale,))
    return layer, dense(weight)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("format", "scale"), SCHEMES)
def test_the_product_matches_float64(format, scale, dtype, device):
    layer, matrix = make(format, scale, device, dtype)
    for shape in [(4, K), (2, 35, K)]:  # either side of the CPU kernel's limit
        x = torch.randn(shape).to(dtype)
        y = layer(x.to(device))
        assert y.dtype == dtype
        assert_accurate(y, product(as_rounded(x, format, scale), matrix, layer.bias))
    assert layer(x[:0].to(device)).shape == (0, 35, N)


@pytest.mark.parametrize(("format", "scale"), SCHEMES)
def test_nan_spoils_only_its_token(format, scale, any_device):
    layer, _ = make(format, scale, any_device)
    x = torch.randn(5, K, device=any_device).bfloat16()
    wanted = layer(x)
    x[1, 7], x[3, 100] = torch.nan, torch.inf
    assert layer(x)[1::2].isnan().all() and layer(x)[::2].equal(wanted[::2])


@pytest.mark.parametrize(("format", "scale"), SCHEMES)
def test_it_compiles_and_gradients_pass_the_rounding(format, scale, any_device):
    layer, matrix = make(format, scale, any_device, torch.float32)
    x = torch.randn(6, K, device=any_device, requires_grad=True)
    torch.compiler.reset()
    y = torch.compile(layer, fullgraph=True, backend="aot_eager")(x)
    assert y.equal(layer(x.detach()))
    y.backward(gradient := torch.randn_like(y))
    assert_accurate(x.grad, product(gradient, matrix.T))


def test_the_input_scale_survives_casts_copies_and_moves(any_device):
    layer, _ = make("nvfp4", 0.003, "cpu")
    x = torch.randn(4, K).bfloat16()
    wanted = layer(x)
    for other in (copy.deepcopy(layer).float().bfloat16(), pickle.loads(pickle.dumps(layer))):
        assert other.to(any_device).input_scale.item() == torch.tensor(0.003).item()
        assert error(other(x.to(any_device)), wanted) < 2e-3


@pytest.mark.gpu
def test_a_gpu_says_that_float32_is_slow():
    layer, _ = make("nvfp4", None, "cuda")
    with pytest.warns(UserWarning, match="exact but slow"):
        layer(torch.randn(4, K, device="cuda"))


@pytest.mark.parametrize(("format", "scale"), SCHEMES)
def test_each_expert_rounds_under_its_own_scale(format, scale, any_device):
    source = models.moe().model.layers[0].mlp.experts.to(any_device)
    experts = fp4kit.FP4Experts.from_dense(source, format, activations="fp4")
    scales = [scale and scale * (1 + index / 3) for index in range(4)]
    if scale:
        experts.up.stored_activations = StoredActivations(tuple(sorted(2 * scales)))
        experts.down.stored_activations = StoredActivations(tuple(scales))
    ups, downs = ([*map(dense, unstack_experts(s.unpack(), 4))] for s in (experts.up, experts.down))
    x, chosen, shares = torch.randn(20, 64), torch.rand(20, 5).topk(2).indices, torch.rand(20, 2)
    wanted = torch.zeros(20, 64, dtype=torch.float64)
    for token, slot in (chosen < 4).nonzero().tolist():  # 4 is another rank's
        expert = chosen[token, slot]
        y = ups[expert] @ as_rounded(x[token], format, scales[expert])
        inner = as_rounded(silu(y[0::2]) * y[1::2], format, scales[expert])
        wanted[token] += shares[token, slot] * (downs[expert] @ inner)
    inputs = [each.to(any_device) for each in (x, chosen, shares)]
    assert error(experts(*inputs), wanted) < 1e-5
    torch.compiler.reset()
    assert (
        error(torch.compile(experts, fullgraph=True, backend="aot_eager")(*inputs), wanted) < 1e-5
    )


@pytest.mark.parametrize("name", W4A4)
def test_a_checkpoints_input_scales_are_used_when_on_and_kept_when_off(name, tmp_path):
    fp4kit.load(samples.FOLDER / name).save_pretrained(tmp_path)
    stored = load_file(samples.FOLDER / name / "model.safetensors")
    scale = stored.get(f"{samples.Q_PROJ}.input_scale")
    if (divisor := stored.get(f"{samples.Q_PROJ}.input_global_scale")) is not None:
        scale = 1 / divisor
    x = torch.randn(16, 128)
    for folder in (samples.FOLDER / name, tmp_path):
        layer = fp4kit.load(folder, activations="fp4").get_submodule(samples.Q_PROJ)
        inputs = as_rounded(x, layer.format, None if scale is None else scale.item())
        assert_accurate(layer(x), product(inputs, dense(layer.unpack())))
    assert fp4kit.load(tmp_path).get_submodule(samples.Q_PROJ).activations is None


@pytest.mark.parametrize("format", FORMATS)
def test_patching_and_loading_agree_and_differ_from_weight_only(format, tmp_path):
    model = models.moe()
    model.save_pretrained(tmp_path / "dense")
    fp4kit.patch_model(model, format, activations="fp4")
    model.save_pretrained(tmp_path / "packed")
    assert model.model.layers[0].mlp.experts.activations == "fp4"
    for arguments in [(tmp_path / "dense", format), (tmp_path / "packed",)]:
        wanted = models.logits(model)
        assert error(models.logits(fp4kit.load(*arguments, activations="fp4")), wanted) < 1e-5
        assert error(models.logits(fp4kit.load(*arguments)), wanted) > 1e-2
    with pytest.raises(ValueError, match="needs FP4 layers"):
        fp4kit.load(tmp_path / "dense", activations="fp4")


def test_a_mode_with_no_fp4_layer_is_refused_before_any_change():
    model = torch.nn.Sequential(torch.nn.Linear(64, 64))
    with pytest.raises(ValueError, match="needs FP4 layers"):
        fp4kit.patch_model(model, "fp8", activations="fp8")
    assert type(model[0]) is torch.nn.Linear
