"""Layers that are run one at a time give what the whole model gives."""

import copy

import models
import pytest
import torch
import transformers
from reference import error
from torch import nn

import fp4kit
from fp4kit.offline.stream import CalibrationBatch, State, start_batches
from fp4kit.offline.trace import trace

pytestmark = pytest.mark.filterwarnings("ignore:fp4kit")
FAMILIES = {
    "gemma4_text": {  # its last layers reuse earlier keys and values
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        **{"head_dim": 16, "global_head_dim": 32, "sliding_window": 8},
        **{"vocab_size_per_layer_input": 256, "hidden_size_per_layer_input": 16},
    },
    "glm_moe_dsa": {  # some layers attend to the tokens that an earlier one chose
        "indexer_types": ["full", "shared"] * 2,
        **{"index_topk": 4, "index_head_dim": 32, "index_n_heads": 2, "first_k_dense_replace": 4},
        **{"kv_lora_rank": 32, "q_lora_rank": 32, "num_key_value_heads": 4},
        **{"qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16},
    },
    "zaya": {  # a router's state goes on, as a positional argument
        **{"head_dim": 16, "num_experts": 2, "moe_intermediate_size": 32, "router_hidden_size": 16},
    },
    "inkling2_text": {  # the decoder stacks up earlier layers' results, for later ones to attend to
        **{"n_layers_per_attn_res_block": 2, "unpadded_vocab_size": 256, "head_dim": 16},
        **{"swa_num_attention_heads": 4, "swa_num_key_value_heads": 2, "swa_head_dim": 16},
        **{"n_routed_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 32},
    },
}


def last_output(decoder, ids):
    seen = []
    with decoder.layers[-1].register_forward_hook(lambda _, __, output: seen.append(output)):
        decoder(ids, use_cache=False)
    return seen[0][0] if isinstance(seen[0], tuple) else seen[0]


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_what_layers_hand_on_reaches_later_ones_in_each_copy(family, save, opened, quantize):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip("needs a later transformers")
    settings = {"num_hidden_layers": 4, "initializer_range": 0.1} | FAMILIES[family]
    original = save(models.causal_lm(family, **settings))
    quantized, ids = copy.deepcopy(original), torch.randint(256, (3, 16))
    fp4kit.patch_model(quantized.model.layers, "nvfp4")
    (batch,) = start_batches(opened(), "model.layers", ids, torch.device("cpu"))
    for layers in zip(original.model.layers, quantized.model.layers, strict=True):
        batch.run(layers[1], batch.actual)  # calibration runs each many times
        batch.advance(*layers)
    for model, state in ((original, batch.original), (quantized, batch.actual)):
        assert error(state.hidden, last_output(model.model, ids)) < 1e-5
    report = quantize(calibration=True)
    assert {each.method for each in report.layers if "o_proj" in each.name} == {"gptq"}


def test_gemma4_gains_from_calibration(save, quantize, tmp_path):
    settings = {"num_hidden_layers": 4, "initializer_range": 0.08} | FAMILIES["gemma4_text"]
    model, ids = save(models.causal_lm("gemma4_text", **settings)), torch.randint(256, (32, 32))
    report = quantize(calibration=ids)
    quantize(out="plain")
    assert {each.method for each in report.layers if ".layers." in each.name} == {"gptq"}
    found = [fp4kit.load(tmp_path / out)(ids).logits for out in ("out", "plain")]
    calibrated, plain = (error(each, model(ids).logits) for each in found)
    assert calibrated < 0.9 * plain


def test_an_encoder_is_calibrated(save, quantize):
    sizes = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 32}
    config = transformers.BertConfig(**sizes, num_hidden_layers=2, num_attention_heads=2)
    save(transformers.BertForSequenceClassification(config))
    report = quantize(calibration=True)
    assert {each.method for each in report.layers if ".layer." in each.name} == {"gptq"}


class Mixer(nn.Linear):
    def forward(self, hidden, other=0, notes=None):
        if notes is not None:
            notes.append(hidden)
            other = other + sum(notes)
        return super().forward(hidden + other).tanh()


class Decoder(nn.Module):
    """`course` takes the layers and the embedded tokens."""

    def __init__(self, course):
        super().__init__()
        self.embed, self.course = nn.Embedding(8, 4), course
        self.layers = nn.ModuleList(Mixer(4, 4) for _ in range(3))

    def forward(self, input_ids, use_cache):
        return self.course(self.layers, self.embed(input_ids))


def changes_in_place(layers, x):
    x = layers[0](x)
    x /= 2
    x[:, 0] = 1
    return layers[2](layers[1](x), x.flip(1))


def fills_a_list(layers, x):
    notes = []
    return layers[2](layers[1](layers[0](x, notes=notes)), 0, notes)


def passes_one_over(layers, x):
    return layers[2](layers[0](x))


@pytest.mark.parametrize("course", [changes_in_place, fills_a_list, passes_one_over])
@torch.no_grad()
def test_what_a_decoder_does_between_its_layers_is_done_again(course):
    decoder, ids = Decoder(course), torch.randint(8, (2, 5))
    hollow = copy.deepcopy(decoder)
    hidden, calls, _ = trace(hollow, hollow.layers, ids)
    batch = CalibrationBatch(State(hidden), State(hidden), calls)
    for layer in decoder.layers:
        batch.run(layer, batch.actual)
        batch.advance(layer, layer)
    assert batch.actual.hidden.equal(decoder(ids, False))


@pytest.mark.parametrize(
    "course",
    [
        lambda layers, x: layers[2](layers[1](layers[0](layers[0](x)))),
        lambda layers, x: layers[0](x) + layers[1](x) + layers[2](x),
        lambda layers, x: layers[2](layers[1](y) if (y := layers[0](x)).sum() > 0 else y),
    ],
    ids=["twice", "side by side", "by the values"],
)
def test_another_course_is_not_guessed_at(course):
    decoder = Decoder(course)
    assert trace(decoder, decoder.layers, torch.randint(8, (2, 5))) is None


def test_a_loop_over_all_layers_is_noticed():
    decoder = Decoder(lambda layers, x: nn.Sequential(*layers, *layers)(x))
    traced = trace(decoder, decoder.layers, torch.randint(8, (2, 5)))
    assert traced.loops and all(traced.calls)
