"""Works out which of a checkpoint's layers make up each module of a model."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn

from ...checkpoints.cut import ExpertCut
from ...checkpoints.layer import StoredLayer
from ...checkpoints.reader import Checkpoint
from ..layers import dense_experts
from ..layers.build import is_conv1d
from .private import KeyNames

_PARTS = {name: name for name in ("gate_proj", "up_proj", "down_proj", "gate_up_proj")}
_PARTS |= {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_PARTS |= {"fc1": "gate_proj", "fc3": "up_proj", "fc2": "down_proj"}
_PART = f"(?P<part>{'|'.join(_PARTS)})"
_EXPERT_NAMES = (
    re.compile(rf"(?P<parent>.*)\.(?P<index>\d+)\.{_PART}"),
    re.compile(rf"(?P<parent>.*)\.{_PART}\.(?P<index>\d+)"),  # ModelOpt's, for Qwen3-VL
)


class Expert(NamedTuple):
    """What a layer's name would mean, if it is an expert's."""

    parent: str
    number: int
    part: str  # by its usual name


def expert_of(name: str) -> Expert | None:
    found = next(filter(None, (each.fullmatch(name) for each in _EXPERT_NAMES)), None)
    return Expert(found["parent"], int(found["index"]), _PARTS[found["part"]]) if found else None


@dataclass
class Source:
    """By parameter: the layers that make its rows, or experts' in order, each gate before its up.

    Attributes:
        is_foreign: transformers would not find a place for these tensors, even dense ones.
    """

    parameters: dict[str, list[StoredLayer]] = field(default_factory=dict)
    is_foreign: bool = False

    @property
    def layers(self) -> list[StoredLayer]:
        return [layer for layers in self.parameters.values() for layer in layers]

    @property
    def kinds(self) -> set[str]:
        return {layer.scheme.kind for layer in self.layers}

    @property
    def is_fp8(self) -> bool:
        return {layer.scheme.is_fp8 for layer in self.layers} == {True}


def parts_of(projection: str) -> tuple[str, ...]:
    return ("gate_proj", "up_proj") if projection == "gate_up_proj" else (projection,)


def find_sources(model: nn.Module, checkpoint: Checkpoint, names: KeyNames) -> dict[str, Source]:
    """By module. What is left out is for transformers to load, or to report."""
    sources: dict[str, Source] = defaultdict(Source)
    experts: dict[str, dict[tuple[int, str], StoredLayer]] = defaultdict(dict)
    merged: dict[str, dict[int, StoredLayer]] = defaultdict(dict)
    for layer in checkpoint.layers:
        renamed, pattern = names.convert(layer.weight_key)
        if layer.needs_cutting and not names.parameter(renamed):  # as in Step-3.7, Granite
            renamed, pattern = names.convert(f"{layer.name}.weight")
        # What a stack holds: its own name says, or that of the parameter that it simply becomes.
        stacked = _PARTS.get((layer.name if pattern else renamed).rpartition(".")[2])
        parameter = names.parameter(renamed) or names.parameter(layer.weight_key)
        owner = _experts_module(model, names, layer, renamed, stacked)
        if owner or parameter or names.parameter(layer.name):
            layer.check_supported()
        if owner:
            experts[owner] |= _cut_up(model.get_submodule(owner), layer, stacked)
            sources[owner].is_foreign |= not parameter
        elif parameter and not pattern:
            module, _, leaf = parameter.rpartition(".")
            sources[module].parameters[leaf] = [layer]
        elif parameter and pattern and (place := names.place_in_rows(pattern)) is not None:
            merged[parameter][place] = layer
        elif parameter and layer.scheme.kind != "dense":
            raise ValueError(
                f"{layer.name} is quantized, but transformers must reshape it to make {parameter}"
            )
    for owner, found in experts.items():
        _add_in_order(sources[owner], model.get_submodule(owner), found)
    for parameter, parts in merged.items():
        if any(layer.scheme.kind != "dense" for layer in parts.values()):
            module, _, leaf = parameter.rpartition(".")
            sources[module].parameters[leaf] = [parts[place] for place in sorted(parts)]
    return dict(sources)


def _experts_module(
    model: nn.Module, names: KeyNames, layer: StoredLayer, renamed: str, stacked: str | None
) -> str | None:
    """The one that the layer is a part of, unless the layer can be read as a whole parameter."""
    if layer.needs_cutting and stacked:
        parents = [renamed.rpartition(".")[0]]
    elif expert := expert_of(layer.name):
        # transformers knows where most families' experts go, or at least what their module is.
        parents = [renamed.rpartition(".")[0], renamed.rsplit(".", 3)[0], expert.parent]
    else:
        return None
    for parent in parents:
        if parameter := names.parameter(f"{parent}.down_proj"):
            owner = parameter.rpartition(".")[0]
            if dense_experts.is_dense_experts(model.get_submodule(owner)):
                return owner
    return None


def _cut_up(
    module: nn.Module, layer: StoredLayer, stacked: str | None
) -> Iterator[tuple[tuple[int, str], StoredLayer]]:
    """Each projection of each expert that the layer holds."""
    expert = expert_of(layer.name) if len(layer.shape) == 2 else None
    parent, parts = layer.name.rpartition(".")[0], parts_of(expert.part if expert else str(stacked))
    if expert and len(parts) == 1:
        yield (expert.number, expert.part), layer
        return
    for index in [expert.number] if expert else range(layer.shape[0]):
        for way, part in enumerate(parts):
            cut = ExpertCut(None if expert else index, way, len(parts), not module.is_concatenated)
            name = f"{parent}.{part}" if expert else f"{parent}.{index}.{part}"
            yield (index, part), layer.part(name, cut)


def _add_in_order(
    source: Source, module: nn.Module, found: dict[tuple[int, str], StoredLayer]
) -> None:
    parent = next(iter(found.values())).name.rsplit(".", 2)[0]
    for projection in dense_experts.projection_names(module):
        if projection in source.parameters:  # a dense stack, beside a quantized one
            continue
        experts = dense_experts.projection_shape(module, projection)[0]
        wanted = [(index, part) for index in range(experts) for part in parts_of(projection)]
        if missing := next((key for key in wanted if key not in found), None):
            raise ValueError(f"the checkpoint lacks {parent}.{missing[0]}.{missing[1]}")
        source.parameters[projection] = [found.pop(key) for key in wanted]
    if found:
        raise ValueError(f"the model has no place for {next(iter(found.values())).name}")


def check_source(module: nn.Module, source: Source) -> None:
    """Refuses shapes and biases that are not the module's."""
    is_experts = dense_experts.is_dense_experts(module)
    for leaf in dense_experts.projection_names(module) if is_experts else ("weight",):
        if leaf not in source.parameters:
            raise ValueError(f"the checkpoint has {source.layers[0].name}, but not its {leaf}")
        has_bias = getattr(module, f"{leaf}_bias" if is_experts else "bias", None) is not None
        for layer in source.parameters[leaf]:
            wanted = _wanted_shape(module, leaf, layer, source)
            if layer.shape != wanted:
                raise ValueError(
                    f"{layer.keys['weight']} holds a {list(layer.shape)} weight, "
                    f"but the model needs {list(wanted)}"
                )
            if has_bias and "bias" not in layer.keys:
                raise ValueError(f"the checkpoint lacks {layer.name}.bias")
            if not has_bias and "bias" in layer.keys:
                raise ValueError(f"the model has no place for {layer.keys['bias']}")


def _wanted_shape(
    module: nn.Module, leaf: str, layer: StoredLayer, source: Source
) -> tuple[int, ...]:
    if leaf == "weight":
        rows, *rest = module.get_parameter(leaf).shape
        others = sum(each.shape[0] for each in source.layers if each is not layer)
        shape = (rows - others, *rest)
        return shape[::-1] if layer.scheme.is_row_major and is_conv1d(module) else shape
    experts, rows, columns = dense_experts.projection_shape(module, leaf)
    if len(layer.shape) == 2:
        return rows // len(parts_of(leaf)), columns
    return (experts, rows, columns) if layer.scheme.is_fp4 else tuple(getattr(module, leaf).shape)
