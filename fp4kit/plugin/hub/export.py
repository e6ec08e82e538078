"""A model's tensors and quantization_config, under the names that its family's checkpoints use."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..._version import __version__
from ...checkpoints import writer
from ...checkpoints.scheme import StoredActivations
from ..experts import FP4Experts, unstack_experts
from ..layers import FP4Linear
from ..packed import PackedModule
from . import private
from .sources import EXPERT, PARTS, parts_of


def export(model: Any) -> tuple[dict[str, Tensor], dict[str, Any]]:
    return _Export(model).run()


class _Export:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._marked = False  # whether other loaders would misread what we write
        self._host_copies: dict[Tensor, Tensor] = {}

    def run(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        state: dict[str, Tensor] = {}
        ours: dict[str, FP4Linear | FP4Experts] = {}
        dense = set()
        for name, module in _outermost_modules(self._model):
            if name.endswith(".base_layer"):
                raise ValueError(
                    f"{name} is inside an adapter. Save the peft model to keep the adapter, or "
                    "unload() it first to save this one."
                )
            if isinstance(module, FP4Linear | FP4Experts):
                ours[name] = module
            else:
                module._save_to_state_dict(state, f"{name}." if name else "", False)
                if isinstance(module, nn.Linear):
                    dense.add(name)
        state = private.as_stored(self._model, private.without_tied(self._model, state))
        matrices = (key for key, tensor in state.items() if tensor.ndim == 2)
        dense.update(key.removesuffix(".weight") for key in matrices if key.endswith(".weight"))

        producer = f"fp4kit {__version__}"
        if self._fits_gpt_oss_layout(list(ours.values())):
            stacks = [
                self._layer(f"{name}.{leaf}", stack)
                for name, module in ours.items()
                for leaf, stack in module.stacks().items()  # type: ignore[operator]
            ]
            dense.update(key.rpartition(".")[0] for key in state if key.endswith(".down_proj"))
            experts = self._model.config.num_local_experts
            tensors, config = writer.gpt_oss(stacks, experts, dense, producer)
        else:
            layers = [
                layer for name, module in ours.items() for layer in self._layers(name, module)
            ]
            self._marked |= any(
                tensor.ndim == 3 and ".experts." in key for key, tensor in state.items()
            )
            tensors, config = writer.compressed_tensors(layers, dense, producer, self._marked)
        return state | tensors, config

    def _fits_gpt_oss_layout(self, modules: list[FP4Linear | FP4Experts]) -> bool:
        return self._model.config.model_type == "gpt_oss" and all(
            isinstance(module, FP4Experts)
            and module.format == "mxfp4"
            and not any(
                list(s.children()) or s.stored_activations for s in (module.up, module.down)
            )
            for module in modules
        )

    def _layer(self, name: str, module: PackedModule) -> writer.Layer:
        """Unshuffled to the host, so that the device never holds more than one extra weight."""
        before, after = (
            None if each is None else self._on_host(each.values)
            for each in (module.input_transform, module.output_transform)
        )
        bias = None if module.bias is None else module.bias.detach().cpu()
        weight = module.unpack().to("cpu")
        return writer.Layer(name, weight, bias, module.stored_activations, before, after)

    def _on_host(self, values: Tensor) -> Tensor:
        """The same object for equal values, by which the writer knows what to store once."""
        if values not in self._host_copies:
            copy = values.cpu()
            equal = (each for each in self._host_copies.values() if each.equal(copy))
            self._host_copies[values] = next(equal, copy)
        return self._host_copies[values]

    def _layers(self, name: str, module: FP4Linear | FP4Experts) -> Iterator[writer.Layer]:
        if isinstance(module, FP4Linear):
            self._marked |= module.was_conv1d  # the standard covers nn.Linear alone
            yield replace(self._layer(self._stored_name(name, module), module), alias=name)
            return
        for leaf, stack in module.stacks().items():
            whole, ways = self._layer(name, stack), len(parts_of(leaf))
            names = self._expert_names(name, module, leaf)
            weights = unstack_experts(whole.weight, module.num_experts, ways)
            for index, (each, weight) in enumerate(zip(names, weights, strict=True)):
                bias, activations = whole.bias, whole.activations
                if bias is not None:
                    bias = bias.view(module.num_experts, -1, ways)[index // ways, :, index % ways]
                if activations:
                    activations = StoredActivations(activations.global_scales[index : index + 1])
                yield replace(whole, name=each, weight=weight, bias=bias, activations=activations)

    def _stored_name(self, name: str, layer: FP4Linear) -> str:
        probe = torch.empty(layer.weight.shape, device="meta")
        stored = self._as_stored(f"{name}.weight", probe)
        if [each is probe for each in stored.values()] != [True]:
            raise ValueError(
                f"{name} cannot be saved in FP4, because this family's checkpoints hold it "
                "reshaped or merged with others. Leave it dense with skip=[...]."
            )
        return next(iter(stored)).removesuffix(".weight")

    def _as_stored(self, key: str, probe: Tensor) -> dict[str, Tensor]:
        """Empty if the family's conversion needs other tensors than this one."""
        try:
            return private.as_stored(self._model, {key: probe})
        except (ValueError, RuntimeError, KeyError, AttributeError):
            return {}

    def _expert_names(self, name: str, module: FP4Experts, leaf: str) -> list[str]:
        """In order, each gate before its up. Mixtral calls them w1 and w3."""
        probe = torch.empty_like(getattr(module.blueprint, leaf), device="meta")
        keys = self._as_stored(f"{name}.{leaf}", probe)
        matches = filter(None, (EXPERT.fullmatch(key.removesuffix(".weight")) for key in keys))
        found = {(int(m["index"]), PARTS.get(m["part"], m["part"])): m[0] for m in matches}
        wanted = [(index, part) for index in range(module.num_experts) for part in parts_of(leaf)]
        if set(found) == set(wanted) and not module.blueprint.has_bias:
            return [found[key] for key in wanted]
        self._marked = True  # transformers would take these for extras, and load random experts
        return [f"{name}.{index}.{part}" for index, part in wanted]


def _outermost_modules(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Every module under every name, but not what lies inside ours."""
    yield name, module
    if not isinstance(module, FP4Linear | FP4Experts):
        for key, child in module._modules.items():
            if child is not None:
                yield from _outermost_modules(child, f"{name}.{key}" if name else key)
