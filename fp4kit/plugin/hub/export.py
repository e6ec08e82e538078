"""A model's tensors and quantization_config, under its checkpoint's names or else its family's."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..._version import __version__
from ...checkpoints import gpt_oss, writer
from ...checkpoints.scheme import StoredActivations
from ...formats import Format
from ..layers.dense_experts import is_dense_experts
from ..layers.experts import ExpertStack, FP4Experts, unstack_experts
from ..layers.linear import FP4Linear
from ..layers.packed import PackedModule
from ..patch.expanding import packed_form
from . import private
from .kv_scales import kv_scales_of
from .original import Original
from .sources import expert_of, parts_of


def export(model: Any) -> tuple[dict[str, Tensor], dict[str, Any], list[str]]:
    """The tensors, the quantization_config, and `Exporter.notices`."""
    state: dict[str, Tensor] = {}
    ours: dict[str, FP4Linear | FP4Experts] = {}
    for name, module in _outermost_modules(model):
        if name.endswith(".base_layer"):
            raise ValueError(
                f"{name} is inside an adapter. Save the peft model to keep the adapter, or "
                "unload() it first to save this one."
            )
        if packed := packed_form(module):
            ours[name] = packed
        else:
            module._save_to_state_dict(state, f"{name}." if name else "", False)
    exporter = Exporter(model, all(map(_is_plain_mxfp4_experts, ours.values())))
    tensors = exporter.unbuilt() | exporter.dense(private.without_tied(model, state))
    for name, module in ours.items():
        tensors |= exporter.packed(name, module)
    return tensors, exporter.config(), exporter.notices()


def _is_plain_mxfp4_experts(module: FP4Linear | FP4Experts) -> bool:
    return (
        isinstance(module, FP4Experts)
        and all(gpt_oss.can_hold(stack.spec) for stack in (module.up, module.down))
        and not any(list(s.children()) or s.stored_activations for s in (module.up, module.down))
    )


class Exporter:
    """Takes a model a part at a time. The model itself may be dense, and on the meta device.

    Args:
        only_mxfp4_experts: whether those, with no transforms or input scales, are all that is
            packed. gpt-oss then keeps its own layout.
    """

    def __init__(self, model: Any, only_mxfp4_experts: bool) -> None:
        self._model, self._original = model, Original.of(model)
        self._names = private.KeyNames.of_family(model)
        self._conversions = private.saving_conversions(model)
        self._as_gpt_oss = only_mxfp4_experts and model.config.model_type == "gpt_oss"
        self._writer = writer.CompressedTensors()
        self._kv_scales = kv_scales_of(model)
        self._dense = {
            name for name, module in _outermost_modules(model) if isinstance(module, nn.Linear)
        }
        self._dense_experts = {
            name for name, module in _outermost_modules(model) if is_dense_experts(module)
        }
        self._expert_formats = set[Format]()
        self._has_dense_stacks = self._has_split_stacks = False

    def dense(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        return self._leave_dense(self._stored(state))

    def unbuilt(self) -> dict[str, Tensor]:
        """The checkpoint's tensors that the model has no place for."""
        unbuilt = self._original.unbuilt
        dense = self._leave_dense(unbuilt.dense(self._model.dtype, with_fp4=self._as_gpt_oss))
        if self._as_gpt_oss:
            return dense
        return dense | self._writer.add(unbuilt.packed()) | self._stored(self._kv_scales.tensors)

    def _stored(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        known = {key: self._original.key_of(key, self._names) for key in state}
        unknown = {key: each for key, each in state.items() if not known[key]}
        rest = private.as_stored(self._model, unknown, self._conversions)
        stored = {self._original.respell(key, self._names): each for key, each in rest.items()}
        return stored | {name: state[key] for key, name in known.items() if name}

    def _leave_dense(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        for key, tensor in state.items():
            is_matrix = tensor.ndim == 2 and key.endswith(".weight")
            if is_matrix or (self._as_gpt_oss and key.endswith(".down_proj")):
                self._dense.add(key.rpartition(".")[0])
            if tensor.ndim == 3 and ".experts." in key and not self._as_gpt_oss:
                self._ignore_stack(key, len(tensor))
        return state

    def _ignore_stack(self, key: str, experts: int) -> None:
        """vLLM asks for experts' scheme under the names that they would have one by one."""
        parent, _, leaf = key.rpartition(".")
        # A stack that transformers converts may not lie the way that engines expect.
        is_unbuilt = key in self._original.unbuilt
        is_converted = not is_unbuilt and self._names.rename(key)[1]
        if is_converted or leaf not in ("gate_up_proj", "up_proj", "down_proj"):
            self._writer.mark()
            return
        self._has_dense_stacks |= not is_unbuilt
        self._dense.add(parent)
        self._dense.update(
            f"{parent}.{i}.{part}" for i in range(experts) for part in parts_of(leaf)
        )

    def packed(self, name: str, module: FP4Linear | FP4Experts) -> dict[str, Tensor]:
        self._dense.discard(name)
        self._dense_experts.discard(name)
        for stack in module.stacks().values() if isinstance(module, FP4Experts) else ():
            self._expert_formats.add(stack.spec)
        if not self._as_gpt_oss:
            return self._writer.add(self._layers(name, module))
        assert isinstance(module, FP4Experts)
        tensors: dict[str, Tensor] = {}
        for leaf, stack in module.stacks().items():
            layer = self._layer(f"{name}.{leaf}", stack)
            tensors |= writer.gpt_oss_tensors(layer, module.num_experts)
        return tensors

    def config(self) -> dict[str, Any]:
        producer = f"fp4kit {__version__}"
        if self._as_gpt_oss:
            return writer.gpt_oss_config(self._dense, producer)
        return self._writer.config(self._dense, producer, self._kv_scales.scheme)

    def notices(self) -> list[str]:
        """What "this checkpoint" does that some loaders get wrong."""
        if not (config := self.config()).get("config_groups"):
            return []
        if self._writer.marker:
            return ["needs more than compressed-tensors can say, so only fp4kit will load it"]
        has_dense_singles = self._dense_experts and not self._has_dense_stacks
        fp8 = {format for format in self._expert_formats if format.code_bits == 8}
        has_fp8_blocks = not all(format.has_row_scales for format in fp8)
        has_nvfp4 = any(format.has_global_scale for format in self._expert_formats)
        cases = {
            "FP8 experts, which plain transformers fails to read": (
                fp8 and (has_fp8_blocks or len(config["config_groups"]) > 1)
            ),
            "run-time transforms, which plain transformers ignores": config["transform_config"],
            "NVFP4 experts, which plain transformers misreads": (
                has_nvfp4 and not self._has_split_stacks
            ),
            "its experts one by one, for which plain transformers makes up random ones": (
                self._has_split_stacks
            ),
            "dense experts, which plain transformers fails to read": has_dense_singles,
        }
        return [f"has {case}: use fp4kit or vLLM" for case, applies in cases.items() if applies]

    def _layer(self, name: str, module: PackedModule) -> writer.Layer:
        """Unshuffled to the host, so that the device never holds more than one extra weight."""
        before, after = (
            None if each is None else each.values.cpu()
            for each in (module.input_transform, module.output_transform)
        )
        bias = None if module.bias is None else module.bias.detach().cpu()
        weight, activations = module.unpack().to("cpu"), module.stored_activations
        if isinstance(module, ExpertStack) and weight.spec.has_row_scales:
            activations = activations or StoredActivations()  # vLLM has no weight-only FP8 experts
        # NVFP4's form needs calibrated scales.
        if module.activations == "fp4" and not weight.spec.has_global_scale:
            activations = StoredActivations()
        return writer.Layer(name, weight, bias, activations, before, after)

    def _layers(self, name: str, module: FP4Linear | FP4Experts) -> Iterator[writer.Layer]:
        if isinstance(module, FP4Linear):
            if module.was_conv1d:  # the standard covers nn.Linear alone
                self._writer.mark()
            yield from _in_parts(self._layer(name, module), self._stored_names(name, module))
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

    def stored_name(self, name: str, layer: Any) -> str:
        """What the family's checkpoints call a linear layer. Refuses one that they do not hold."""
        return self._stored_names(name, layer)[0]

    def _stored_names(self, name: str, layer: Any) -> list[str]:
        """Several if transformers makes the layer by putting one on another, as MiniMax-M3's."""
        probe = torch.empty(layer.weight.shape, device="meta")
        stored = self._as_stored(f"{name}.weight", probe)
        patterns = (self._names.convert(key)[1] for key in stored)
        places = [pattern and self._names.place_in_rows(pattern) for pattern in patterns]
        is_in_parts = len(stored) > 1 and places == list(range(len(stored)))
        if not is_in_parts and [each is probe for each in stored.values()] != [True]:
            raise ValueError(
                f"{name} cannot be saved in FP4, because this family's checkpoints hold it "
                "reshaped or merged with others. Leave it dense with skip=[...]."
            )
        return [key.removesuffix(".weight") for key in stored]

    def _as_stored(self, key: str, probe: Tensor) -> dict[str, Tensor]:
        """Empty if the family's conversion needs other tensors than this one."""
        try:
            return self._stored({key: probe})
        except (ValueError, RuntimeError, KeyError, AttributeError):
            return {}

    def _expert_names(self, name: str, module: FP4Experts, leaf: str) -> list[str]:
        """In order, each gate before its up. Mixtral calls them w1 and w3."""
        probe = torch.empty_like(getattr(module.blueprint, leaf), device="meta")
        # Qwen3-VL's conversion looks up the shape of the parameter, which is gone.
        with private.overriding(self._model, get_parameter=lambda _: probe):
            keys = self._as_stored(f"{name}.{leaf}", probe)
        layers = (key.removesuffix(".weight") for key in keys)
        found = {(e.number, e.part): layer for layer in layers if (e := expert_of(layer))}
        wanted = [(index, part) for index in range(module.num_experts) for part in parts_of(leaf)]
        if set(found) == set(wanted) and not module.blueprint.has_bias:
            return [found[key] for key in wanted]
        if list(keys) == [f"{name}.{leaf}"] and not module.blueprint.has_bias:
            self._has_split_stacks = True  # as llmcompressor writes them, and vLLM reads them
        else:
            self._writer.mark()  # no other loader knows these names
        return [f"{name}.{index}.{part}" for index, part in wanted]


def _in_parts(whole: writer.Layer, names: list[str]) -> Iterator[writer.Layer]:
    """A linear layer as the family's checkpoints hold it: in runs of rows of one height."""
    height = whole.weight.shape[0] // len(names)
    if len(names) > 1 and whole.output_transform is not None:
        raise ValueError(f"{whole.name} is saved in parts, which cannot share an output transform")
    for index, name in enumerate(names):
        rows = slice(index * height, (index + 1) * height)
        bias = None if whole.bias is None else whole.bias[rows]
        yield replace(whole, name=name, weight=whole.weight.rows(rows), bias=bias, alias=whole.name)


def _outermost_modules(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Every module under every name, but not what lies inside ours."""
    yield name, module
    if not isinstance(module, FP4Linear | FP4Experts):
        for key, child in module._modules.items():
            if child is not None:
                yield from _outermost_modules(child, f"{name}.{key}" if name else key)
