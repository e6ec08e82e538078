"""What keeps a model or a call out of a CUDA graph, in words for the user."""

import sys
from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as global_hooks
from transformers import DynamicCache

from ...runtime.batch import SEQUENCE_SIZES
from ..families.rope import has_moving_rope
from ..layers.hooks import is_sharded
from .forward.slots import LAYER_KINDS
from .request import cache_name, has_mapped_embedding, has_own_loop

MAX_BATCH = SEQUENCE_SIZES[-1]
GRAPH_DEVICE = "cuda"
_WINDOW_MASKS = ("create_sliding_window_causal_mask", "create_chunked_causal_mask")


def of_call(model: Any, input_ids: Tensor, arguments: dict[str, Any]) -> str | None:
    config, name = arguments["generation_config"], cache_name(arguments)
    if model.config.is_encoder_decoder:
        return "the model has an encoder"
    if len(input_ids) > MAX_BATCH:
        return f"the batch has over {MAX_BATCH} sequences"
    if config.output_attentions or config.output_hidden_states:
        return "the call asks for attentions or hidden states"
    if arguments.get("synced_gpus"):
        return "the model works in step with others"
    if torch.is_autocast_enabled("cuda"):
        return "autocast is on"
    if global_hooks._global_forward_hooks or global_hooks._global_forward_pre_hooks:
        return "every module has a hook, which a graph would skip"
    if name is None or not arguments.get("use_cache"):
        return "the call has none of transformers' standard caches"
    cache = arguments[name]
    if type(cache) is not DynamicCache or cache.offloading:
        return "the cache is not a plain DynamicCache"
    for layer in cache.layers:
        if type(layer).__name__ not in LAYER_KINDS or getattr(layer, "record_past", False):
            return f"the cache has a {type(layer).__name__} that a graph cannot hold"
    return None


def of_assisted_call(model: Any, input_ids: Tensor, arguments: dict[str, Any]) -> str | None:
    config, assistant = arguments["generation_config"], arguments.get("assistant_model")
    if len(input_ids) > 1:
        return "assisted decoding takes one sequence"
    for name in ("assistant_early_exit", "assistant_ensemble_weight", "speculation_type"):
        if getattr(config, name, None) is not None:
            return f"the call sets `{name}`"
    if assistant is model or "Assistant" in type(assistant).__name__:
        return "the assistant reads the model's own layers"
    return None


def of_model(model: Any) -> str | None:
    if has_own_loop(model):
        return "the model has a loop of its own"
    if "prepare_inputs_for_generation" in vars(model):
        return "something, such as prompt tuning, rewrites the model's inputs"
    if has_mapped_embedding(model):  # each call flips its switch, which a graph would freeze
        return "the model's embedding was rewired to sample drafts for another tokenizer"
    tensors = list(chain(model.parameters(), model.buffers()))
    devices = {tensor.device for tensor in tensors if tensor.ndim}
    has_shards = is_sharded(model) or any(hasattr(each, "device_mesh") for each in tensors)
    if len(devices) > 1 or has_shards:
        return "the model is spread over several devices"
    if (device := devices.pop()).type != GRAPH_DEVICE:
        return f"the model is on {device}"
    return next((f"{name} has a hook, which a graph would skip" for name in _hooked(model)), None)


def of_forward(model: Any, cache: Any) -> str | None:
    """For a graph of the model's own forward: what a capture would get wrong without failing."""
    if any(map(has_moving_rope, model.modules())):
        return "the model's rope changes with the length"
    if model.config.model_type == "gpt_neo":
        return "the model places its local attention by the length of the cache"
    sources = {sys.modules[type(module).__module__] for module in model.modules()}
    masks_window = any(hasattr(source, name) for source in sources for name in _WINDOW_MASKS)
    if any(cache.is_sliding) and not masks_window:
        return "the model leaves its sliding window to the cache"
    return None


def _hooked(model: nn.Module) -> Iterator[str]:
    for name, module in model.named_modules():
        for hook in chain(module._forward_hooks.values(), module._forward_pre_hooks.values()):
            # transformers leaves hooks behind that do nothing unless a call wants hidden states.
            if not getattr(hook, "__module__", "").endswith(".output_capturing"):
                yield name or "the model"
