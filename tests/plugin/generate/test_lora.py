"""An unmerged LoRA in the fused step, against peft's own layers."""

import copy

import pytest
import torch
from decoding import forced, prompts, quantized, step_errors
from families import shape

from fp4kit.plugin.generate import hooks

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("error:fp4kit.*(decode|generate|a prompt|expanded)")

_LAYERS = ["q_proj", "v_proj", "o_proj", "up_proj", "down_proj"]


def config(layers=_LAYERS, **settings):
    settings = {"r": 4, "lora_alpha": 6} | settings
    return peft.LoraConfig(
        target_modules=layers, task_type="CAUSAL_LM", init_lora_weights=False, **settings
    )


def twins(optimize, lora, family="llama", format="nvfp4", dtype=torch.float16, **settings):
    """A fast model and a plain one, both with the adapter."""
    model = quantized(family, format, dtype, **{"intermediate_size": 128} | settings)
    plain = peft.get_peft_model(model, lora).eval()
    return optimize(copy.deepcopy(plain)), plain


def said_alike(fast, plain, lengths=(9, 4)):
    torch.manual_seed(1)
    inputs, tokens = prompts(lengths, "cpu"), torch.randint(256, (len(lengths), 4))
    found, wanted = (forced(each, inputs, tokens) for each in (fast, plain))
    assert step_errors(found, wanted).max() < (0.015 if fast.dtype == torch.float16 else 0.05)
    assert hooks.engine_of(hooks.generator_in(fast)).fused
    return found


@pytest.mark.parametrize(
    ("model", "layers"),
    [
        ({}, "all-linear"),
        ({"format": "fp8", "dtype": torch.bfloat16}, _LAYERS),
        ({"format": None}, [*_LAYERS, "lm_head"]),
        ({"family": "phi3"}, "all-linear"),
        (shape("qwen3_5"), "all-linear"),
        (shape("deepseek_v3"), ["kv_a_proj_with_mqa", "kv_b_proj"]),
        (shape("glm4_moe_lite"), "all-linear"),  # which peft takes to include the routers
        (shape("qwen2_moe"), ["shared_expert_gate"]),
    ],
    ids=[
        "llama",
        "fp8",
        "dense",
        "merged-projections",
        "recurrent",
        "latent",
        "router",
        "shared-gate",
    ],
)
def test_an_adapter_stays_in_the_fused_step(model, layers, optimize):
    """The kernels take an adapter for few tokens, so the longer prompt goes another way."""
    fast, plain = twins(optimize, config(layers), **model)
    said_alike(fast, plain, (40, 7))
    before = said_alike(fast, plain)
    for each in (fast, plain):  # as an optimizer would
        for name, parameter in each.named_parameters():
            if "lora_B" in name:
                parameter.data.neg_()
    assert step_errors(said_alike(fast, plain), before).mean() > 0.08


@pytest.mark.filterwarnings("ignore:.*[mM]erg")
def test_the_step_follows_what_peft_changes(optimize):
    fast, plain = twins(optimize, config(lora_dropout=0.5), format=None)

    def add_another(model):
        torch.manual_seed(2)
        model.add_adapter("other", config(["k_proj", "down_proj"], r=3))
        model.eval().set_adapter("other")

    def rescale(model):
        for module in model.modules():
            if isinstance(module, peft.tuners.lora.LoraLayer):
                module.scale_layer(-2)

    def rescale_and_merge(model):
        rescale(model)
        model.merge_adapter()

    changes = (
        add_another,
        rescale,
        lambda model: model.base_model.disable_adapter_layers(),
        lambda model: model.base_model.enable_adapter_layers(),
        rescale_and_merge,
    )
    before = said_alike(fast, plain)
    for change in changes:
        change(fast), change(plain)
        after = said_alike(fast, plain)
        assert step_errors(after, before).min() > 0.05
        before = after


@pytest.mark.parametrize("case", ["use_dora", "lora_bias", "two"])
@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_other_adapters_run_by_their_own_forward(case, optimize):
    settings = {} if case == "two" else {case: True}
    lora = config(["down_proj"], **settings)
    fast, plain = twins(optimize, lora, format=None)
    for model in (fast, plain) if case == "two" else ():
        torch.manual_seed(2)
        model.add_adapter("other", copy.deepcopy(lora))
        model.eval().base_model.set_adapter(["default", "other"])
    with pytest.warns(UserWarning, match="only partly fused.*down_proj"):
        said_alike(fast, plain)
