"""Models of real shapes with random weights."""

import copy
from functools import partial

import torch
import transformers
from transformers import (
    Gemma3TextConfig,
    Gemma4TextConfig,
    Glm4MoeLiteConfig,
    GptOssConfig,
    LlamaConfig,
    Phi3Config,
    Qwen3_5MoeTextConfig,
    Qwen3_5TextConfig,
    Qwen3MoeConfig,
)

import fp4kit
from fp4kit.plugin.patch.expanding import packed_form

# A config, and the layers that its FP4 form quantizes.
MODELS = {
    "Llama-3.1-8B": (
        partial(
            LlamaConfig,
            vocab_size=128256,
            intermediate_size=14336,
            num_key_value_heads=8,
            max_position_embeddings=131072,
        ),
        "nvfp4",
    ),
    "gpt-oss-20b": (
        partial(GptOssConfig, num_hidden_layers=24, num_local_experts=32),
        {"experts": "mxfp4"},
    ),
    "Qwen3-30B-A3B": (partial(Qwen3MoeConfig, num_hidden_layers=48, head_dim=128), "nvfp4"),
    "Phi-4": (
        partial(
            Phi3Config,
            vocab_size=100352,
            hidden_size=5120,
            intermediate_size=17920,
            num_hidden_layers=40,
            num_attention_heads=40,
            num_key_value_heads=10,
            max_position_embeddings=16384,
            original_max_position_embeddings=16384,
        ),
        "nvfp4",
    ),
    "Gemma-3-12B": (
        partial(
            Gemma3TextConfig,
            hidden_size=3840,
            intermediate_size=15360,
            num_hidden_layers=48,
            num_attention_heads=16,
            num_key_value_heads=8,
            sliding_window=1024,
        ),
        "nvfp4",
    ),
    "Gemma-4-31B": (
        partial(
            Gemma4TextConfig,
            hidden_size=5376,
            intermediate_size=21504,
            num_hidden_layers=60,
            num_attention_heads=32,
            num_key_value_heads=16,
            num_global_key_value_heads=4,
            attention_k_eq_v=True,
            sliding_window=1024,
            hidden_size_per_layer_input=0,
            final_logit_softcapping=30.0,
        ),
        "nvfp4",
    ),
    "Qwen3.5-9B": (Qwen3_5TextConfig, "nvfp4"),
    "Qwen3.5-35B-A3B": (Qwen3_5MoeTextConfig, "nvfp4"),
    "Qwen3.6-27B": (
        partial(
            Qwen3_5TextConfig,
            hidden_size=5120,
            intermediate_size=17408,
            num_hidden_layers=64,
            num_attention_heads=24,
            linear_num_value_heads=48,
        ),
        # As NVIDIA publishes it.
        {"in_proj_[ab]": None, "*_attn": "fp8", "mlp": "nvfp4", "lm_head": "nvfp4"},
    ),
    "GLM-4.7-Flash": (Glm4MoeLiteConfig, "nvfp4"),
    "SmolLM2-360M": (
        partial(
            LlamaConfig,
            vocab_size=49152,
            hidden_size=960,
            intermediate_size=2560,
            num_hidden_layers=32,
            num_attention_heads=15,
            num_key_value_heads=5,
            tie_word_embeddings=True,
        ),
        "nvfp4",
    ),
}


def dense_model(name: str, device: str = "cuda", **changes: object) -> transformers.PreTrainedModel:
    """In bf16. It has no end-of-text token, so it generates as many as it is asked for."""
    torch.manual_seed(0)
    config = MODELS[name][0](**{"eos_token_id": None, **changes})
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def step_bytes(model: transformers.PreTrainedModel) -> float:
    """What one token's step must read of the weights."""
    total = sum(map(_own_bytes, model.get_output_embeddings().modules()))
    for name, module in model.get_decoder().layers.named_modules():
        share = 1.0
        if ".experts" in name:
            experts = model.get_decoder().layers.get_submodule(name.split(".experts")[0]).experts
            share = model.config.num_experts_per_tok / experts.num_experts
        total += share * _own_bytes(module)
    return total


def _own_bytes(module: torch.nn.Module) -> int:
    """An FP8 layer's are in its packed twin, which is no submodule."""
    twin = packed_form(module)
    if twin is not None and twin is not module:
        return sum(map(_own_bytes, twin.modules()))
    held = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    return sum(tensor.nbytes for tensor in held)


def fp4_model(
    name: str, format: str | None = None, device: str = "cuda", **changes: object
) -> transformers.PreTrainedModel:
    """It quantizes one layer of each kind and copies those, so the dense model need not fit."""
    model = dense_model(name, "meta", **changes)
    decoder, config = model.get_decoder(), model.config
    types = getattr(config, "layer_types", None) or [None] * len(decoder.layers)
    shapes = ([each.shape for each in layer.parameters()] for layer in decoder.layers)
    kinds = list(map(repr, zip(types, shapes, strict=True)))
    examples = dict(zip(kinds, decoder.layers, strict=True))
    decoder.layers = torch.nn.ModuleList(examples.values())
    model.to_empty(device=device)
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)
    model.init_weights()
    for module in model.modules():
        if hasattr(module, "v_norm"):  # Gemma 4 leaves the scaling of its scores to this weight
            module.k_norm.weight.data *= module.head_dim**-0.5
    fp4kit.patch_model(model, format or MODELS[name][1], method="nearest")
    layers = [copy.deepcopy(examples[kind], {id(config): config}) for kind in kinds]
    for index, layer in enumerate(layers):
        for module in layer.modules():
            if hasattr(module, "layer_idx"):
                module.layer_idx = index
    decoder.layers = torch.nn.ModuleList(layers)
    return model
