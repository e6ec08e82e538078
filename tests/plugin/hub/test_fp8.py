"""FP8 checkpoints stay packed, and are saved back as they came."""

import contextlib
import json
from pathlib import Path
from typing import Any

import models
import pytest
import samples
import torch
import transformers
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from reference import error
from safetensors.torch import load_file, save_file

import fp4kit
from fp4kit.checkpoints.summary import summarize
from fp4kit.plugin.hub import builder
from fp4kit.plugin.patch.expanding import packed_weights
from fp4kit.plugin.patch.report import model_bytes

pytestmark = pytest.mark.filterwarnings("ignore:fp4kit")
MIXED = "ct-nvfp4-fp8-mixed-llama"
# By compressed-tensors' preset: the rows and columns under a scale, and our format.
PRESETS = {
    "FP8": (9999, 9999, "fp8"),
    "FP8_DYNAMIC": (1, 9999, "fp8"),
    "FP8_BLOCK": (128, 128, "block-fp8"),
    "MXFP8": (1, 32, "mxfp8"),
}
# No size is a multiple of 128.
FAMILIES = {
    "llama": lambda: models.causal_lm(hidden_size=160, intermediate_size=288, mlp_bias=True),
    "experts": lambda: models.moe(hidden_size=160, moe_intermediate_size=160, head_dim=40),
}


def encode(matrix, height, width):
    """The codes, the scales and the values."""
    blocks = [[part.abs().max() for part in rows.split(width, 1)] for rows in matrix.split(height)]
    scales = torch.tensor(blocks) / 448
    scales = scales.log2().ceil().exp2() if width == 32 else scales
    rows, columns = map(torch.arange, matrix.shape)
    spread = scales[rows // height][:, columns // width]
    codes = (matrix / spread).to(torch.float8_e4m3fn)
    stored = (scales.log2() + 127).byte() if width == 32 else scales
    return codes, stored.flatten() if height > 128 else stored, codes.float() * spread


def write(model, folder, preset, height: int | None = None):
    """Every projection and the head in FP8. Returns a dense model with their values."""
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    stored = dict(tensors)
    for key in [key for key in tensors if key.endswith(("_proj.weight", "lm_head.weight"))]:
        block = (height or PRESETS[preset][0], PRESETS[preset][1])
        stored[key], stored[f"{key}_scale"], tensors[key] = encode(tensors[key], *block)
        if preset == "FP8":
            stored[key.replace("weight", "input_scale")] = torch.rand(1) + 0.1
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    dense = type(model).from_pretrained(folder)
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    describe(folder, preset)
    return dense


def describe(folder, preset):
    group = preset_name_to_scheme(preset, ["Linear"]).model_dump(mode="json")
    with samples.json_of(folder / "config.json") as config:
        config["quantization_config"] = {
            "quant_method": "compressed-tensors",
            "format": "mxfp8-quantized" if preset == "MXFP8" else "float-quantized",
            "config_groups": {"group_0": group},
        }


def quantization_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def assert_same_tensors(first, second):
    first, second = (load_file(each / "model.safetensors") for each in (first, second))
    assert first.keys() == second.keys()
    for key, tensor in first.items():
        assert tensor.shape == second[key].shape, key
        assert torch.allclose(tensor.float(), second[key].float(), 1e-6, 0), key


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_scheme_stays_packed_and_is_saved_as_it_came(family, preset, tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    dense = write(FAMILIES[family](), source, preset)
    model = fp4kit.load(source)
    formats = [each.spec.name for each in packed_weights(model)]
    assert formats == [PRESETS[preset][2]] * (15 if family == "llama" else 13)
    assert model_bytes(model) < 1.08 * (source / "model.safetensors").stat().st_size
    assert error(models.logits(model), models.logits(dense)) < 1e-5
    state = model.state_dict()
    assert all(state[key].equal(each) for key, each in dense.state_dict().items())

    model.save_pretrained(out)
    assert_same_tensors(source, out)
    (group,) = QuantizationConfig.model_validate(quantization_of(out)).config_groups.values()
    wanted = preset_name_to_scheme(preset, [])
    for part in ("weights", "input_activations"):
        for field in ("num_bits", "strategy", "group_size", "block_structure", "dynamic"):
            assert getattr(getattr(group, part), field) == getattr(getattr(wanted, part), field)
    assert models.logits(fp4kit.load(out)).equal(models.logits(model))


def test_block_fp8_loads_at_the_size_of_its_files(tmp_path: Path) -> None:
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "vocab_size": 16}
    write(models.causal_lm(**sizes, num_hidden_layers=1), tmp_path, "FP8_BLOCK")
    size, summary = model_bytes(fp4kit.load(tmp_path)), summarize(tmp_path)
    assert size < 1.03 * summary.file_bytes
    assert summary.loaded_bytes == pytest.approx(size, 0.001)


@pytest.mark.parametrize(
    ("weights", "is_packed"),
    [
        ({"strategy": "group", "group_size": 128, "block_structure": None}, False),
        ({"block_structure": [4, 128]}, False),
        ({"block_structure": [8, 128]}, True),
    ],
)
def test_blocks_stay_packed_if_8_rows_share_them(
    weights: dict[str, Any], is_packed: bool, tmp_path: Path, recwarn: pytest.WarningsRecorder
) -> None:
    height = (weights["block_structure"] or [1])[0]
    dense = write(
        models.causal_lm(hidden_size=256, intermediate_size=256), tmp_path, "FP8_BLOCK", height
    )
    with samples.config_of(tmp_path) as config:
        config["config_groups"]["group_0"]["weights"] |= weights
    model = fp4kit.load(tmp_path)
    notices = [each for each in recwarn if "height is not a multiple of 8" in str(each.message)]
    assert (len(list(packed_weights(model))), len(notices)) == ((15, 0) if is_packed else (0, 1))
    assert error(models.logits(model), models.logits(dense)) < 1e-5
    assert summarize(tmp_path).loaded_bytes == pytest.approx(model_bytes(model), 0.01)


def test_experts_that_would_start_inside_a_run_of_rows_are_expanded(tmp_path: Path) -> None:
    """132 gate and 132 up rows make whole runs, and 130 of each do not."""
    for inner in (132, 130):
        folder = tmp_path / str(inner)
        dense = write(
            models.moe(hidden_size=160, moe_intermediate_size=inner, head_dim=40),
            folder,
            "FP8_BLOCK",
        )
        notice = pytest.warns(UserWarning, match="expanded 2 FP8.*joined off a multiple of 8 rows")
        with notice if inner == 130 else contextlib.nullcontext():
            model = fp4kit.load(folder)
        for each in (model, dense):  # torch's grouped_mm refuses such rows
            each.set_experts_implementation("eager")
        assert len(list(packed_weights(model))) == (9 if inner == 130 else 13)
        assert error(models.logits(model), models.logits(dense)) < 1e-5


def test_the_tools_own_mixed_checkpoint(tmp_path):
    model = fp4kit.load(samples.FOLDER / MIXED)
    assert samples.logit_error(model, MIXED) < 0.02
    assert model_bytes(model) < 1.1 * (samples.FOLDER / MIXED / "model.safetensors").stat().st_size
    assert summarize(samples.FOLDER / MIXED).loaded_bytes == pytest.approx(model_bytes(model), 0.02)
    model.save_pretrained(tmp_path)
    assert_same_tensors(samples.FOLDER / MIXED, tmp_path)


@pytest.mark.gpu
def test_a_mixed_checkpoint_stays_packed_on_a_gpu(tmp_path):
    model = fp4kit.load(samples.FOLDER / MIXED, device_map="cuda")
    assert samples.logit_error(model, MIXED) < 0.03
    assert len(list(packed_weights(model))) == 14
    model.save_pretrained(tmp_path)
    assert_same_tensors(samples.FOLDER / MIXED, tmp_path)


@pytest.mark.parametrize("form", ["packed", "expanded later", "expanded at load"])
def test_trainer_resumes_from_what_was_saved(form, tmp_path, monkeypatch):
    folder = samples.copy(MIXED, tmp_path)
    with samples.tensors_of(folder) as tensors:
        tensors[f"{samples.Q_PROJ}.pre_quant_scale"] = torch.rand(128) + 0.5
    fp4kit.load(folder).save_pretrained(tmp_path / "out")
    saved = load_file(tmp_path / "out" / "model.safetensors")
    monkeypatch.setattr(builder, "has_kernels", lambda *_: form != "expanded at load")
    model = fp4kit.load(folder)
    if form == "expanded later":
        model.get_submodule(samples.Q_PROJ).weight.norm()
    wanted = samples.logits(model, MIXED)
    model.load_state_dict(saved, strict=False)
    assert samples.logits(model, MIXED).equal(wanted)
    del saved[f"{samples.Q_PROJ}.weight_scale"]
    with pytest.raises(RuntimeError, match=r"q_proj\.weight_scale is not with it"):
        model.load_state_dict(saved, strict=False)


def test_another_writers_conv1d_keeps_its_orientation(tmp_path):
    model, key = models.gpt2(), "transformer.h.0.attn.c_proj.weight"
    model.save_pretrained(tmp_path)
    with samples.tensors_of(tmp_path) as tensors:
        tensors[key], tensors[f"{key}_scale"], values = encode(tensors[key], 9999, 9999)
    describe(tmp_path, "FP8")
    assert fp4kit.load(tmp_path).state_dict()[key].equal(values)


def test_a_model_of_fp8_alone_saves_a_given_state_dict_dense(tmp_path):
    dense = write(models.causal_lm(), tmp_path / "source", "FP8_DYNAMIC")
    model = fp4kit.load(tmp_path / "source")
    with pytest.warns(UserWarning, match="expanded an FP8 layer, because it is saved"):
        model.save_pretrained(tmp_path / "out", state_dict=model.state_dict())
    assert models.logits(type(dense).from_pretrained(tmp_path / "out")).equal(models.logits(dense))


@pytest.mark.parametrize("format", ["fp8", "mxfp8"])
def test_a_mapping_at_load_matches_patching_and_plain_transformers(format, tmp_path):
    formats = {"down_proj": format, "lm_head": format, "*": "nvfp4"}
    models.causal_lm(tie_word_embeddings=True).bfloat16().save_pretrained(tmp_path / "dense")
    patched = fp4kit.load(tmp_path / "dense")
    fp4kit.patch_model(patched, formats)
    model = fp4kit.load(tmp_path / "dense", formats)
    assert models.logits(model).equal(models.logits(patched))
    model.save_pretrained(tmp_path / "out")
    assert models.logits(fp4kit.load(tmp_path / "out")).equal(models.logits(model))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert error(models.logits(theirs), models.logits(model)) < 0.02


@pytest.mark.parametrize("build", [models.gpt2, lambda: models.moe("gpt_oss")])
def test_transposed_weights_and_experts_biases_survive_a_save(build, tmp_path):
    model = build()
    fp4kit.patch_model(model, "fp8")
    model.save_pretrained(tmp_path)
    again = fp4kit.load(tmp_path)
    assert len(list(packed_weights(again))) == len(list(packed_weights(model)))
    assert models.logits(again).equal(models.logits(model))


def test_an_fp4_format_still_applies_to_fp8_layers():
    model = fp4kit.load(samples.FOLDER / MIXED, {"q_proj": "mxfp4", "k_proj": "mxfp8"})
    attention = model.model.layers[0].self_attn
    assert [each.spec.name for each in packed_weights(attention)] == ["mxfp4", "fp8", "fp8", "fp8"]


def test_a_layer_that_expanded_is_saved_dense_beside_the_others(tmp_path):
    model = fp4kit.load(samples.FOLDER / MIXED, dtype="float32")
    with pytest.warns(UserWarning, match="expanded an FP8 layer"):
        model.model.layers[0].self_attn.o_proj.weight.data.mul_(1.01)
    model.save_pretrained(tmp_path)
    again = fp4kit.load(tmp_path)
    assert len(list(packed_weights(again))) == 13
    assert error(samples.logits(again, MIXED), samples.logits(model, MIXED)) < 1e-5


def test_a_device_without_the_kernel_gets_dense_layers_and_one_notice(monkeypatch):
    monkeypatch.setattr(builder, "has_kernels", lambda *_: False)
    with pytest.warns(UserWarning, match="expanded 8 FP8 layers.*no FP8 kernel on cpu"):
        model = fp4kit.load(samples.FOLDER / MIXED)
    assert type(model.get_submodule(samples.Q_PROJ)) is torch.nn.Linear
    assert samples.logit_error(model, MIXED) < 0.02


@pytest.mark.parametrize(
    ("name", "key", "algorithm"),
    [
        (MIXED, "{0}_scale", None),
        ("modelopt-nvfp4-llama", "{0}_proj.{0}_scale", "FP8"),
        ("modelopt-nvfp4-llama", "{0}_proj.{0}_scale", "NVFP4"),
        ("quark-mxfp4-llama", "{0}_proj.output_scale", None),
    ],
)
def test_an_fp8_caches_scales_are_saved(name, key, algorithm, tmp_path):
    folder, out = samples.copy(name, tmp_path), tmp_path / "out"
    attention = "model.layers.1.self_attn."
    with samples.tensors_of(folder) as tensors:
        tensors |= {
            attention + key.format(kind): torch.tensor([x]) for kind, x in (("k", 2.0), ("v", 3.0))
        }
    if algorithm:
        with samples.json_of(folder / "hf_quant_config.json") as side:
            side["quantization"]["kv_cache_quant_algo"] = algorithm
    fp4kit.load(folder).save_pretrained(out)
    pruned = fp4kit.load(out)
    del pruned.model.layers[0]
    pruned.save_pretrained(out)
    attention = "model.layers.0.self_attn."
    saved, scheme = load_file(out / "model.safetensors"), quantization_of(out)["kv_cache_scheme"]
    found = {
        key: each.tolist() for key, each in saved.items() if key.endswith(("k_scale", "v_scale"))
    }
    if algorithm == "NVFP4":
        assert (found, scheme) == ({}, None)
    else:
        assert found == {f"{attention}k_scale": [2], f"{attention}v_scale": [3]}
        assert (scheme["type"], scheme["num_bits"]) == ("float", 8)
