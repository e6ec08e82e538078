"""Models outside the fused families, whose own forward is captured."""

import copy

import models
import pytest
import torch
from decoding import cache_of, forced, lively, prompts, step_errors

import fp4kit
from fp4kit.plugin.generate import hooks

pytestmark = [
    pytest.mark.filterwarnings("error:fp4kit.*without CUDA graphs"),
    pytest.mark.filterwarnings("ignore:fp4kit.*not fused"),
]
_LINEAR = {f"linear_{name}_head_dim": 16 for name in ("key", "value")}
MODELS = {
    "gpt2": models.gpt2,
    "cohere2": lambda: lively("cohere2", sliding_window=8, attn_implementation="eager"),
    "stablelm": lambda: lively("stablelm"),
    "gpt_neox": lambda: lively("gpt_neox"),
    "lfm2": lambda: lively("lfm2", layer_types=["conv", "full_attention"]),
    "qwen3_5": lambda: lively(  # which has no fused step with this activation
        "qwen3_5_text",
        head_dim=16,
        layer_types=["linear_attention", "full_attention"],
        hidden_act="relu",
        **_LINEAR,
    ),
    "mamba": lambda: models.causal_lm("mamba"),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_graph_matches_the_plain_loop(name, optimize, any_device):
    model = MODELS[name]()
    fast = optimize(copy.deepcopy(model))
    for lengths in ([12, 5, 9], [20]):
        inputs, tokens = prompts(lengths, any_device), torch.randint(1, 256, (len(lengths), 14))
        found, wanted = (forced(each.to(any_device), inputs, tokens) for each in (fast, model))
        assert step_errors(found, wanted).max() < 2e-3
    assert len(hooks.engine_of(fast).forward.graphs) == 2


def test_a_recurrent_state_is_handed_back_without_an_extra_step(optimize, any_device):
    model, inputs = MODELS["lfm2"]().to(any_device), prompts([7], any_device)
    end = model.generate(**inputs, max_new_tokens=6)[0, -1].item()
    options = {"max_new_tokens": 20, "eos_token_id": end, "return_dict_in_generate": True}
    found, wanted = (
        cache_of(each.generate(**inputs, **options)).layers[0].conv_states
        for each in (optimize(copy.deepcopy(model)), model)
    )
    torch.testing.assert_close(found, wanted, atol=1e-3, rtol=0)


def test_fp4_experts_are_captured(optimize):
    model = lively("olmoe", torch.bfloat16, num_experts=2, clip_qkv=8.0)  # which no op models
    fp4kit.patch_model(model, "nvfp4")
    inputs, tokens = prompts([4, 9], "cpu"), torch.randint(256, (2, 9))
    wanted = forced(model, inputs, tokens)
    assert step_errors(forced(optimize(model), inputs, tokens), wanted).max() < 0.05


def test_a_forward_that_goes_wrong_over_a_preallocated_cache_is_found_out(optimize, any_device):
    model, inputs = lively("stablelm").to(any_device), prompts([6], any_device)
    wanted, norm = model.generate(**inputs, max_new_tokens=9), model.model.norm

    class Fussy(type(norm)):
        def forward(self, x):
            return super().forward(x) * (-1 if len(x) > 3 else 1)

    norm.__class__ = Fussy  # a graph pads three sequences to four
    inputs = {name: value.repeat(3, 1) for name, value in inputs.items()}
    with pytest.warns(UserWarning, match="other logits"):
        assert torch.equal(optimize(model).generate(**inputs, max_new_tokens=9)[:1], wanted)
    assert torch.equal(model.generate(**inputs, max_new_tokens=9)[:1], wanted)


@pytest.mark.gpu
def test_a_forward_that_asks_the_gpu_takes_the_plain_loop():
    model, inputs = lively("stablelm").cuda(), prompts([6], "cuda")
    model.model.norm.forward = lambda x: x if x.sum().item() else -x
    torch.manual_seed(1)
    wanted = model.generate(**inputs, max_new_tokens=9, do_sample=True)
    torch.manual_seed(1)
    with pytest.warns(UserWarning, match="cannot be captured"):
        found = fp4kit.optimize_decode(model).generate(**inputs, max_new_tokens=9, do_sample=True)
    assert torch.equal(found, wanted)
    del model.model.norm.forward
    model.generate(**inputs, max_new_tokens=9)
    assert hooks.engine_of(model).forward.graphs


def test_an_encoder_decoder_takes_transformers_loop(optimize, any_device):
    model, inputs = models.t5().to(any_device), prompts([6], any_device)
    options = {"max_new_tokens": 4, "decoder_start_token_id": 0}
    wanted = model.generate(**inputs, **options)
    with pytest.warns(UserWarning, match="has an encoder"):
        assert torch.equal(optimize(model).generate(**inputs, **options), wanted)


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("gpt_neo", {"attention_types": [[["global", "local"], 1]]}, "local attention"),
        ("recurrent_gemma", {"num_hidden_layers": 3, "lru_width": 64}, "outside its cache"),
    ],
)
def test_what_a_graph_would_get_wrong_takes_the_plain_loop(
    family, settings, cause, optimize, any_device
):
    model, inputs = models.causal_lm(family, **settings).to(any_device), prompts([9], any_device)
    tokens = torch.randint(256, (1, 6))
    wanted = forced(model, inputs, tokens)
    with pytest.warns(UserWarning, match=cause):
        assert step_errors(forced(optimize(model), inputs, tokens), wanted).max() < 1e-5


def test_a_larger_cache_is_checked_too_and_can_be_left_midway(optimize, any_device, monkeypatch):
    monkeypatch.setattr("fp4kit.plugin.generate.forward.steps._HEADROOM", 4)
    model, inputs = lively("stablelm").to(any_device), prompts([248, 90], any_device)
    tokens = torch.randint(256, (2, 16))
    wanted = forced(model, inputs, tokens)
    assert step_errors(forced(optimize(model), inputs, tokens), wanted).max() < 2e-3
    assert {layout.capacity for layout in hooks.engine_of(model).forward.checked} == {256, 384}

    verdicts = iter([True, False])
    monkeypatch.setattr("fp4kit.plugin.generate.forward.check.matches", lambda *_: next(verdicts))
    hooks.forget(model)
    with pytest.warns(UserWarning, match="other logits"):
        assert step_errors(forced(model, inputs, tokens), wanted).max() < 2e-3


def test_no_step_runs_past_a_table_of_positions(optimize, any_device):
    model, inputs = models.gpt2().to(any_device), prompts([1020], any_device)
    ends = [lambda ids, scores: torch.full([1], ids.shape[1] > 1024, device=ids.device)]
    assert (
        optimize(model).generate(**inputs, max_new_tokens=50, stopping_criteria=ends).shape[1]
        == 1025
    )


def test_graphs_follow_the_config_and_a_replaced_function(optimize, any_device):
    model, inputs = MODELS["cohere2"]().to(any_device), prompts([9], any_device)
    fast, tokens = optimize(copy.deepcopy(model)), torch.randint(256, (1, 6))
    for factor, window in ((0, 8), (3, 8), (3, 3)):
        for each in (fast, model):
            if window == 8:
                each.model.layers[0].mlp.forward = lambda x, factor=factor: x.roll(factor, -1)
            each.config.sliding_window = window
        assert step_errors(forced(fast, inputs, tokens), forced(model, inputs, tokens)).max() < 2e-3
