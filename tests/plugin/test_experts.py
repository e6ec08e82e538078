"""The experts module, against transformers' own over the reference's weights."""

import copy
import pickle

import models
import pytest
import torch
from reference import FORMATS, dense, error

import fp4kit

pytestmark = pytest.mark.filterwarnings("ignore:fp4kit.*slow path")


def quantized_pair(family, format="nvfp4", **settings):
    """A patched model, and a dense one with the same values."""
    twin = models.moe(family, **settings)
    model = copy.deepcopy(twin)
    fp4kit.patch_model(model, {"experts": format})
    with torch.no_grad():
        for name, weights in twin.named_parameters():
            if ".experts." in name and weights.ndim == 3:
                for matrix in weights.mT if family == "gpt_oss" else weights:
                    matrix.copy_(dense(fp4kit.quantize_tensor(matrix, format)))
    return model, twin


def experts_of(model):
    return model.model.layers[0].mlp.experts


def inputs(tokens, device, dtype=torch.float32):
    scores, chosen = torch.randn(tokens, 4, device=device).topk(2)
    return (
        (4 * torch.randn(tokens, 64, device=device)).to(dtype),
        chosen,
        scores.softmax(-1).to(dtype),
    )


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("family", models.MOE_FAMILIES)
def test_patched_experts_match_their_dense_twin_and_can_be_undone(family, format, any_device):
    model, twin = quantized_pair(family, format)
    assert isinstance(experts_of(model), fp4kit.FP4Experts)
    wanted = models.logits(twin)
    assert error(models.logits(model.to(any_device)), wanted) < 1e-5
    fp4kit.dequantize_model(model)
    assert type(experts_of(model)) is type(experts_of(twin))
    torch.testing.assert_close(model.cpu().state_dict(), twin.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "activation", "is_fused"),
    [("mixtral", "silu", True), ("mixtral", "gelu", False), ("gpt_oss", "silu", True)],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_each_activation_in_half_precision(family, activation, is_fused, dtype, device):
    model, twin = quantized_pair(family, hidden_act=activation)
    experts = experts_of(model).to(device, dtype)
    assert (experts._gate is not None) == is_fused
    with torch.no_grad():
        for tokens in (1, 50):
            x, chosen, weights = inputs(tokens, "cpu", dtype)
            found = experts(x.to(device), chosen.to(device), weights.to(device))
            wanted = experts_of(twin)(x.float(), chosen, weights.float())
            assert found.dtype == dtype and error(found, wanted) < torch.finfo(dtype).eps
        assert experts(*inputs(0, device, dtype)).shape == (0, 64)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.04)])
def test_gradients_reach_the_input_the_router_and_the_biases(dtype, tolerance, any_device):
    model, twin = quantized_pair("gpt_oss")
    ours, theirs = experts_of(model).to(any_device, dtype), experts_of(twin).to(any_device)
    x, chosen, weights = inputs(40, any_device, dtype)
    upstream, gradients = torch.randn_like(x), []
    for module, bias in ((ours, ours.down.bias), (theirs, theirs.down_proj_bias)):
        leaves = [each.to(bias.dtype).requires_grad_() for each in (x / 4, weights.clone())]
        leaves.append(bias.requires_grad_())
        y = module(leaves[0], chosen, leaves[1])
        gradients.append(torch.autograd.grad(y, leaves, upstream.to(y)))
    for found, wanted in zip(*gradients, strict=True):
        assert error(found.flatten(), wanted.flatten()) < tolerance


@torch.no_grad()
def test_it_compiles_whole_for_any_token_count(any_device):
    experts = experts_of(quantized_pair("mixtral")[0]).to(any_device, torch.bfloat16)
    torch.compiler.reset()
    backend = "inductor" if any_device.type == "cuda" else "aot_eager"
    compiled = torch.compile(experts, fullgraph=True, dynamic=True, backend=backend)
    for tokens in (3, 200):
        arguments = inputs(tokens, any_device, torch.bfloat16)
        assert error(compiled(*arguments), experts(*arguments)) < 0.01


@pytest.mark.parametrize("tokens", [1, 16, 300])
@torch.no_grad()
def test_a_graph_follows_new_routes(tokens, gpu):
    """A capture also proves that nothing waits for the GPU."""
    experts = experts_of(quantized_pair("gpt_oss")[0]).to(gpu, torch.bfloat16)
    arguments, graph = inputs(tokens, gpu, torch.bfloat16), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = experts(experts(*arguments), *arguments[1:])
    for _ in range(5):
        for argument, fresh in zip(arguments, inputs(tokens, gpu, torch.bfloat16), strict=True):
            argument.copy_(fresh)
        graph.replay()
        assert torch.equal(y, experts(experts(*arguments), *arguments[1:]))


def test_copies_and_state_dicts_are_whole():
    model, other = quantized_pair("gpt_oss")[0], quantized_pair("gpt_oss")[0]
    other.load_state_dict(model.state_dict())
    for each in (other, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert type(each) is type(model)
        assert torch.equal(models.logits(each), models.logits(model))


def test_the_report_covers_experts_and_routers():
    report = fp4kit.patch_model(models.moe(moe_intermediate_size=48), "mxfp4")
    assert "K = 48" in report.skipped["model.layers.0.mlp.experts"]
    report = fp4kit.patch_model(models.moe("qwen2_moe"), "mxfp4")
    assert report.replaced["model.layers.0.mlp.experts"] == "mxfp4"
    assert report.skipped["model.layers.0.mlp.shared_expert_gate"] == "a router"
