import models
import pytest
import torch
from reference import error
from transformers import AutoModelForCausalLM

from fp4kit.offline.rotation import ROTATING
from fp4kit.plugin.layers.transform import Transform
from fp4kit.quantize.transforms import block_rotation, fold_inverse

pytestmark = pytest.mark.filterwarnings("ignore:fp4kit")


def build(family, tied):
    settings = {"tie_word_embeddings": tied, "attention_bias": tied, "mlp_bias": tied}
    settings |= {"initializer_range": 0.1, "head_dim": 16 if family == "olmoe" else 32}
    return (models.moe if family in models.MOE_FAMILIES else models.causal_lm)(family, **settings)


@pytest.mark.parametrize("family", ROTATING)
@pytest.mark.parametrize("tied", [False, True], ids=["plain", "tied, with biases"])
def test_a_fused_rotation_alone_keeps_the_logits(
    family, tied, save, quantize, tmp_path, any_device
):
    model = save(build(family, tied))
    quantize(rotate="fused", skip=["*"], device=any_device)
    rotated = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert (models.logits(rotated) - models.logits(model)).abs().max() < 1e-4

    # And it did rotate: the stream, and apart from that the value heads.
    before, after = (each.model.embed_tokens.weight for each in (model, rotated))
    rotation = torch.linalg.lstsq(before, after).solution
    before, after = (each.model.layers[1].self_attn.o_proj.weight for each in (model, rotated))
    assert error(rotation, torch.eye(64)) > 1 and error(after, rotation.T @ before) > 1


@pytest.mark.parametrize("size", [16, 32])
def test_a_block_rotation_alone_keeps_the_logits(size):
    model, transform = build("llama", True), Transform(block_rotation(size, 0))
    wanted = models.logits(model)
    for layer in model.model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = fold_inverse(layer.weight.data, transform.values)
            layer.register_forward_pre_hook(lambda _, inputs: transform(*inputs))
    assert (models.logits(model) - wanted).abs().max() < 1e-4


@pytest.mark.parametrize(
    "build",
    [models.gpt2, lambda: models.causal_lm("gemma2"), lambda: models.moe("olmoe", clip_qkv=1.0)],
)
def test_what_cannot_be_rotated_exactly_is_refused(build, save, quantize, tmp_path):
    save(build())
    with pytest.raises(ValueError, match="cannot take a fused rotation exactly"):
        quantize(calibration=True, rotate="fused")
    assert [path.name for path in tmp_path.iterdir()] == ["dense"]


@pytest.mark.parametrize("rotate", ["fused", "block"])
def test_a_rotation_without_calibration_gets_a_warning(rotate, save, quantize):
    save(models.causal_lm())
    with pytest.warns(UserWarning, match="without calibration makes the model worse"):
        quantize(rotate=rotate)
