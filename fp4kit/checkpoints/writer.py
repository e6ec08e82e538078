"""Lays FP4 layers out as compressed-tensors, or in gpt-oss's layout."""

import contextlib
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ..formats import FORMATS, FP4Tensor
from . import modelopt
from .compressed_tensors import FORMAT_VERSION
from .folder import CONFIG
from .scheme import MARKER, Json, StoredActivations

_OLD_WEIGHTS = re.compile(r"(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")


@dataclass(frozen=True)
class Layer:
    """On the CPU. A transform is a factor a feature, [K], or H for blocks @ H / sqrt(n)."""

    name: str
    weight: FP4Tensor
    bias: Tensor | None = None
    activations: StoredActivations | None = None
    input_transform: Tensor | None = None
    output_transform: Tensor | None = None
    alias: str | None = None  # its name in transformers, which matches targets against that

    @property
    def targets(self) -> list[str]:
        return list(dict.fromkeys([self.name, self.alias or self.name]))


def compressed_tensors(
    layers: list[Layer], dense: Iterable[str], producer: str, marked: bool
) -> tuple[dict[str, Tensor], Json]:
    """The layers' tensors and the quantization_config.

    Args:
        dense: names of the layers that are not quantized.
        marked: whether other loaders must refuse the checkpoint, because they would misread it.
    """
    tensors, transforms = _transforms(layers)
    marked = marked or any(key.endswith(".pre_quant_scale") for key in tensors)
    by_scheme: dict[tuple[str, bool], list[str]] = defaultdict(list)
    for layer in layers:
        tensors |= {f"{layer.name}.{suffix}": part for suffix, part in _parts(layer)}
        by_scheme[layer.weight.format, layer.activations is not None] += layer.targets
    groups = {
        f"group_{index}": _group(*scheme, names if len(by_scheme) > 1 else ["Linear"], marked)
        for index, (scheme, names) in enumerate(by_scheme.items())
    }
    formats = {group["format"] for group in groups.values()}
    return tensors, {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": groups,
        "ignore": sorted(dense),
        "kv_cache_scheme": None,
        "transform_config": {"config_groups": transforms} if transforms else {},
        "producer": producer,
    }


def gpt_oss(
    stacks: list[Layer], experts: int, dense: Iterable[str], producer: str
) -> tuple[dict[str, Tensor], Json]:
    """Each of `stacks` is one MXFP4 projection of all the experts, [E * N, K]."""
    tensors = {}
    for stack in stacks:
        scales = stack.weight.scales.unflatten(0, (experts, -1))
        tensors[f"{stack.name}_blocks"] = stack.weight.codes.view(*scales.shape, 16)
        tensors[f"{stack.name}_scales"] = scales
        if stack.bias is not None:
            tensors[f"{stack.name}_bias"] = stack.bias.view(experts, -1)
    config = {
        "quant_method": "mxfp4",
        "modules_to_not_convert": sorted(dense),
        "producer": producer,
    }
    return tensors, config


def _parts(layer: Layer) -> Iterator[tuple[str, Tensor]]:
    yield "weight_packed", layer.weight.codes.clone()  # safetensors refuses shared memory
    yield "weight_scale", layer.weight.scales.clone()
    if layer.bias is not None:
        yield "bias", layer.bias.clone()
    if layer.weight.global_scale is not None:
        yield "weight_global_scale", _divisor(layer.name, layer.weight.global_scale.item())
    if layer.activations and layer.activations.global_scales:
        yield "input_global_scale", _divisor(layer.name, *layer.activations.global_scales)


def _divisor(name: str, multiplier: float) -> Tensor:
    divisor = (1 / torch.tensor([multiplier], dtype=torch.float64)).float()
    if not divisor.isfinite():
        raise ValueError(f"{name}: compressed-tensors cannot hold a global scale of {multiplier}")
    return divisor


def _group(format: str, fp4_activations: bool, targets: list[str], marked: bool) -> Json:
    spec = {
        "num_bits": 4,
        "type": "float",
        "symmetric": True,
        "strategy": "tensor_group" if format == "nvfp4" else "group",
        "group_size": FORMATS[format].block_size,
        "scale_dtype": str(FORMATS[format].scale_dtype),
    }
    dynamic = "local" if format == "nvfp4" else True
    return {
        "format": f"{format}-pack-quantized",
        "targets": targets,
        "weights": spec | {"dynamic": False} | ({MARKER: FORMAT_VERSION} if marked else {}),
        "input_activations": spec | {"dynamic": dynamic} if fp4_activations else None,
        "output_activations": None,
    }


def _transforms(layers: list[Layer]) -> tuple[dict[str, Tensor], Json]:
    """A group for each matrix, as "random-hadamard": the one type that all loaders read alike."""
    tensors: dict[str, Tensor] = {}
    groups: Json = {}
    known: dict[tuple[str, int], str] = {}
    for layer in layers:
        for location, values in (
            ("input", layer.input_transform),
            ("output", layer.output_transform),
        ):
            if values is not None and values.ndim == 1:
                tensors[f"{layer.name}.pre_quant_scale"] = values.clone()
            elif values is not None:
                group = known.setdefault((location, id(values)), f"rotation{len(known)}")
                if group not in groups:
                    tensors[f"{layer.name}.{group}_{location}.weight"] = values.clone()
                    groups[group] = {
                        "type": "random-hadamard",
                        "head_dim": len(values),
                        "precision": "torch.float32",
                        "apply": [{"targets": [], "location": location, "inverse": False}],
                    }
                groups[group]["apply"][0]["targets"] += layer.targets
    return tensors, groups


@contextlib.contextmanager
def replacing_model_in(folder: Path) -> Iterator[Path]:
    """A draft folder, whose files take the place of any model in `folder` once all are written.

    Whenever the process dies, `folder` holds the old model, the new one, or no config.json.
    """
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file, but a model is saved to a folder")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=folder) as name:
        draft = Path(name)
        yield draft
        (folder / CONFIG).unlink(missing_ok=True)
        for old in folder.iterdir():
            if _OLD_WEIGHTS.fullmatch(old.name) or old.name == modelopt.SIDE_FILE:
                old.unlink()
        for new in sorted(draft.iterdir(), key=lambda path: path.name == CONFIG):
            new.replace(folder / new.name)
