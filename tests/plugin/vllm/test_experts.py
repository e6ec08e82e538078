"""Experts in vLLM's engine, against fp4kit's own logits."""

import contextlib
import os
from unittest import mock

import models
import pytest
import samples
import torch
from safetensors.torch import load_file
from samples import config_of, tensors_of
from vllm_engines import answers, engine, errors, messages, prompts
from vllm_models import configured

import fp4kit

pytestmark = pytest.mark.filterwarnings("ignore:fp4kit")


def saved(folder, family, format, **settings):
    """Its weights are exact in bfloat16, which is how vLLM keeps gpt-oss's biases."""
    model = models.moe(family, head_dim=32, **settings).bfloat16()
    fp4kit.patch_model(model, format, method="nearest")
    model.save_pretrained(folder)
    return folder


def compressed_nvfp4(folder):
    """llmcompressor's, with a global scale of its own for each expert, gate and up."""
    folder = samples.copy("ct-nvfp4a16-qwen3moe", folder)
    (folder / "expected.safetensors").unlink()  # vLLM would take it for a shard
    with tensors_of(folder) as tensors:
        for key in tensors:
            if ".experts." in key and key.endswith("global_scale"):
                tensors[key] *= 0.1 + 0.4 * torch.rand(())
    return folder


def modelopt(folder):
    with tensors_of(folder := compressed_nvfp4(folder)) as tensors, config_of(folder) as config:
        for name in [key.rpartition(".")[0] for key in tensors if key.endswith("_packed")]:
            tensors[f"{name}.weight"] = tensors.pop(f"{name}.weight_packed")
            tensors[f"{name}.weight_scale_2"] = 1 / tensors.pop(f"{name}.weight_global_scale")[0]
            tensors[f"{name}.input_scale"] = torch.tensor(0.01)
        ignored = config["ignore"]
        config.clear()
        config.update(quant_method="modelopt", quant_algo="NVFP4", group_size=16, ignore=ignored)
    return folder


def compressed_mxfp4(folder):
    """Mixtral's names, and no experts' width that the back end's tiles divide."""
    return saved(folder, "mixtral", "mxfp4", intermediate_size=192)


def with_a_shared_expert(folder):
    return saved(folder, "qwen2_moe", "nvfp4")


def gpt_oss(folder):
    """Three blocks wide, so that the second of two ranks gets one and some padding."""
    return saved(folder, "gpt_oss", {"experts": "mxfp4"})


@contextlib.contextmanager
def float32_allowed():
    """vLLM refuses it for these two. It shows errors that 16 bits would hide."""
    from vllm.model_executor.layers.quantization import modelopt, mxfp4

    with contextlib.ExitStack() as patches:
        for config in (modelopt.ModelOptNvFp4Config, mxfp4.Mxfp4Config):
            patch = mock.patch.object(config, "get_supported_act_dtypes")
            patches.enter_context(patch).return_value = [torch.float32, torch.bfloat16]
        yield


def run(folder, dtype, **settings):
    with messages() as log, float32_allowed(), engine(folder, dtype, **settings) as llm:
        return errors(folder, answers(llm, prompts(2, 9, 30), 4)).tolist(), log


@pytest.mark.parametrize(
    ("save", "method"),
    [
        (compressed_nvfp4, "FP4KitNvFp4Experts"),
        (with_a_shared_expert, "FP4KitNvFp4Experts"),
        (modelopt, "FP4KitModelOptExperts"),
        (compressed_mxfp4, "FP4KitMxFp4Experts"),
        (gpt_oss, "FP4KitGptOssExperts"),
    ],
)
def test_each_layout_gives_our_logits(ranks, save, method, tmp_path):
    results = ranks(run, save(tmp_path), "float32")
    found, log = results[0]
    assert max(found) < 1e-4
    assert f"Using {method} of fp4kit {fp4kit.__version__}" in log
    # Our step reads the experts' weights itself on one rank, and calls vLLM's module on two.
    is_fused = save is not with_a_shared_expert
    assert any(line.startswith("Using the fused step") for line in log) == is_fused
    assert any(line.endswith(", experts") for line in log) == (is_fused and len(results) == 2)


@pytest.mark.parametrize("save", [modelopt, gpt_oss])
def test_in_bfloat16(one_rank, save, tmp_path):
    """The median, because a router's near-tie may fall the other way."""
    ((found, _),) = one_rank(run, save(tmp_path), "bfloat16")
    assert torch.tensor(found).median() < 2e-2


def reloads(folder, other, mode):
    from vllm.model_executor.model_loader.reload.inplace import reload_weights_from_iterator

    def addresses(model):
        return [each.data_ptr() for name, each in model.named_parameters() if each.ndim == 1]

    with mock.patch.dict(os.environ, VLLM_RELOAD_MODE=mode), engine(folder) as llm:
        (model,), config = llm.apply_model(lambda model: model), llm.llm_engine.vllm_config
        before, tensors = addresses(model), load_file(other / "model.safetensors")
        reload_weights_from_iterator(config, model, iter(tensors.items()), True)
        assert addresses(model) == before
        assert errors(other, answers(llm, prompts(9), 2)).max() < 1e-4


@pytest.mark.parametrize("mode", ["layerwise", "direct"])
def test_new_weights_go_where_cuda_graphs_look_for_them(one_rank, mode, tmp_path):
    folders = [saved(tmp_path / name, "qwen3_moe", "nvfp4") for name in ("first", "second")]
    one_rank(reloads, *folders, mode)


def chosen_method(folder, settings, layer):
    """For a layer that is built, but not filled: vLLM's own kernels need a GPU."""
    with messages() as log:
        from vllm import config
        from vllm.model_executor.layers.fused_moe import FusedMoEFactory

        kinds = {"kernel_config": config.KernelConfig, "lora_config": config.LoRAConfig}
        settings = {name: kinds.get(name, dict)(**each) for name, each in settings.items()}
        with configured(folder, "bfloat16", **settings) as whole:
            sizes = {"num_experts": 4, "top_k": 2, "hidden_size": 64, "intermediate_size": 64}
            runner = FusedMoEFactory(
                **sizes | layer,
                quant_config=whole.quant_config,
                prefix="model.layers.0.mlp.experts",
            )
    return type(runner.routed_experts.quant_method).__name__, log


@pytest.mark.parametrize(
    ("settings", "layer", "reason"),
    [
        ({"parallel": {"enable_expert_parallel": True}}, {}, "expert parallelism"),
        ({"lora_config": {}}, {}, "LoRA"),
        ({"kernel_config": {"moe_backend": "marlin"}}, {}, "--moe-backend asks for marlin"),
        ({}, {"activation": "swiglustep"}, "activation swiglustep"),
        ({}, {"apply_router_weight_on_input": True}, "routing weights"),
        ({}, {"has_bias": True}, "biases"),
        ({}, {"intermediate_size": 96}, "48 columns cut a block of 32"),
    ],
)
def test_what_we_cannot_take_stays_with_vllm(two_ranks, settings, layer, reason, tmp_path):
    folder = saved(tmp_path, "qwen3_moe", "mxfp4")
    method, (line,) = two_ranks(chosen_method, folder, settings, layer)[0]
    assert method == "CompressedTensorsW4A4Mxfp4MoEMethod"
    assert "leaves experts to vLLM" in line and reason in line
