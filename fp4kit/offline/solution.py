"""Quantized layers between being found and being written: in memory, as modules, and on disk."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from ..checkpoints.scheme import StoredActivations
from ..formats import QuantizedTensor, quantized_tensor
from ..plugin.hub.sources import parts_of
from ..plugin.layers.build import holders, packed_like
from ..plugin.layers.experts import FP4Experts
from ..plugin.layers.linear import FP4Linear
from ..plugin.layers.packed import PackedModule
from ..plugin.layers.transform import Transform
from .report import LayerError


@dataclass(frozen=True)
class SolvedWeight:
    """A linear layer's weight, or one of the two stacks of a module of experts."""

    weight: QuantizedTensor
    bias: Tensor | None
    transform: Tensor | None
    input_scale: float | None


@dataclass
class Solution:
    """For one part of a model. Modules go by their names in the whole model."""

    modules: dict[str, list[SolvedWeight]] = field(default_factory=dict)
    errors: list[LayerError] = field(default_factory=list)

    def build(self, name: str, dense: nn.Module, activations: str | None) -> FP4Linear | FP4Experts:
        """The module that takes the place of `dense`, which may be on the meta device."""
        dtype, solved = next(dense.parameters()).dtype, self.modules[name]
        module = packed_like(dense, ((each.weight, each.bias) for each in solved), dtype)
        for (leaf, holder), each in zip(holders(module).items(), solved, strict=True):
            count = getattr(module, "num_experts", 1) * len(parts_of(leaf))
            _equip(holder, each, activations, count)
        return module

    def save(self, path: Path) -> None:
        tensors, input_scales = {}, {}
        for name, projections in self.modules.items():
            input_scales[name] = [each.input_scale for each in projections]
            for index, each in enumerate(projections):
                parts = vars(each.weight) | {"bias": each.bias, "transform": each.transform}
                for role, tensor in parts.items():
                    if tensor is not None:
                        tensors[f"{name}/{index}/{role}"] = tensor.contiguous().to("cpu", copy=True)
        facts = {"input_scales": input_scales, "errors": list(map(asdict, self.errors))}
        save_file(tensors, path, {"facts": json.dumps(facts)})

    @classmethod
    def load(cls, path: Path, device: torch.device) -> "Solution":
        with safe_open(path, "pt") as file:
            facts = json.loads(file.metadata()["facts"])
            tensors = {
                key: file.get_tensor(key).to(device, copy=True) for key in file.offset_keys()
            }

        def projection(key: str, input_scale: float | None) -> SolvedWeight:
            codes, scales = tensors[f"{key}/codes"], tensors[f"{key}/scales"]
            weight = quantized_tensor(codes, scales, tensors.get(f"{key}/global_scale"))
            bias, transform = tensors.get(f"{key}/bias"), tensors.get(f"{key}/transform")
            return SolvedWeight(weight, bias, transform, input_scale)

        modules = {
            name: [projection(f"{name}/{index}", scale) for index, scale in enumerate(scales)]
            for name, scales in facts["input_scales"].items()
        }
        return cls(modules, [LayerError(**each) for each in facts["errors"]])


def _equip(
    module: PackedModule, found: SolvedWeight, activations: str | None, weights: int
) -> None:
    if found.transform is not None:
        module.input_transform = Transform(found.transform.to(module.packed.device))
    # NVFP4's standard form needs an input scale, which a layer that was never called lacks.
    spec = found.weight.spec
    is_scale_free = spec.code_bits == 4 and not spec.has_global_scale
    if activations and (found.input_scale or is_scale_free):
        scales = (found.input_scale,) * weights if found.input_scale else ()
        module.activations, module.stored_activations = activations, StoredActivations(scales)
