"""Reads one module's tensors to its device, and builds the module."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ...checkpoints.layer import StoredLayer
from ...checkpoints.reader import Checkpoint
from ...checkpoints.scheme import StoredActivations
from ...checkpoints.store import TensorStore
from ...formats import RUN_ROWS, Format, QuantizedTensor, get_format, quantized_tensor
from ...kernels.packing import has_kernels
from ...quantize import global_scale_for, largest_magnitude, quantize_tensor
from ..layers import dense_experts
from ..layers.build import holders, is_conv1d, packed_like, weight_names
from ..layers.experts import stack_biases, stack_experts
from ..layers.packed import PackedModule
from ..layers.surgery import naming
from ..layers.transform import Transform
from ..parallel.shard import WHOLE, Shard
from ..patch.dense import fill_dense
from ..patch.expanding import in_place_of
from ..patch.fp8_state import accept_fp8
from .sources import Source, parts_of


@dataclass
class Job:
    """A module that fp4kit loads itself."""

    name: str
    module: nn.Module  # the dense one, on the meta device
    source: Source
    dtype: torch.dtype
    keep_packed: bool = False
    quantize_to: str | None = None
    scale_group: tuple["Job", ...] = ()  # all that share its global scale, itself included
    shard: Shard = WHOLE  # what this rank keeps. `module` has only those experts
    why_expanded: str = "it has no packed form of them"

    @property
    def format(self) -> Format | None:
        """The one with the largest blocks, if the module ends up packed."""
        if not self.keep_packed:
            return get_format(self.quantize_to) if self.quantize_to else None
        formats = (layer.format for layer in self.source.layers if layer.format)
        return max(formats, key=lambda format: format.block_size)

    @property
    def keeps_fp8(self) -> bool:
        return self.keep_packed and self.source.is_fp8

    def block_obstacle(self) -> str | None:
        """Why block FP8's rows would not share their scales as packing needs, if they would not."""
        for leaf, layers in self.source.parameters.items():
            if not (layers[0].format and layers[0].format.has_float_blocks):
                continue
            if any(layer.has_unshared_scales for layer in layers):
                return f"their blocks' height is not a multiple of {RUN_ROWS} rows"
            # Each starts where the one before ends, but an expert's gate and up are interleaved.
            ways = 1 if leaf == "weight" else len(parts_of(leaf))
            if any(ways * layer.shape[0] % RUN_ROWS for layer in layers[:-ways]):
                return f"their blocks are joined off a multiple of {RUN_ROWS} rows"
        return None

    def expand(self, reason: str) -> None:
        self.keep_packed, self.why_expanded = False, reason

    def own_layers(self, leaf: str) -> list[StoredLayer]:
        """Without the experts that are stored one by one, and belong to other ranks."""
        layers = self.source.parameters[leaf]
        is_stacked = len(layers[0].shape) == 3
        return layers if is_stacked else layers[self.shard.of_experts(len(parts_of(leaf)))]


def identify(name: str, module: nn.Module, layer: StoredLayer | None) -> tuple[list[str], set[str]]:
    """The names and classes by which a transform may target a module, or one of its experts."""
    if layer and dense_experts.is_dense_experts(module):
        return [layer.name], {"Linear"}  # as they were to the tool that wrote them
    return [layer.name, name] if layer else [name], {kind.__name__ for kind in type(module).__mro__}


def _upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Through pinned memory, which several threads fill. A direct copy takes only one."""
    if device.type != "cuda":
        return tensor.to(device)
    return tensor.pin_memory().to(device, non_blocking=True)


def _joined(parts: list[QuantizedTensor]) -> QuantizedTensor:
    """One under the other. They share their global scale."""
    if len(parts) == 1:
        return parts[0]
    codes, scales = torch.cat([p.codes for p in parts]), torch.cat([p.scales for p in parts])
    return quantized_tensor(codes, scales, parts[0].global_scale)


class Builder:
    def __init__(self, checkpoint: Checkpoint, store: TensorStore, method: str) -> None:
        self._checkpoint, self._store, self._method = checkpoint, store, method
        self._transforms: dict[tuple[Tensor, torch.device], Transform] = {}
        self._largest: dict[str, float] = {}
        self.unusable_input_scales: list[str] = []

    def build(self, job: Job, device: torch.device) -> nn.Module:
        try:
            with naming(job.name):
                return self._build(job, device)
        except ValueError:
            # Experts are checked as one stack. If a scale is at fault, say whose.
            for layer in job.source.layers if job.keep_packed else ():
                with naming(layer.name):
                    layer.read_packed(self._store).check_finite()
            raise

    def _build(self, job: Job, device: torch.device) -> nn.Module:
        if job.keeps_fp8 and not has_kernels(device):
            job.expand(f"it has no FP8 kernel on {device.type}")
        if not (job.keep_packed or job.quantize_to):
            return self._dense_module(job, device)
        weights = (
            (self._weight(job, leaf, device), self._bias(job, leaf, device))
            for leaf in weight_names(job.module)
        )
        module = packed_like(job.module, weights, job.dtype)
        input_scales = self._input_scales(job)
        for leaf, holder in holders(module).items():
            self._equip(holder, job, leaf, input_scales)
        return in_place_of(job.module, module)

    def _weight(self, job: Job, leaf: str, device: torch.device) -> QuantizedTensor:
        layers = job.own_layers(leaf)
        experts = 1 if leaf == "weight" else dense_experts.projection_shape(job.module, leaf)[0]
        if job.quantize_to:
            quantize = functools.partial(
                quantize_tensor,
                format=job.quantize_to,
                method=self._method,
                global_scale=self._shared_scale(job, device),
            )
            parts = map(quantize, self._matrices(job, leaf, device))
            return next(parts) if leaf == "weight" else stack_experts(parts, experts)
        stored = (layer.read_packed(self._store) for layer in layers)
        if leaf == "weight":
            weight = job.shard.of_weight(_joined(list(stored)))
        elif len(layers[0].shape) == 3:
            weight = next(stored).rows(job.shard.of_experts(layers[0].shape[1]))
        else:
            weight = stack_experts(stored, experts, len(layers) // experts, device.type == "cuda")
        return quantized_tensor(
            _upload(weight.codes, device), _upload(weight.scales, device), weight.global_scale
        )

    def _shared_scale(self, job: Job, device: torch.device) -> float | None:
        """Reads the group twice, so as never to hold two dense weights. Shards share it too."""
        is_shared = len(job.scale_group) > 1 or not job.shard.has_whole_matrices
        if not (is_shared and job.format and job.format.has_global_scale):
            return None
        for member in job.scale_group:
            if member.name not in self._largest:
                with naming(member.name):
                    found = largest_magnitude(self._whole_matrix(member, device))
                self._largest[member.name] = found
        return global_scale_for(max(self._largest[member.name] for member in job.scale_group))

    def _whole_matrix(self, job: Job, device: torch.device) -> Tensor:
        layers = job.source.parameters["weight"]
        parts = [layer.read_dense(self._store, device).to(job.dtype) for layer in layers]
        matrix = torch.cat(parts) if len(parts) > 1 else parts[0]
        return matrix.T if is_conv1d(job.module) and not layers[0].scheme.is_row_major else matrix

    def _matrices(self, job: Job, leaf: str, device: torch.device) -> Iterator[Tensor]:
        """The dense [N, K] of the layer or of each expert, in our order and the model's dtype."""
        layers, module = job.own_layers(leaf), job.module
        if leaf == "weight":
            yield job.shard.of_matrix(self._whole_matrix(job, device))
        elif len(layers[0].shape) == 3:
            for expert in layers[0].read_dense(self._store, torch.device("cpu"))[job.shard.experts]:
                matrix = expert.to(device).to(job.dtype)
                is_ours = layers[0].scheme.is_fp4
                yield matrix if is_ours else dense_experts.to_our_order(module, leaf, matrix)
        else:
            ways = len(parts_of(leaf))
            for start in range(0, len(layers), ways):
                parts = [
                    each.read_dense(self._store, device) for each in layers[start : start + ways]
                ]
                yield torch.stack([part.to(job.dtype) for part in parts], 1).flatten(0, 1)

    def _bias(self, job: Job, leaf: str, device: torch.device) -> Tensor | None:
        """[N], or [E * N] in our order."""
        layers = job.own_layers(leaf)
        if "bias" not in layers[0].keys:
            return None
        parts = [layer.read_share(self._store, "bias") for layer in layers]
        is_flipped = is_conv1d(job.module) and not layers[0].scheme.is_row_major
        for layer, part in zip(layers, parts, strict=True):
            if leaf == "weight" and part.shape != (layer.shape[is_flipped],):
                raise ValueError(f"{layer.keys['bias']} has the wrong shape, {list(part.shape)}")
        if leaf == "weight":
            bias: Tensor | None = torch.cat(parts)
        elif len(layers[0].shape) == 3:
            bias = stack_biases(job.module, leaf, parts[0][job.shard.experts])
        else:
            bias = torch.stack(parts).unflatten(0, (-1, len(parts_of(leaf)))).mT.flatten()
        assert bias is not None
        return job.shard.of_bias(bias).to(device, job.dtype)

    def _transform(
        self, job: Job, leaf: str, location: str, device: torch.device
    ) -> Transform | None:
        layers = job.source.parameters[leaf]
        first, *others = (self._transform_values(job, layer, location) for layer in layers)
        for layer, other in zip(layers[1:], others, strict=True):
            if other is not first and (other is None or first is None or not other.equal(first)):
                raise ValueError(
                    f"{layer.name} and {layers[0].name} have different transforms on their "
                    f"{location}s, but fp4kit needs a layer's experts to share one"
                )
        if first is None:
            return None
        if location == "output" and leaf == "weight" and others:
            raise ValueError(f"fp4kit cannot transform the outputs of {layers[0].name}, a part")
        first = job.shard.of_transform(first, location)
        if (first, device) not in self._transforms:
            self._transforms[first, device] = Transform(first.to(device))
        return self._transforms[first, device]

    def _transform_values(self, job: Job, layer: StoredLayer, location: str) -> Tensor | None:
        transforms = self._checkpoint.transforms
        factors = layer.read(self._store, "pre_quant_scale") if location == "input" else None
        rule = transforms.rules and transforms.rule_for(
            *identify(job.name, job.module, layer), location
        )
        if not rule:
            return factors
        if factors is not None:
            raise ValueError(f"{layer.name} has both a pre_quant_scale and transform {rule.group}")
        return transforms.matrix(
            self._store, rule, layer.name, layer.shape[-1 if location == "input" else -2]
        )

    def _input_scales(self, job: Job) -> dict[str, float]:
        """By layer. With one that is unusable, the whole module goes without."""
        scales, unusable = {}, []
        for layer in job.source.layers if job.keep_packed else ():
            if layer.scheme.rounds_activations and "input_scale" in layer.keys:
                if scale := layer.read_input_scale(self._store):
                    scales[layer.name] = scale
                else:
                    unusable.append(layer.keys["input_scale"])
        self.unusable_input_scales += unusable
        return {} if unusable else scales

    def _equip(
        self, module: PackedModule, job: Job, leaf: str, input_scales: dict[str, float]
    ) -> None:
        device, layers = module.packed.device, job.own_layers(leaf)
        module.input_transform = self._transform(job, leaf, "input", device)
        module.output_transform = self._transform(job, leaf, "output", device)
        scales = [input_scales.get(layer.name) for layer in layers]
        is_whole = None not in scales or not any(layer.has_static_scale for layer in layers)
        if job.keep_packed and is_whole and all(each.scheme.rounds_activations for each in layers):
            found = tuple(scale for scale in scales if scale is not None)
            # The parts of a linear layer read one rounded input, so the largest scale serves all.
            is_merged = leaf == "weight" and len(found) > 1
            module.stored_activations = StoredActivations((max(found),) if is_merged else found)

    def _dense_module(self, job: Job, device: torch.device) -> nn.Module:
        """For whatever has no packed module. Transforms are folded into the weight."""
        for leaf in job.source.parameters:
            before, after = (self._transform(job, leaf, at, device) for at in ("input", "output"))
            matrices = self._matrices(job, leaf, device)
            fill_dense(job.module, leaf, matrices, self._bias(job, leaf, device), before, after)
            if leaf == "weight" and job.source.is_fp8 and after is None:
                accept_fp8(job.module, before)
        return job.module
