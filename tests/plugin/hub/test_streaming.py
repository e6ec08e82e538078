"""Quantizing a dense checkpoint as it loads, through fp4kit.load and transformers' own door."""

import models
import pytest
import samples
import torch
from reference import FORMATS
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    CompressedTensorsConfig,
)
from transformers.quantizers import auto

import fp4kit

pytestmark = [
    pytest.mark.filterwarnings("ignore:fp4kit.*slow path"),
    pytest.mark.filterwarnings("error:fp4kit could not stream"),
]
BUILDERS = {
    "llama": lambda: models.causal_lm(attention_bias=True, tie_word_embeddings=True),
    "gpt2": models.gpt2,
    "t5": models.t5,
    **{family: lambda family=family: models.moe(family) for family in models.MOE_FAMILIES},
}


def assert_same_state(found, wanted):
    found, wanted = found.state_dict(), wanted.state_dict()
    assert found.keys() == wanted.keys()
    assert all(torch.equal(found[key].float(), wanted[key].float()) for key in wanted)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("family", BUILDERS)
def test_streaming_gives_the_bytes_that_patching_does(family, format, any_device, tmp_path):
    model = BUILDERS[family]()
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    fp4kit.patch_model(model.to(any_device, torch.bfloat16), format)
    assert_same_state(fp4kit.load(tmp_path, format, "bfloat16", any_device), model)


def test_fp4config_takes_patch_models_arguments(tmp_path):
    model = models.causal_lm(tie_word_embeddings=True)
    model.save_pretrained(tmp_path)
    arguments = ({"mlp": "mxfp4", "*": "nvfp4", "lm_head": "nvfp4"}, ["o_proj"])
    config = fp4kit.FP4Config(*arguments, method="nearest")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    fp4kit.patch_model(model, *arguments, method="nearest")
    assert_same_state(loaded, model)
    assert '"quant_method": "fp4kit"' in repr(loaded.config)
    assert models.logits(loaded.half()).dtype == torch.float16


def test_pickled_weights_load_with_a_notice(tmp_path):
    model = models.causal_lm()
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.warns(UserWarning, match="could not stream 14 layers"):
        loaded = fp4kit.load(tmp_path, "nvfp4")
    fp4kit.patch_model(model, "nvfp4")
    assert_same_state(loaded, model)


def test_a_nan_or_a_missing_weight_is_refused_by_name(tmp_path):
    models.causal_lm().save_pretrained(tmp_path)
    key = "model.layers.1.self_attn.v_proj"
    with samples.tensors_of(tmp_path) as tensors:
        tensors[f"{key}.weight"][0, 0] = torch.nan
    with pytest.raises(ValueError, match=f"{key}: the weight holds NaN"):
        fp4kit.load(tmp_path, "nvfp4")
    with samples.tensors_of(tmp_path) as tensors:
        del tensors[f"{key}.weight"]
    with pytest.raises(ValueError, match=f"lacks {key}"):
        fp4kit.load(tmp_path, "nvfp4")


def test_the_device_map_is_planned_with_packed_sizes(any_device, tmp_path):
    model = models.causal_lm(hidden_size=256, intermediate_size=1024, num_hidden_layers=6)
    model.save_pretrained(tmp_path)
    report = fp4kit.patch_model(model, "nvfp4")
    place = 0 if any_device.type == "cuda" else "cpu"
    assert report.bytes_before > 4 * report.bytes_after

    def load(room):
        memory = {place: int(room * report.bytes_after)}
        return fp4kit.load(tmp_path, "nvfp4", device_map="auto", max_memory=memory)

    assert {each.device.type for each in load(1.4).buffers()} == {any_device.type}
    with pytest.raises(ValueError, match="cannot be offloaded"):
        load(0.7)


@pytest.mark.gpu
def test_the_embedding_can_be_offloaded(tmp_path):
    name = "ct-nvfp4a16-quip-llama"
    places = {"model.embed_tokens": "cpu", "lm_head": 0} | {
        f"model.{part}": 0 for part in ("layers", "norm", "rotary_emb")
    }
    model = fp4kit.load(samples.FOLDER / name, dtype="float32", device_map=places)
    wanted = samples.expected(name)
    torch.testing.assert_close(model(wanted["input_ids"]).logits.cpu(), wanted["logits"])


@pytest.mark.gpu
@pytest.mark.parametrize("is_packed", [False, True])
def test_loading_peaks_near_the_packed_size(is_packed, tmp_path):
    model = models.causal_lm(
        hidden_size=2048, intermediate_size=8192, num_hidden_layers=3
    ).bfloat16()
    if is_packed:
        fp4kit.patch_model(model.cuda(), "nvfp4")
    model.cpu().save_pretrained(tmp_path)
    torch.cuda.reset_peak_memory_stats()
    start = torch.cuda.memory_allocated()
    loaded = fp4kit.load(tmp_path, None if is_packed else "nvfp4", device_map="cuda")
    size = sum(each.nbytes for each in (*loaded.parameters(), *loaded.buffers()))
    loaded.model.layers[0].mlp(torch.ones(4, 2048, dtype=torch.bfloat16, device="cuda"))
    assert torch.cuda.max_memory_allocated() - start <= size + 2 * (2048 * 8192 * 2)


@pytest.fixture
def registered():
    before = dict(auto.AUTO_QUANTIZATION_CONFIG_MAPPING)
    fp4kit.register()
    fp4kit.register()
    yield
    for method in fp4kit.checkpoints.reader.READERS:
        auto.AUTO_QUANTIZATION_CONFIG_MAPPING.pop(method)
    auto.AUTO_QUANTIZATION_CONFIG_MAPPING.update(before)


@pytest.mark.filterwarnings("ignore:fp4kit expanded")
@pytest.mark.parametrize("name", samples.NAMES)
def test_after_register_plain_from_pretrained_is_ours(name, registered):
    model = AutoModelForCausalLM.from_pretrained(samples.FOLDER / name, dtype=torch.float32)
    assert any(isinstance(each, fp4kit.FP4Linear | fp4kit.FP4Experts) for each in model.modules())
    assert samples.logit_error(model, name) < 1e-4


def test_after_register_a_model_without_its_head_loads(registered):
    model = AutoModel.from_pretrained(samples.FOLDER / "ct-nvfp4a16-qwen3moe")
    assert isinstance(model.layers[1].mlp.experts, fp4kit.FP4Experts)
    model = AutoModelForSequenceClassification.from_pretrained(samples.FOLDER / "ct-nvfp4a16-llama")
    assert type(model.score) is torch.nn.Linear


def test_register_leaves_other_schemes_to_transformers(registered):
    group = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "int"}}
    config = {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}
    assert isinstance(auto.AutoQuantizationConfig.from_dict(config), CompressedTensorsConfig)


def test_loading_registers_nothing():
    fp4kit.load(samples.FOLDER / "ct-nvfp4a16-llama")
    assert auto.AUTO_QUANTIZATION_CONFIG_MAPPING["compressed-tensors"] is CompressedTensorsConfig
