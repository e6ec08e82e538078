"""The passes of calibration, and the backward pass behind high effort."""

import models
import pytest
import torch
from reference import error

import fp4kit
from fp4kit.offline import recipe
from fp4kit.offline.gradients import backpropagate
from fp4kit.offline.inlet import Inlet
from fp4kit.offline.passes import EFFORTS, MatchOutputs, Problem, WeighSinks, final_kl
from fp4kit.offline.shelf import Shelf
from fp4kit.offline.solver import Solver
from fp4kit.offline.stream import find_decoder_layers
from fp4kit.quantize.moments import Sample

pytestmark = pytest.mark.filterwarnings("ignore:fp4kit")


def gemma4():
    return models.causal_lm(
        "gemma4_text",
        num_hidden_layers=4,
        num_kv_shared_layers=2,
        layer_types=["sliding_attention", "full_attention"] * 2,
        head_dim=16,
        global_head_dim=16,
        vocab_size_per_layer_input=256,
        hidden_size_per_layer_input=32,
    )


@pytest.mark.parametrize(
    "build",
    [
        lambda: models.causal_lm("granite", logits_scaling=0.1),
        lambda: models.causal_lm("falcon"),  # its layers return tuples
        gemma4,  # its layers share keys
        models.gpt2,
        models.llava,
        models.moe,
    ],
    ids=["granite", "falcon", "gemma4", "gpt2", "llava", "moe"],
)
def test_streamed_gradients_are_the_whole_models(build, save, opened, tmp_path):
    model, windows, found, outputs = save(build()), torch.randint(256, (2, 9)), {}, {}
    layers, shelf = find_decoder_layers(model), Shelf(tmp_path / "run")
    with torch.inference_mode():
        backpropagate(
            opened(), layers, windows, 3, shelf, False, lambda n, g, _: found.update({n: g})
        )
    for name in found:
        module = model.get_submodule(name)
        module.register_forward_hook(lambda _, __, y, name=name: outputs.update({name: y}))
    logs, generator = model(windows).logits.log_softmax(-1), torch.Generator().manual_seed(3)
    labels = torch.stack([torch.multinomial(each.exp(), 1, generator=generator) for each in logs])
    wanted = torch.autograd.grad(-logs.gather(2, labels).sum(), [outputs[name] for name in found])
    assert len(found) >= 8 and not list(tmp_path.glob("run*"))
    for gradient, right in zip(found.values(), wanted, strict=True):
        assert error(gradient, right.view_as(gradient)) < 1e-4


def kl(model, folder):
    ids = torch.randint(256, (32, 32), generator=torch.Generator().manual_seed(5))
    with torch.no_grad():
        wanted, found = (each(ids).logits.log_softmax(-1) for each in (model, fp4kit.load(folder)))
    return (wanted.exp() * (wanted - found)).sum(-1).mean().item()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_high_effort_hides_errors_where_the_head_does_not_look(
    dtype, save, quantize, tmp_path, any_device, slow_bfloat16
):
    model = models.causal_lm()
    model.lm_head.weight.data = torch.randn(256, 4) @ torch.randn(4, 64) / 16
    save(model)
    options = {"calibration": True, "device": any_device, "dtype": dtype}
    quantize(out="normal", **options)
    assert not quantize(effort="high", **options).notices
    assert kl(model, tmp_path / "out") < 0.7 * kl(model, tmp_path / "normal")
    configs = {(tmp_path / name / "config.json").read_text() for name in ("out", "normal")}
    assert len(configs) == 1


def test_high_effort_resumes_without_a_second_backward_pass(save, quantize, tmp_path, monkeypatch):
    save(models.moe(num_hidden_layers=1).bfloat16())
    options = {"calibration": True, "effort": "high", "rotate": "fused"}
    quantize(out="whole", **options)
    with monkeypatch.context() as patch, pytest.raises(AttributeError):
        patch.delattr(Solver, "solve")
        quantize(**options)
    monkeypatch.delattr(final_kl, "backpropagate")
    quantize(**options)
    for path in (tmp_path / "whole").iterdir():
        assert path.read_bytes() == (tmp_path / "out" / path.name).read_bytes()


def test_the_first_token_comes_out_closer_for_being_weighed(save, quantize, tmp_path, monkeypatch):
    """As in trained models, the first token lives on a few features."""
    model = models.causal_lm(num_hidden_layers=1)
    embedding = model.get_input_embeddings().weight.data
    embedding[0, 8:] = 0
    save(model)
    windows = torch.randint(1, 256, (8, 256)).index_fill_(1, torch.tensor(0), 0)
    layer = model.model.layers[0]
    first = layer.input_layernorm(embedding[0])

    def first_error(out):
        quantize(calibration=windows, window_length=256, out=out)
        found = fp4kit.load(tmp_path / out).model.layers[0].self_attn.v_proj(first)
        return error(found, layer.self_attn.v_proj(first))

    weighed = first_error("weighed")
    monkeypatch.setitem(EFFORTS, "normal", [p for p in EFFORTS["normal"] if p is not WeighSinks])
    assert weighed < 0.8 * first_error("plain")


@pytest.mark.parametrize(("signal", "noise"), [(1, 0), (0, 1)])
def test_matching_learns_an_error_that_repeats_and_not_one_that_is_noise(signal, noise):
    """No one damping passes both."""
    x, weight, missing = torch.randn(640, 64), torch.randn(32, 64), torch.randn(32, 64) / 8
    shortfall = signal * x @ missing.T + noise * torch.randn(640, 32)
    samples = (Sample(a, a, b) for a, b in zip(x.split(100), shortfall.split(100), strict=True))
    problem = Problem(weight, Inlet("nvfp4"), samples)
    MatchOutputs(None)(problem)
    assert (problem.target - weight - signal * missing).norm() < 0.1 * missing.norm()
    assert error(problem.moments.hessian(), x.T @ x) < 1e-5


def test_a_recipe_accepts_just_the_efforts_that_have_passes():
    assert tuple(EFFORTS) == recipe.EFFORTS
