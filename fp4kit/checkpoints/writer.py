"""Lays FP4 and FP8 layers out as compressed-tensors, or in gpt-oss's layout."""

import functools
import hashlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..formats import Format, FP8Tensor, QuantizedTensor
from . import fp8
from .compressed_tensors import FIRST_VERSION, PER_BLOCK_VERSION
from .scheme import MARKER, Json, StoredActivations
from .transforms import PER_BLOCK


@dataclass(frozen=True)
class Layer:
    """On the CPU. A transform is [K] factors, or H for blocks @ H / sqrt(n), [..., n, n]."""

    name: str
    weight: QuantizedTensor
    bias: Tensor | None = None
    activations: StoredActivations | None = None
    input_transform: Tensor | None = None
    output_transform: Tensor | None = None
    alias: str | None = None  # its name in transformers, which matches targets against that

    @property
    def targets(self) -> list[str]:
        return list(dict.fromkeys([self.name, self.alias or self.name]))


class _Scheme(NamedTuple):
    """Layers that agree on this share a config group."""

    format: Format
    strategy: str  # how the weight's scales are laid out
    rounds_activations: bool
    has_input_scale: bool


class CompressedTensors:
    """Gives each layer's tensors as it comes, and at the end the config that describes them all.

    Attributes:
        marker: the version of fp4kit's extensions that the layers need, if any. Other loaders
            must then refuse the checkpoint, because they would misread it.
    """

    def __init__(self) -> None:
        self.marker = 0
        self._targets: dict[_Scheme, list[str]] = defaultdict(list)
        self._transforms: Json = {}
        self._known: dict[tuple[object, ...], str] = {}

    def mark(self, version: int = FIRST_VERSION) -> None:
        self.marker = max(self.marker, version)

    def add(self, layers: Iterable[Layer]) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        identity = functools.cache(_identity)  # experts share one tensor
        for layer in layers:
            scheme, parts = (_fp8 if isinstance(layer.weight, FP8Tensor) else _fp4)(layer)
            if layer.bias is not None:
                parts["bias"] = layer.bias
            parts = {key: each.clone() for key, each in parts.items()}  # safetensors shares nothing
            for location in ("input", "output"):
                if (values := getattr(layer, f"{location}_transform")) is not None:
                    parts |= self._transform(layer, location, values, identity(values))
            tensors |= {f"{layer.name}.{suffix}": part for suffix, part in parts.items()}
            self._targets[scheme] += layer.targets
        return tensors

    def config(self, dense: Iterable[str], producer: str, kv_cache: Json | None = None) -> Json:
        """The quantization_config. `dense` names the layers that are not quantized."""
        targets = (name for names in self._targets.values() for name in names)
        # To vLLM, a head is no "Linear".
        by_name = len(self._targets) > 1 or any(name.endswith("lm_head") for name in targets)
        groups = {
            f"group_{index}": _group(scheme, names if by_name else ["Linear"], self.marker)
            for index, (scheme, names) in enumerate(self._targets.items())
        }
        formats = {group["format"] for group in groups.values()}
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "config_groups": groups,
            "ignore": sorted(dense),
            "kv_cache_scheme": kv_cache,
            "transform_config": {"config_groups": self._transforms} if self._transforms else {},
            "written_by": producer,
        }

    def _transform(
        self, layer: Layer, location: str, values: Tensor, identity: object
    ) -> dict[str, Tensor]:
        """A group for each matrix, which is stored once, under the first layer that has it."""
        if values.ndim == 1:
            self.mark()
            return {"pre_quant_scale": values.clone()}
        group = self._known.setdefault((location, identity), f"rotation{len(self._known)}")
        if group in self._transforms:
            self._transforms[group]["apply"][0]["targets"] += layer.targets
            return {}
        if values.ndim == 3:
            self.mark(PER_BLOCK_VERSION)
            values = narrow if (narrow := values.bfloat16()).float().equal(values) else values
        self._transforms[group] = {
            # Of the standard types, this is the one that all loaders read alike.
            "type": PER_BLOCK if values.ndim == 3 else "random-hadamard",
            "head_dim": values.shape[-1],
            "precision": "torch.float32",
            "apply": [{"targets": layer.targets, "location": location, "inverse": False}],
        }
        return {f"{group}_{location}.weight": values.clone()}


def _identity(values: Tensor) -> object:
    return values.shape, hashlib.sha256(values.contiguous().numpy().tobytes()).digest()


def gpt_oss_tensors(stack: Layer, experts: int) -> dict[str, Tensor]:
    """`stack` is one MXFP4 projection of all the experts, [E * N, K]."""
    scales = stack.weight.scales.unflatten(0, (experts, -1))
    tensors = {"blocks": stack.weight.codes.view(*scales.shape, 16), "scales": scales}
    if stack.bias is not None:
        tensors["bias"] = stack.bias.view(experts, -1)
    return {f"{stack.name}_{suffix}": part for suffix, part in tensors.items()}


def gpt_oss_config(dense: Iterable[str], producer: str) -> Json:
    config = {"quant_method": "mxfp4", "modules_to_not_convert": sorted(dense)}
    return config | {"written_by": producer}


def _fp4(layer: Layer) -> tuple[_Scheme, dict[str, Tensor]]:
    weight, activations = layer.weight, layer.activations
    parts = {"weight_packed": weight.codes, "weight_scale": weight.scales}
    if weight.global_scale is not None:
        parts["weight_global_scale"] = _divisor(layer.name, weight.global_scale.item())
    if activations and activations.global_scales:
        parts["input_global_scale"] = _divisor(layer.name, *activations.global_scales)
    strategy = "tensor_group" if weight.spec.has_global_scale else "group"
    return _Scheme(weight.spec, strategy, bool(activations), "input_global_scale" in parts), parts


def _fp8(layer: Layer) -> tuple[_Scheme, dict[str, Tensor]]:
    weight, activations = layer.weight, layer.activations
    input_scales = activations.global_scales if activations else ()
    strategy, scales = fp8.stored_scales(weight, bool(input_scales))
    parts = {"weight": weight.codes, "weight_scale": scales}
    if input_scales:
        parts["input_scale"] = torch.tensor(input_scales, dtype=torch.float32)
    return _Scheme(weight.spec, strategy, bool(activations), bool(input_scales)), parts


def _divisor(name: str, multiplier: float) -> Tensor:
    divisor = (1 / torch.tensor([multiplier], dtype=torch.float64)).float()
    if not divisor.isfinite():
        raise ValueError(f"{name}: compressed-tensors cannot hold a global scale of {multiplier}")
    return divisor


def _group(scheme: _Scheme, targets: list[str], marker: int) -> Json:
    format = scheme.format
    if format.code_bits == 4:
        stored_as = f"{format.name}-pack-quantized"
        strategy, dynamic = scheme.strategy, "local" if format.has_global_scale else True
    else:
        stored_as = "mxfp8-quantized" if format.has_exponent_scales else "float-quantized"
        strategy = "tensor" if scheme.has_input_scale else "group" if format.block_size else "token"
        dynamic = not scheme.has_input_scale
    weights = _numbers(format, scheme.strategy, False) | ({MARKER: marker} if marker else {})
    activations = _numbers(format, strategy, dynamic) if scheme.rounds_activations else None
    return {
        "format": stored_as,
        "targets": targets,
        "weights": weights,
        "input_activations": activations,
        "output_activations": None,
    }


def _numbers(format: Format, strategy: str, dynamic: bool | str) -> Json:
    spec = {"num_bits": format.code_bits, "type": "float", "symmetric": True, "strategy": strategy}
    if strategy == "block":
        spec["block_structure"] = list(fp8.BLOCK)
    elif strategy.endswith("group"):
        spec |= {"group_size": format.block_size, "scale_dtype": str(format.scale_dtype)}
    return spec | {"dynamic": dynamic}
