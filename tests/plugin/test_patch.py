import copy
import re
import weakref

import accelerate
import models
import peft
import pytest
import torch
from reference import FORMATS, error
from torch import nn
from twins import dense_twin, fp4_layers

import fp4kit
from fp4kit import FP4Linear, dequantize_model, patch_model

pytestmark = pytest.mark.filterwarnings("ignore:fp4kit.*slow path")


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("build", [models.causal_lm, models.gpt2, models.t5])
def test_a_patched_model_matches_its_dense_twin_and_can_be_undone(build, format, any_device):
    original = build()
    model = copy.deepcopy(original).to(any_device)
    report = patch_model(model, format)
    assert report.replaced == dict.fromkeys(fp4_layers(model), format)
    assert report.skipped == {"lm_head": "the output head"}
    wanted = models.logits(dense_twin(original, model))
    assert error(models.logits(model), wanted) < 1e-5
    assert error(models.logits(copy.deepcopy(model).bfloat16()), wanted) < 0.03

    dequantize_model(model)
    assert [type(module) for module in model.modules()] == list(map(type, original.modules()))
    assert error(models.logits(model), wanted) < 1e-5


def test_the_report_says_what_happened():
    model = models.causal_lm(intermediate_size=80)
    before = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    report = patch_model(model, "mxfp4", skip="o_proj")
    weights = 2 * 64 * (64 + 32 + 32 + 80 + 80)
    assert report.bytes_before == before
    assert report.bytes_after == before - weights * (4 - 17 / 32) + 4 * weights / 64
    for line in [
        "Replaced 10 layers",
        "model.layers.*.self_attn.q_proj (2): mxfp4",
        "model.layers.*.self_attn.o_proj (2): matches 'o_proj' in skip",
        "model.layers.*.mlp.down_proj (2): K = 80 is not a multiple of mxfp4's block of 32",
        "lm_head: the output head",
        f"Size: {before / 1000:.1f} kB before",
    ]:
        assert line in str(report)


@pytest.mark.parametrize(
    ("skip", "count"),
    [
        ("down_proj", 12),
        ("model.layers.1", 7),  # and not layers 10 and 11
        ("layers.0.mlp", 3),
        ("*.1?.self_attn.[qk]_proj", 4),
        ("re:.*(gate|up)_proj$", 24),
        (re.compile(r"model\.layers\.0\."), 7),
    ],
)
def test_skip_takes_names_and_patterns(skip, count):
    report = patch_model(models.causal_lm(num_hidden_layers=12), "nvfp4", [skip], method="nearest")
    assert len(report.skipped) == count + 1 and "lm_head" in report.skipped


@pytest.mark.parametrize(
    "pattern",
    [
        re.compile(".*Q_PROJ", re.I),
        re.compile(r".* q_proj  # queries", re.X),
        re.compile("(?i).*Q_"),
    ],
    ids=["ignorecase", "verbose", "inline"],
)
def test_load_keeps_the_flags_of_a_compiled_expression(pattern, tmp_path):
    models.causal_lm(num_hidden_layers=1).save_pretrained(tmp_path)
    queries = {"model.layers.0.self_attn.q_proj"}
    chosen = fp4_layers(fp4kit.load(tmp_path, {pattern: "nvfp4"}))
    others = fp4_layers(fp4kit.load(tmp_path, "nvfp4", skip=[pattern], method="nearest"))
    assert chosen.keys() == queries and len(others) == 6 and not queries & others.keys()


@pytest.mark.parametrize("choice", [{"skip": "down_proj"}, {"format": {"down_proj": "fp8"}}])
def test_a_pattern_that_reaches_only_the_shared_expert_is_reported(choice):
    with pytest.warns(UserWarning, match="'down_proj' does not reach routed experts"):
        patch_model(models.moe("qwen2_moe"), **{"format": "nvfp4"} | choice)


def test_a_pattern_that_matches_nothing_is_reported():
    with pytest.warns(UserWarning, match="'proj' matches no module"):
        patch_model(models.causal_lm(), "nvfp4", skip=["proj"])


def test_a_mapping_gives_layers_their_formats():
    formats = {"o_proj": None, "mlp": "mxfp4", "*": "nvfp4", "model.layers.1.mlp.up_proj": "nvfp4"}
    replaced = patch_model(models.causal_lm(), formats).replaced
    assert replaced["model.layers.0.mlp.up_proj"] == "mxfp4"
    assert replaced["model.layers.1.mlp.up_proj"] == "nvfp4"
    assert replaced["model.layers.0.self_attn.q_proj"] == "nvfp4"
    assert len(replaced) == 12


def test_routers_and_towers_are_skipped_by_default():
    def linears(*names):
        return nn.ModuleDict({name: nn.Linear(32, 32) for name in names})

    model = nn.ModuleDict(
        {
            "moe": linears("gate", "experts", "router"),
            "mlp": linears("gate"),
            "vision_tower": linears("fc"),
        }
    )
    assert set(patch_model(model, "nvfp4").replaced) == {"moe.experts", "mlp.gate"}
    assert set(patch_model(model, {"vision_tower": "nvfp4"}).replaced) == {"vision_tower.fc"}


def test_layers_that_vllm_merges_share_a_global_scale():
    model = models.causal_lm()
    patch_model(model, "nvfp4")
    layers = fp4_layers(model.model.layers[0])
    q, k, v, o, gate, up, down = (layer.unpack().global_scale.item() for layer in layers.values())
    assert q == k == v and gate == up and len({q, o, gate, down}) == 4


@pytest.mark.parametrize("build", [lambda: models.causal_lm(tie_word_embeddings=True), models.t5])
@pytest.mark.parametrize("arguments", [("nvfp4", []), ({"lm_head": "nvfp4"},)])
def test_a_tied_head_is_untied(build, arguments):
    original = build()
    model = copy.deepcopy(original)
    patch_model(model, *arguments)
    model.tie_weights()
    model.init_weights()
    assert isinstance(model.lm_head, FP4Linear)
    assert error(models.logits(model), models.logits(dense_twin(original, model))) < 1e-5


def test_untying_leaves_a_shared_config_alone():
    model = models.causal_lm(tie_word_embeddings=True)
    shared = model.config
    patch_model(model, "nvfp4", skip=[])
    assert shared.tie_word_embeddings and not model.config.tie_word_embeddings
    assert model.model.config is model.config


@pytest.mark.parametrize(
    ("family", "settings"), [("falcon", {}), ("rwkv", {}), ("mamba", {"time_step_rank": 16})]
)
def test_families_with_unusual_linear_layers(family, settings):
    original = models.causal_lm(family, **settings)
    model = copy.deepcopy(original)
    assert patch_model(model, "nvfp4").replaced
    assert error(models.logits(model), models.logits(dense_twin(original, model))) < 1e-5


def test_a_shared_layer_stays_shared():
    shared = nn.Linear(32, 32)
    model = nn.Sequential(nn.Sequential(shared), nn.Sequential(shared))
    with pytest.raises(ValueError, match="one layer"):
        patch_model(model, {"0.0": "nvfp4", "1.0": "mxfp4"})
    assert not patch_model(model, "nvfp4", skip="1.0").replaced
    patch_model(model, "nvfp4")
    assert model[0][0] is model[1][0] and isinstance(model[0][0], FP4Linear)
    dequantize_model(model)
    assert model[0][0] is model[1][0] and type(model[0][0]) is nn.Linear


def test_patching_twice_changes_nothing():
    model = models.causal_lm()
    patch_model(model, "nvfp4")
    wanted, report = models.logits(model), patch_model(model, "mxfp4")
    assert not report.replaced and "already nvfp4" in str(report)
    assert torch.equal(models.logits(model), wanted)


def test_layers_that_would_change_meaning_are_left_alone():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    normed = nn.utils.parametrizations.weight_norm(nn.Linear(32, 32))
    report = patch_model(
        nn.Sequential(Doubled(32, 32), nn.MultiheadAttention(32, 2), normed), "nvfp4"
    )
    assert not report.replaced and len(report.skipped) == 3


def test_each_dense_weight_is_freed_before_the_next_is_quantized(monkeypatch):
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(4)))
    weights, alive = [weakref.ref(layer.weight) for layer in model], []

    def counting(*args, **kwargs):
        alive.append(sum(weight() is not None for weight in weights))
        return fp4kit.quantize_tensor(*args, **kwargs)

    monkeypatch.setattr("fp4kit.plugin.patch.model.quantize_tensor", counting)
    patch_model(model, "nvfp4")
    assert alive == [4, 3, 2, 1]


def test_hooks_move_to_the_new_layer():
    model = nn.Sequential(nn.Linear(32, 32))
    handle = model[0].register_forward_hook(lambda _, __, y: y * 0)
    accelerate.hooks.add_hook_to_module(model[0], accelerate.hooks.AlignDevicesHook("cpu"))
    patch_model(model, "nvfp4")
    assert not model(torch.ones(32)).any() and model[0]._hf_hook.execution_device == "cpu"
    handle.remove()
    assert model(torch.ones(32)).any()


def with_nan(model):
    model.model.layers[1].mlp.down_proj.weight.data[3, 3] = torch.nan


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (with_nan, r"layers\.1\.mlp\.down_proj: the weight holds NaN"),
        (lambda model: model.model.layers[1].to("meta"), r"layers\.1\..*meta device"),
        (lambda model: accelerate.cpu_offload(model, "cpu"), "offloaded"),
    ],
)
def test_a_refused_model_is_left_as_it_was(spoil, message):
    model = models.causal_lm()
    spoil(model)
    with pytest.raises(ValueError, match=message):
        patch_model(model, "nvfp4")
    assert not fp4_layers(model)


def test_a_lone_layer_is_refused():
    with pytest.raises(ValueError, match="from_linear"):
        patch_model(nn.Linear(32, 32), "nvfp4")


@pytest.mark.parametrize("build", [models.causal_lm, models.gpt2])
def test_lora_trains_and_merges_only_into_a_dense_model(build, any_device):
    model = build().to(any_device)
    patch_model(model, "nvfp4")
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=1e-2)
    ids, losses = torch.randint(256, (2, 12), device=any_device), []
    for _ in range(5):
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step(), optimizer.zero_grad(), losses.append(loss.item())
    assert losses[-1] < 0.95 * losses[0]

    wanted = models.logits(model.eval())
    with pytest.raises(RuntimeError, match="dequantize_model"):
        copy.deepcopy(model).merge_and_unload()
    assert error(models.logits(dequantize_model(model).merge_and_unload()), wanted) < 1e-4


@pytest.mark.parametrize("build", [models.causal_lm, models.t5])
def test_a_patched_model_compiles_whole(build):
    model = build()
    patch_model(model, "nvfp4")
    wanted = models.logits(model)
    model.compile(fullgraph=True, backend="eager")
    assert error(models.logits(model), wanted) < 1e-6


def test_a_format_for_what_is_no_linear_layer_gets_a_warning():
    with pytest.warns(UserWarning, match="'embed_tokens' matches no module that it can quantize"):
        fp4kit.patch_model(models.causal_lm(), {"embed_tokens": "fp8", "*": "nvfp4"})
