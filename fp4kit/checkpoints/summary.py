"""Describes a checkpoint from its config and headers."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

from . import folder
from .reader import Checkpoint, stored_dtype
from .store import Header
from .transforms import PER_BLOCK, RUN_TIME


@dataclass(frozen=True)
class Summary:
    architecture: str
    format: str
    producer: str
    layers: dict[str, str]  # each one's scheme; for a stack of experts, all of theirs
    transforms: list[str]
    fp4_bits: float | None  # bits for each weight of an FP4 layer, scales included
    overall_bits: float
    file_bytes: int
    loaded_bytes: int  # with FP4 and FP8 layers packed, and the rest in the model's dtype
    dtype: str


def summarize(source: str | Path, revision: str | None = None) -> Summary:
    config = folder.read_json(folder.find_config(source, revision=revision))
    headers = folder.read_headers(source, revision)
    stored = folder.quantization_config(source, config, revision=revision)
    checkpoint = Checkpoint(stored, headers, keep_unsupported=True)

    fp4 = [layer for layer in checkpoint.layers if layer.scheme.is_fp4]
    fp4_keys = {key for layer in fp4 for role, key in layer.keys.items() if role != "bias"}
    fp4_weights = sum(math.prod(layer.shape) for layer in fp4)
    fp4_bytes = sum(_bytes(headers[key]) for key in fp4_keys)
    others = sum(math.prod(header.shape) for key, header in headers.items() if key not in fp4_keys)
    row_multipliers = sum(4 * math.prod(layer.shape[:-1]) for layer in fp4)
    # Transforms are held in float32, whatever the model's dtype.
    transforms = sum(math.prod(headers[key].shape) for key in checkpoint.transforms.keys)
    file_bytes = sum(map(_bytes, headers.values()))
    dtype = str(config.get("dtype") or config.get("torch_dtype") or stored_dtype(headers))
    item = 4 if dtype == "float32" else 2
    loaded_bytes = fp4_bytes + row_multipliers + 4 * transforms + (others - transforms) * item
    spared = sum(
        math.prod(layer.shape[:-1])
        * (layer.shape[-1] * item - layer.format.row_bytes(layer.shape[-1]) - 4)
        for layer in checkpoint.layers
        if layer.format and not (layer.scheme.is_fp4 or layer.has_unshared_scales)
    )
    return Summary(
        architecture=", ".join(config.get("architectures") or ["not recorded"]),
        format=checkpoint.dialect.name,
        producer=checkpoint.dialect.producer,
        layers=dict(sorted(_describe_layers(checkpoint).items())),
        transforms=_describe_transforms(checkpoint),
        fp4_bits=8 * fp4_bytes / fp4_weights if fp4 else None,
        overall_bits=8 * file_bytes / max(1, fp4_weights + others),
        file_bytes=file_bytes,
        loaded_bytes=loaded_bytes - spared,
        dtype=dtype,
    )


def _bytes(header: Header) -> int:
    bits = re.search(r"\d+", header.dtype)  # BOOL alone has none
    return math.prod(header.shape) * (int(bits[0]) if bits else 8) // 8


def _describe_layers(checkpoint: Checkpoint) -> dict[str, str]:
    return {
        layer.name: layer.scheme.kind + (" with FP4 activations" * layer.scheme.fp4_activations)
        for layer in checkpoint.layers
    }


def _describe_transforms(checkpoint: Checkpoint) -> list[str]:
    lines = [
        f"{rule.group}: {rule.type}, {f'blocks of {rule.size}' if rule.size else 'full width'}, "
        + (f"on {rule.location}s at run time" if rule.location in RUN_TIME else "folded in")
        for rule in checkpoint.transforms.all_rules
        if rule.type != PER_BLOCK
    ]
    if fitted := sum(rule.type == PER_BLOCK for rule in checkpoint.transforms.rules):
        lines.append(f"{PER_BLOCK}: a matrix for each block of {fitted} inputs, at run time")
    scaled = sum("pre_quant_scale" in layer.keys for layer in checkpoint.layers)
    if scaled:
        lines.append(f"pre_quant_scale: on the inputs of {scaled} layers at run time")
    return list(dict.fromkeys(lines))
