"""W4A8: activations="fp8" on whole models."""

import decoding
import models
import pytest
import torch
from reference import error

import fp4kit
from fp4kit.plugin.generate import hooks
from fp4kit.plugin.patch.expanding import packed_weights


@pytest.mark.filterwarnings("ignore:fp4kit. this checkpoint")
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_it_changes_long_inputs_a_little_and_is_not_saved(format, tmp_path):
    model = decoding.quantized("qwen3_moe", format, torch.float32)
    model.save_pretrained(tmp_path / "plain")
    rounded = fp4kit.load(tmp_path / "plain", activations="fp8").eval()
    assert {each.activations for each in packed_weights(rounded)} == {"fp8"}
    ids = torch.randint(256, (1, 70))
    with torch.no_grad():
        assert error(rounded(ids[:, :64]).logits, model(ids[:, :64]).logits) < 1e-5
        assert 0.01 < error(rounded(ids).logits, model(ids).logits) < 0.3
    rounded.save_pretrained(tmp_path / "again")
    first, second = (fp4kit.load(tmp_path / name).config for name in ("plain", "again"))
    assert first.quantization_config.to_dict() == second.quantization_config.to_dict()
    assert '"input_activations": {' not in (tmp_path / "again" / "config.json").read_text()


def test_the_quantizer_says_where_it_belongs(tmp_path):
    with pytest.raises(ValueError, match="choose it when you load"):
        fp4kit.quantize_model(models.causal_lm("llama"), tmp_path / "out", activations="fp8")


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:fp4kit")
def test_the_fused_step_rounds_a_long_prompt_and_no_short_one():
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs FP8 tensor cores")
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "max_position_embeddings": 2048}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 128}
    model = decoding.lively("llama", torch.bfloat16, **sizes, **heads).cuda()
    fp4kit.patch_model(model, "nvfp4", method="nearest")
    fp4kit.optimize_decode(model)
    inputs, tokens = [decoding.prompts([n], "cpu") for n in (40, 1500)], torch.randint(256, (1, 3))
    plain = [decoding.forced(model, each, tokens) for each in inputs]
    fp4kit.patch_model(model, "nvfp4", activations="fp8")
    short, long = (
        decoding.step_errors(decoding.forced(model, each, tokens), wanted).max()
        for each, wanted in zip(inputs, plain, strict=True)
    )
    assert short == 0 and 0.02 < long < 0.3
    assert hooks.engine_of(hooks.generator_in(model)).fused
