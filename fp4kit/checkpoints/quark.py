"""AMD Quark's exports."""

from fnmatch import fnmatchcase
from typing import Any

from .scheme import Dialect, Json, Scheme, unsupported

_RUN_TIME_ROTATIONS = ("online_r1_rotation", "r3", "r4", "online_had", "online-had")


def has_fp4(config: Json) -> bool:
    entries = (config.get("global_quant_config"), *_overrides(config).values())
    return any(_first(entry.get("weight")).get("dtype") == "fp4" for entry in entries if entry)


def read(config: Json) -> Dialect:
    weight_format = (config.get("export") or {}).get("weight_format", "real_quantized")
    if weight_format != "real_quantized":
        raise unsupported("weight_format", weight_format)
    for algorithm in config.get("algo_config") or ():
        if used := [key for key in _RUN_TIME_ROTATIONS if algorithm.get(key)]:
            raise unsupported("run-time rotation", ", ".join(used))
    overrides = {pattern: _scheme(entry) for pattern, entry in _overrides(config).items()}
    default = overrides.pop("Linear", _scheme(config.get("global_quant_config") or {}))
    excluded = config.get("exclude") or ()

    def scheme_of(name: str) -> Scheme | None:
        if any(fnmatchcase(name, pattern) for pattern in excluded):
            return None
        matching = (scheme for pattern, scheme in overrides.items() if fnmatchcase(name, pattern))
        return overrides.get(name) or next(matching, default)

    producer = f"quark {config.get('version', '')}".strip()
    return Dialect("Quark", producer, scheme_of, input_scale="input_scale_2")


def _overrides(config: Json) -> Json:
    return (config.get("layer_quant_config") or {}) | (config.get("layer_type_quant_config") or {})


def _first(spec: Any) -> Json:
    """NVFP4 is a list of two specs: the codes', then the scales'."""
    return spec[0] if isinstance(spec, list) else spec or {}


def _scheme(entry: Json) -> Scheme | None:
    weight = entry.get("weight")
    if not weight:
        return None
    specs = weight if isinstance(weight, list) else [weight]
    dtypes, first = [spec.get("dtype") for spec in specs], specs[0]
    fp4_activations = _first(entry.get("input_tensors")).get("dtype") == "fp4"
    if entry.get("bias"):
        raise unsupported("quantized bias", _first(entry["bias"]).get("dtype"))
    if (dtypes, first.get("group_size"), first.get("scale_format")) == (["fp4"], 32, "e8m0"):
        return Scheme("mxfp4", fp4_activations)
    if (dtypes, first.get("group_size")) == (["fp4", "fp8_e4m3"], 16):
        return Scheme("nvfp4", fp4_activations)
    if dtypes in (["fp8_e4m3"], ["fp8_e5m2"]):
        return Scheme("fp8", block=first.get("block_size") and tuple(first["block_size"]))
    raise unsupported("weight scheme", f"{dtypes} in groups of {first.get('group_size')}")
