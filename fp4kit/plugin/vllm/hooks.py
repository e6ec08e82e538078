"""Everything that fp4kit changes inside vLLM.

vLLM's own `register_linear_kernel` ranks a kernel last, and is ignored for weight-only NVFP4. So
this wraps the functions that choose a kernel, in the modules that have imported them. Experts have
no such registry, and vLLM's `register_oot` would miss the subclasses that gpt-oss and others use.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
import vllm
from vllm import envs
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization import modelopt
from vllm.model_executor.layers.quantization.compressed_tensors import schemes
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import (
    compressed_tensors_w4a4_mxfp4 as compressed_mxfp4,
)
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import (
    compressed_tensors_w4a4_nvfp4 as compressed_nvfp4,
)
from vllm.model_executor.layers.quantization.online import requantization
from vllm.model_executor.layers.quantization.utils import quant_utils
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.platforms import current_platform

from ..._version import __version__
from ..families import UnfusableError
from . import STEP_SWITCH, SWITCH
from .forward import Forward
from .graphs import add_prompt_sizes, free_prompt_splits, has_sizes
from .kernel import FP4KitFp8LinearKernel, FP4KitMxFp4LinearKernel, FP4KitNvFp4LinearKernel
from .layer import DUMMY_DIVISOR
from .method import METHODS
from .obstacles import fp8_obstacle, obstacle

TESTED_VERSION = "0.35"
_IS_TESTED = vllm.__version__.startswith(f"{TESTED_VERSION}.")
# The classes that make FP8 layers, and where each keeps its kernel.
_FP8_SCHEMES = {
    schemes.CompressedTensorsW8A16Fp8: "linear_kernel",
    schemes.CompressedTensorsW8A8Fp8: "fp8_linear",
    schemes.CompressedTensorsW8A8Mxfp8: "kernel",
    modelopt.ModelOptLinearMethod: "kernel",
}
_logger = init_logger("vllm.fp4kit")  # under any other name, vLLM would not print it


@functools.cache
def install() -> None:
    if not _IS_TESTED:
        _logger.warning("fp4kit is tested with vLLM %s, not %s", TESTED_VERSION, vllm.__version__)
    _wrap(modelopt, "init_nvfp4_linear_kernel", _choose_nvfp4)
    _wrap(compressed_nvfp4, "init_nvfp4_linear_kernel", _choose_nvfp4)
    _wrap(compressed_mxfp4, "init_mxfp4_linear_kernel", _choose_mxfp4)
    scheme = compressed_nvfp4.CompressedTensorsW4A4Fp4
    _wrap(scheme, "create_weights", _set_dummy_divisors)
    _wrap(scheme, "process_weights_after_loading", _keep_divisors)
    for kind, slot in _FP8_SCHEMES.items():
        _wrap(kind, "create_weights", functools.partial(_choose_fp8, slot))
        _wrap(kind, "process_weights_after_loading", functools.partial(_process_fp8, slot))
    _wrap(RoutedExperts, "_get_quant_method", _choose_experts)
    _wrap(VllmConfig, "_uses_breakable_cudagraph_by_default", _choose_graphs)
    _wrap(VllmConfig, "_set_cudagraph_sizes", _choose_graph_sizes)
    _wrap(BaseModelLoader, "load_model", _choose_forward)
    # vLLM's cache of compiled models is keyed on these, and must not mix up kernels.
    envs.environment_variables[SWITCH] = lambda: __version__
    envs.environment_variables["FP4KIT_BACKEND"] = lambda: os.environ.get("FP4KIT_BACKEND")


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets the original first. A hook that has moved raises here, and is not skipped."""
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *a, **k: wrapper(original, *a, **k)))


def _choose_nvfp4(original: Any, use_a16: bool = False, act_dtype: Any = None) -> Any:
    if linear.LinearKernelOracle.maybe_skip_for_requantization_source():
        return original(use_a16, act_dtype)
    kernel = FP4KitNvFp4LinearKernel(linear.NvFp4LinearLayerConfig(act_dtype))
    return _if_allowed(kernel, None if use_a16 else quant_utils.kNvfp4Dynamic)


def _choose_mxfp4(original: Any, activation_quant_key: Any = None) -> Any:
    if linear.LinearKernelOracle.maybe_skip_for_requantization_source():
        return original(activation_quant_key)
    activations = linear._resolve_linear_activation_key(activation_quant_key)
    return _if_allowed(
        FP4KitMxFp4LinearKernel(linear.MxFp4LinearLayerConfig(activations)), activations
    )


def _choose_fp8(slot: str, original: Any, scheme: Any, *arguments: Any, **named: Any) -> None:
    """vLLM's scheme still makes the parameters, so that vLLM's loaders fill and split them."""
    spec = getattr(scheme, "spec", None)  # ModelOpt's class serves all of its formats
    if spec and spec.weight.dtype != torch.float8_e4m3fn:
        return original(scheme, *arguments, **named)
    block = getattr(scheme, "weight_block_size", None)
    if reason := fp8_obstacle(get_current_vllm_config(), block):
        _logger.warning_once("fp4kit leaves FP8 layers to vLLM's own kernels, because %s", reason)
        return original(scheme, *arguments, **named)
    with requantization.skip_checkpoint_backend_selection():
        original(scheme, *arguments, **named)
    activations = spec.activation if spec else None
    if isinstance(scheme, schemes.CompressedTensorsW8A8Fp8):
        activations = scheme.activation_quant_key
    setattr(scheme, slot, _if_allowed(FP4KitFp8LinearKernel(), activations))


def _process_fp8(slot: str, original: Any, scheme: Any, layer: Any) -> None:
    kernel = getattr(scheme, slot, None)
    if isinstance(kernel, FP4KitFp8LinearKernel):
        kernel.process_weights_after_loading(layer)
    else:
        original(scheme, layer)


def _choose_experts(original: Any, layer: Any, prefix: str, quant_config: Any, moe: Any) -> Any:
    if quant_config is None:
        return original(layer, prefix, quant_config, moe)
    reason: str | None = "vLLM quantizes this model as it loads"
    if quant_config.online_quantization_config is None:
        # vLLM's method would refuse a device on which none of its own kernels runs.
        with requantization.skip_checkpoint_backend_selection():
            theirs = original(layer, prefix, quant_config, moe)
        reason = "they are in none of the FP4 layouts that fp4kit runs here"
        if kind := METHODS.get(type(theirs).__name__):
            ours = kind(theirs)
            if not (reason := ours.obstacle(layer)):
                is_weight_only = getattr(theirs, "use_a16", True)
                return _if_allowed(ours, None if is_weight_only else quant_utils.kNvfp4Dynamic)
    _logger.warning_once("fp4kit leaves experts to vLLM's own kernels, because %s", reason)
    return original(layer, prefix, quant_config, moe)


def _choose_graphs(original: Any, config: Any) -> bool:
    """Dynamo cannot trace our launches, and vLLM's breakable graphs capture them as they are."""
    if original(config):
        return True
    return current_platform.is_cuda() and config.model_config is not None and not obstacle(config)


def _choose_graph_sizes(original: Any, config: Any) -> None:
    """Launched from Python, our step would take the host longer than a prompt takes the GPU."""
    compilation = config.compilation_config
    is_open = compilation.use_breakable_cudagraph and not has_sizes(compilation)
    original(config)
    if is_open and config.model_config is not None and not obstacle(config):
        add_prompt_sizes(config)


def _choose_forward(
    original: Any, loader: Any, vllm_config: Any, model_config: Any, *others: Any, **named: Any
) -> Any:
    model = original(loader, vllm_config, model_config, *others, **named)
    if reason := obstacle(vllm_config):
        _logger.warning_once("fp4kit swaps products but runs no fused step, because %s", reason)
        return model
    try:
        model.forward = forward = Forward(model, vllm_config)
    except UnfusableError as error:
        _logger.warning_once(
            "fp4kit swaps products but runs no fused step, because %s. "
            "Set %s=0, or vLLM will not compile this model either",
            *(str(error), STEP_SWITCH),
        )
        return model
    _logger.info_once("Using the fused step of fp4kit %s", __version__)
    if forward.apart:
        _logger.info_once("The fused step calls vLLM's modules for %s", ", ".join(forward.apart))
    if forward.has_kernels:
        _adapt_runner()
    else:
        _logger.warning_once(
            "On a CPU the fused step runs its slow references. %s=0 is faster", STEP_SWITCH
        )
    return model


@functools.cache
def _adapt_runner() -> None:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner  # only a worker imports it

    _wrap(GPUModelRunner, "gather_batch_req_state", _keep_prompts_from_decoding)
    _wrap(GPUModelRunner, "initialize_kv_cache", _prepare_for_graphs)


def _prepare_for_graphs(original: Any, runner: Any, *arguments: Any, **named: Any) -> None:
    """The original settles the kinds of graphs, and vLLM captures them next."""
    original(runner, *arguments, **named)
    if not isinstance(forward := runner.model.forward, Forward):
        return
    free_prompt_splits(runner)
    # In another release the runner may do more in these methods, which would be skipped unseen.
    if _IS_TESTED and not named.get("is_profiling") and not forward.end_graph:
        _shorten_decode_steps(runner, forward)


def _shorten_decode_steps(runner: Any, forward: Forward) -> None:
    from .decoding import DecodeSteps, has_plain_decode_graphs

    if has_plain_decode_graphs(runner.vllm_config):
        steps = DecodeSteps(runner)
        forward.end_graph = steps.end_graph
        _wrap(runner, "prepare_inputs", steps.prepare_inputs)
        _wrap(runner, "sample", steps.sample)
        _wrap(runner.model_state, "prepare_attn", steps.prepare_attn)
        _wrap(runner.model_state, "compute_sample_logits", steps.compute_sample_logits)


def _keep_prompts_from_decoding(original: Any, *arguments: Any, **named: Any) -> tuple[Any, Any]:
    """vLLM would run a prompt's last token as a decode step, where our kernel attends as it stores.

    By prefix caching, that token may need a key that another request stores in the same step.
    """
    batch, tokens_each = original(*arguments, **named)
    is_at_risk = batch is not None and batch.has_prefill and len(batch.req_ids) > 1
    return batch, None if is_at_risk and tokens_each == 1 else tokens_each


def _if_allowed(kernel: Any, activations: Any) -> Any:
    name = type(kernel).__name__
    if envs.VLLM_BATCH_INVARIANT:
        raise ValueError(
            f"{SWITCH} cannot go with VLLM_BATCH_INVARIANT: the order of our sums depends on M"
        )
    if reason := quant_utils.check_activation_quant_fallback(name, activations, None):
        raise ValueError(f"{reason}. Unset that, or {SWITCH}.")
    _logger.info_once("Using %s of fp4kit %s", name, __version__)
    return kernel


def _set_dummy_divisors(original: Any, scheme: Any, layer: Any, *sizes: Any, **named: Any) -> None:
    original(scheme, layer, *sizes, **named)
    layer.weight_global_scale.dummy_weight_value = DUMMY_DIVISOR


def _keep_divisors(original: Any, scheme: Any, layer: Any) -> None:
    """The original overwrites the merged parts' global scales with the largest of them."""
    if isinstance(scheme.kernel, FP4KitNvFp4LinearKernel):
        scheme.kernel.divisors = layer.weight_global_scale.data.clone()
    original(scheme, layer)
