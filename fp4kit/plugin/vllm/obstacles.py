"""What in vLLM's configuration keeps a model from the fused step.

vLLM chooses between torch.compile and plain CUDA graphs before it builds the model, so as much as
can be is decided from the configuration alone.
"""

from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from vllm.config import CompilationMode
from vllm.platforms import current_platform

from ...checkpoints.reader import has_fp4
from ...formats import BLOCK_FP8, RUN_ROWS
from ..families import FAMILIES
from . import STEP_SWITCH, is_on

KNOWN_FAMILIES = [name for name, family in FAMILIES.items() if family.in_vllm]
_WITH_A_TEXT_MODEL = {"qwen3_5": "Qwen3_5ForConditionalGeneration"}
_FP4_METHODS = ("modelopt_fp4", "modelopt_mixed", "gpt_oss_mxfp4")
_DRAFTS_FROM_TEXT = ("ngram", "ngram_gpu", "suffix")  # the others read the model's hidden states
_LOADERS_WITHOUT_OUR_HOOK = ("ipc_cache", "modelexpress", "tensorizer")
# vLLM's classes heed these, and transformers' do not.
_FOREIGN_OPTIONS = ("llama_4_scaling", "ada_rms_norm_t_cond", "shared_expert_intermediate_size")


def family_of(model_config: Any) -> str:
    return model_config.hf_config.model_type.removesuffix("_text")


def is_fp4(model_config: Any) -> bool:
    method = model_config.quantization
    is_compressed = method == "compressed-tensors"
    return method in _FP4_METHODS or (is_compressed and has_fp4(_quantization_of(model_config)))


def fp8_obstacle(config: Any, block: list[int] | None) -> str | None:
    """Why an FP8 layer with such blocks must stay with vLLM's kernels, if it must."""
    model = config.model_config
    family = family_of(model)
    is_odd = block and (block[0] % RUN_ROWS or block[1] != BLOCK_FP8.block_size)
    return _first(
        {
            "the model has no FP4 layers": not is_fp4(model),
            f"vLLM's {family} may read their weights itself": family not in KNOWN_FAMILIES,
            "vLLM quantizes the model as it loads": _is_requantized(config),
            f"their blocks are {block}": is_odd,
        }
    )


def obstacle(config: Any) -> str | None:
    """Why the model of this VllmConfig cannot take the fused step, if it cannot."""
    if not is_on(STEP_SWITCH, default=True):
        return f"{STEP_SWITCH} is 0"
    return _in_model(config.model_config) or _in_settings(config)


def _in_model(model: Any) -> str | None:
    config, family = model.hf_text_config, family_of(model)
    if family not in KNOWN_FAMILIES:
        return f"{family} is none of {', '.join(KNOWN_FAMILIES)}"
    is_wrapped = model.architectures == [_WITH_A_TEXT_MODEL.get(family)]
    is_plain = model.architectures == [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]]
    is_known = is_wrapped or (is_plain and not model.is_multimodal_model)
    rope = str(getattr(config, "rope_parameters", None))
    return _first(
        {
            "it has no FP4 layers that fp4kit runs here": not is_fp4(model),
            f"it is a {model.architecture}": not is_known,
            "it takes images, unlike with --language-model-only": model.supports_multimodal_inputs,
            "it is custom code": not type(config).__module__.startswith("transformers.models."),
            "it does not generate text": model.runner_type != "generate",
            "its config turns `is_causal` off": not getattr(config, "is_causal", True),
            "its rope changes with the length": "dynamic" in rope or "longrope" in rope,
            "it has run-time transforms": _has_transforms(_quantization_of(model)),
            **{f"its config sets `{name}`": getattr(config, name, 0) for name in _FOREIGN_OPTIONS},
        }
    )


def _in_settings(config: Any) -> str | None:
    parallel, offload, drafts = (
        config.parallel_config,
        config.offload_config,
        config.speculative_config,
    )
    method, loader = drafts and drafts.method, config.load_config.load_format
    has_device = current_platform.is_cpu() or (
        current_platform.is_cuda() and current_platform.has_device_capability(80)
    )
    contexts = parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
    is_offloaded = offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size
    is_spread = parallel.enable_expert_parallel or parallel.data_parallel_size > 1
    is_compiled = config.compilation_config.mode not in (None, CompilationMode.NONE)
    return _first(
        {
            "this GPU does not run fp4kit's CUDA kernels": not has_device,
            "LoRA is on": config.lora_config is not None,
            f"speculation by {method} is on": drafts and method not in _DRAFTS_FROM_TEXT,
            "pipeline parallelism is on": parallel.pipeline_parallel_size > 1,
            "context parallelism is on": contexts > 1,
            "its experts are spread over ranks": is_spread and config.model_config.is_moe,
            "micro-batches overlap": parallel.use_ubatching,
            "weights are offloaded": is_offloaded,
            "vLLM quantizes it as it loads": _is_requantized(config),
            "the routed experts are returned": config.aux_output_config.enabled,
            f"--load-format is {loader}": loader in _LOADERS_WITHOUT_OUR_HOOK,
            "torch.compile is on": is_compiled,
        }
    )


def _quantization_of(model: Any) -> Any:
    return getattr(model.hf_config, "quantization_config", None) or {}


def _is_requantized(config: Any) -> bool:
    return getattr(config.quant_config, "online_quantization_config", None) is not None


def _has_transforms(quantization: Any) -> bool:
    """Other than those that were multiplied into the weights."""
    groups = (quantization.get("transform_config") or {}).get("config_groups", {}).values()
    places = (each["location"] for group in groups for each in group["apply"])
    return any(not place.startswith("weight_") for place in places)


def _first(reasons: dict[str, object]) -> str | None:
    return next((reason for reason, holds in reasons.items() if holds), None)
