"""One file for each family of models, named by its `model_type`."""

from typing import Any

from . import (
    deepseek_v3,
    gemma,
    gemma2,
    gemma3,
    gemma4,
    glm4_moe,
    glm4_moe_lite,
    gpt_oss,
    granite,
    llama,
    ministral,
    mistral,
    mixtral,
    nemotron_h,
    olmo2,
    olmo3,
    olmoe,
    phi3,
    qwen2,
    qwen2_moe,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    qwen3_next,
    smollm3,
)
from .family import Family
from .reader import Reader, Reading, UnfusableError

__all__ = ["FAMILIES", "Family", "Reading", "UnfusableError", "read"]

FAMILIES: dict[str, Family] = {
    module.__name__.rpartition(".")[2]: module.FAMILY
    for module in (
        *(deepseek_v3, gemma, gemma2, gemma3, gemma4, glm4_moe, glm4_moe_lite, gpt_oss, granite),
        *(llama, ministral, mistral, mixtral, nemotron_h, olmo2, olmo3, olmoe, phi3, qwen2),
        *(qwen2_moe, qwen3, qwen3_5, qwen3_5_moe, qwen3_moe, qwen3_next, smollm3),
    )
}


def read(model: Any) -> Reading:
    """The model's step, on its own weights. Raises UnfusableError with the cause if it has none."""
    name = model.config.model_type.removesuffix("_text")
    if not (family := FAMILIES.get(name)):
        raise UnfusableError(f"{name} is none of {', '.join(FAMILIES)}")
    reader = Reader(model, name, family.norm_offset)
    return reader.read(family.layer, family.ends(reader))
