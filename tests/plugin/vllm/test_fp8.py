"""Checkpoints that mix FP8 with NVFP4 take the fused step, with every layer on our kernels."""

import contextlib
import os
from pathlib import Path
from typing import Any
from unittest import mock

import models
import pytest
import torch
from reference import error
from safetensors.torch import load_file
from samples import config_of, tensors_of
from vllm_engines import answers, engine, errors, is_fused, messages, prompts
from vllm_models import loaded, logits

import fp4kit

pytestmark = pytest.mark.filterwarnings("ignore:fp4kit")
WIDTH = 512  # two blocks for each of two ranks
# A scale's shape, and compressed-tensors' words for the weights and for the activations.
KINDS = {
    "tensor": ((), {"strategy": "tensor"}, {"strategy": "tensor"}),
    "row": ((WIDTH, 1), {"strategy": "channel"}, None),
    "block": ((4, 4), {"strategy": "block", "block_structure": [128, 128]}, None),
    "small block": ((8, 8), {"strategy": "block", "block_structure": [64, 64]}, None),
    "flat block": ((128, 4), {"strategy": "block", "block_structure": [4, 128]}, None),
    "mx": (
        (WIDTH, 16),
        {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"},
        None,
    ),
}
MODELOPT = {"tensor": "FP8", "block": "FP8_PB_WO", "mx": "MXFP8"}


def saved(folder, kind):
    """Attention in FP8, with scales that differ between the parts that vLLM merges."""
    model = models.causal_lm(hidden_size=WIDTH, num_key_value_heads=4, num_hidden_layers=1)
    fp4kit.patch_model(model, {"self_attn": "fp8", "*": "nvfp4"}, method="nearest")
    model.save_pretrained(folder)
    shape, weights, activations = KINDS[kind]
    with tensors_of(folder) as tensors:
        for key in [key for key in tensors if "self_attn" in key and "weight_scale" in key]:
            exponents = torch.randint(114, 117, shape, dtype=torch.uint8)
            tensors[key] = exponents if kind == "mx" else 1e-4 + 3e-4 * torch.rand(shape)
            if activations:
                tensors[key.replace("weight_scale", "input_scale")] = torch.ones(())
    with config_of(folder) as config:
        (group,) = (x for x in config["config_groups"].values() if x["weights"]["num_bits"] == 8)
        numbers = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False}
        group["weights"] = numbers | weights
        group["input_activations"] = activations and numbers | activations
    return folder


def as_modelopt(folder, kind):
    with tensors_of(folder) as tensors:
        for key in list(tensors):
            if key.endswith("_packed"):
                tensors[key.removesuffix("_packed")] = tensors.pop(key)
            elif key.endswith("weight_global_scale"):
                tensors[key.replace("global_scale", "scale_2")] = 1 / tensors.pop(key)[0]
            elif kind == "block" and "self_attn" in key and "weight_scale" in key:
                tensors[key] = tensors[key].view(4, 1, 4, 1)
        names = [key.removesuffix(".weight") for key in tensors if key.endswith("_proj.weight")]
    fp4, fp8 = {"quant_algo": "W4A16_NVFP4", "group_size": 16}, {"quant_algo": MODELOPT[kind]}
    with config_of(folder) as config:
        config.clear()
        config["quantized_layers"] = {name: fp4 if "mlp" in name else fp8 for name in names}
        config.update(quant_method="modelopt", quant_algo="MIXED_PRECISION", ignore=["lm_head"])
    return folder


def formats_of(model):
    layouts = (vars(each).get("fp4kit_weight_layout") for each in model.modules())
    return [layout[1] for layout in layouts if layout]


def run(folder, dtype="float32"):
    with engine(folder, dtype) as llm:
        assert is_fused(llm)
        found, (formats,) = answers(llm, prompts(3, 30), 2), llm.apply_model(formats_of)
    return errors(folder, found).max().item(), formats


@pytest.mark.parametrize(
    ("kind", "format"), [("tensor", "fp8"), ("row", "fp8"), ("block", "block-fp8"), ("mx", "mxfp8")]
)
def test_compressed_tensors(ranks, kind, format, tmp_path):
    worst, formats = ranks(run, saved(tmp_path, kind))[0]
    assert sorted(formats) == sorted(2 * [format, "nvfp4"]) and worst < 1e-4


@pytest.mark.parametrize(
    ("kind", "format"), [("tensor", "fp8"), ("block", "block-fp8"), ("mx", "mxfp8")]
)
def test_modelopt(one_rank, kind, format, tmp_path):
    """vLLM refuses it in float32."""
    ((worst, formats),) = one_rank(run, as_modelopt(saved(tmp_path, kind), kind), "float16")
    assert sorted(formats) == sorted(2 * [format, "nvfp4"]) and worst < 5e-3


def reloaded_error(folder, other, mode):
    from vllm.model_executor.model_loader.reload.inplace import reload_weights_from_iterator

    ids, tensors = torch.randint(256, (1, 12)), load_file(other / "model.safetensors")
    with mock.patch.dict(os.environ, VLLM_RELOAD_MODE=mode), loaded(folder) as (model, config):
        reload_weights_from_iterator(config, model, iter(tensors.items()), True)
        return error(logits(model, ids), fp4kit.load(other)(ids).logits)


@pytest.mark.parametrize("mode", ["layerwise", "direct"])
def test_new_weights_in_the_swap(one_rank, mode, tmp_path):
    folders = (saved(tmp_path / name, "block") for name in ("old", "new"))
    assert max(one_rank(reloaded_error, *folders, mode)) < 1e-4


def log_of_building(folder):
    """Whether vLLM then finds a kernel of its own on a CPU is not our concern."""
    with messages() as log, contextlib.suppress(Exception), loaded(folder):
        pass
    return log


@pytest.mark.parametrize("kind", ["small block", "flat block"])
def test_other_blocks_stay_with_vllm(one_rank: Any, kind: str, tmp_path: Path) -> None:
    (log,) = one_rank(log_of_building, saved(tmp_path, kind))
    block = KINDS[kind][1]["block_structure"]
    assert (
        f"fp4kit leaves FP8 layers to vLLM's own kernels, because their blocks are {block}" in log
    )
