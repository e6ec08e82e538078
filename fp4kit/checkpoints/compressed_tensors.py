"""compressed-tensors, as llmcompressor and fp4kit write it."""

import re
from collections.abc import Collection, Iterable

from ..formats import MXFP4, NVFP4
from .scheme import MARKER, Dialect, Json, Scheme, unsupported, writer_of

# Of what the marker stands for: see docs/checkpoints.md. A checkpoint names the oldest it fits.
FIRST_VERSION, PER_BLOCK_VERSION = 1, 2
_FORMATS = {
    "nvfp4": ("nvfp4-pack-quantized",),
    "mxfp4": ("mxfp4-pack-quantized",),
    "fp8": ("float-quantized", "naive-quantized", "mxfp8-quantized"),
}
_FP4_GROUPS = {("tensor_group", NVFP4.block_size): "nvfp4", ("group", MXFP4.block_size): "mxfp4"}


def has_fp4(config: Json) -> bool:
    return any(_is_fp4(group.get("weights")) for group in _groups(config))


def read(config: Json) -> Dialect:
    for key in ("sparsity_config", "moe_sparsity_config"):
        if (config.get(key) or {}).get("format", "dense") != "dense":
            raise unsupported(key, config[key]["format"])
    if config.get("quantization_status", "compressed") != "compressed":
        raise unsupported("quantization_status", config["quantization_status"])
    known = {"mixed-precision", None, *(name for names in _FORMATS.values() for name in names)}
    schemes = {
        target: scheme
        for group in _groups(config)
        if (scheme := _scheme(group, config.get("format")))
        for target in group["targets"]
    }
    if config.get("format") not in known:
        raise unsupported("format", config["format"])
    patterns = sorted(target for target in schemes if target.startswith("re:"))
    ignore = config.get("ignore") or ()

    def scheme_of(name: str) -> Scheme | None:
        """An exact name beats a pattern, which beats a class."""
        if is_targeted(name, ignore):
            return None
        matching = (pattern for pattern in patterns if is_targeted(name, [pattern]))
        return schemes.get(name) or schemes.get(next(matching, "Linear"))

    return Dialect(
        "compressed-tensors",
        writer_of(config) or f"compressed-tensors {config.get('version', '')}".strip(),
        scheme_of,
        codes="weight_packed",
        global_scale="weight_global_scale",
        input_scale="input_global_scale",
        scales_divide=True,
        transforms=config.get("transform_config"),
    )


def is_targeted(name: str, targets: Iterable[str], classes: Collection[str] = ()) -> bool:
    """Targets are exact names, class names, or "re:" patterns that are anchored at the start."""
    try:
        return any(
            re.match(target[3:], name) if target.startswith("re:") else target in (name, *classes)
            for target in targets
        )
    except re.error as error:
        raise ValueError(f"the config's pattern {error.pattern!r} is broken: {error}") from None


def _groups(config: Json) -> list[Json]:
    groups = config.get("config_groups") or {}
    for name, group in groups.items():
        if not isinstance(group, dict):
            raise unsupported("preset scheme", name)
    return list(groups.values())


def _is_fp4(spec: Json | None) -> bool:
    return bool(spec and (spec.get("type"), spec.get("num_bits")) == ("float", 4))


def _scheme(group: Json, overall_format: str | None) -> Scheme | None:
    weights = group.get("weights")
    if not weights:
        return None
    if weights.get(MARKER, FIRST_VERSION) not in (FIRST_VERSION, PER_BLOCK_VERSION):
        raise ValueError(
            f"a newer fp4kit wrote this checkpoint (version {weights[MARKER]}): upgrade"
        )
    kind = _FP4_GROUPS.get((weights.get("strategy"), weights.get("group_size")))
    if not _is_fp4(weights):
        kind = "fp8" if (weights.get("type"), weights.get("num_bits")) == ("float", 8) else None
    if kind is None or not weights.get("symmetric", True) or weights.get("dynamic"):
        keys = ("type", "num_bits", "strategy", "group_size", "symmetric", "dynamic")
        raise unsupported("weight scheme", {key: weights.get(key) for key in keys})
    format = group.get("format") or overall_format
    if format not in (None, "mixed-precision", *_FORMATS[kind]):
        raise unsupported(f"format for {kind} weights", format)
    block = weights.get("block_structure")
    return Scheme(kind, _is_fp4(group.get("input_activations")), block and tuple(block))
