"""A checkpoint's layers, whichever tool wrote it. Needs only the config and the headers."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from types import ModuleType

from . import compressed_tensors, deepseek, gpt_oss, modelopt, plain_fp8, quark
from .layer import FLOATS, StoredLayer, dense_layer, quantized_layer, stacked_layer
from .scheme import Dialect, Json, Scheme, spellings, unsupported
from .store import Header
from .transforms import Transforms

# By quant_method. A reader is a module with has_fp4(config) and read(config).
READERS = {
    "compressed-tensors": compressed_tensors,
    deepseek.METHOD: deepseek,
    "fp8": plain_fp8,
    "modelopt": modelopt,
    "modelopt_fp4": modelopt,
    "modelopt_mixed": modelopt,
    "mxfp4": gpt_oss,
    "quark": quark,
}
_DENSE = Dialect("dense", "not recorded", lambda _: [])
_ATTENTION_SCALES = (
    *(".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".prob_output_scale"),
    *(".q_proj.output_scale", ".k_proj.output_scale", ".v_proj.output_scale"),
    *(".q_global_scale", ".k_global_scale", ".v_global_scale", ".k_proj.k_bias", ".v_proj.v_bias"),
)
_DTYPE_NAMES = dict(zip(FLOATS, ("bfloat16", "float16", "float32", "float64"), strict=True))
_PACKED_SUFFIXES = ("weight_packed", "weight_scale")


def _reader_of(config: Json) -> ModuleType | None:
    """Older releases of ModelOpt name no method, but only they have a quant_algo."""
    unnamed = "modelopt" if config.keys() & {"quant_algo", "quantization"} else None
    return READERS.get(str(config.get("quant_method", unnamed)))


def has_fp4(config: Json) -> bool:
    reader = _reader_of(config)
    return bool(reader and reader.has_fp4(config))


def read_dialect(config: Json | None) -> Dialect:
    if not config:
        return _DENSE
    reader = _reader_of(config)
    if reader is None:
        raise unsupported("quant_method", config.get("quant_method"))
    return reader.read(config)


def stored_dtype(headers: Mapping[str, Header]) -> str:
    """That of most of the dense weights. Scales and transforms say nothing about it."""
    counts = Counter[str]()
    for key, header in headers.items():
        is_weight = key.endswith(".weight") and not key.endswith(
            ("_input.weight", "_output.weight")
        )
        if is_weight and header.dtype in FLOATS:
            counts[_DTYPE_NAMES[header.dtype]] += math.prod(header.shape)
    return max(counts, key=counts.__getitem__, default="bfloat16")


class Checkpoint:
    """Checks that the config and the tensors agree.

    Args:
        keep_unsupported: list a layer whose scheme we cannot read, instead of refusing it. The
            model may never build it, as with a draft head.

    Attributes:
        layers: the quantized layers, and every dense matrix or stack of them.
        attention_scales: names of the FP8 KV cache's scales, which fp4kit has no use for.
    """

    def __init__(
        self, config: Json | None, headers: Mapping[str, Header], keep_unsupported: bool = False
    ) -> None:
        self.dialect, self.headers = read_dialect(config), headers
        self.transforms = Transforms(self.dialect.transforms, headers)
        quantized = list(self._quantized_layers())
        for layer in () if keep_unsupported else quantized:
            layer.check_supported()
        self.attention_scales = [
            key for key in headers if config and key.endswith(_ATTENTION_SCALES)
        ]
        taken = {key for layer in quantized for key in layer.keys.values()}
        taken.update(self.transforms.keys)
        self.layers = quantized + [
            dense_layer(key, headers)
            for key, header in headers.items()
            if key not in taken
            and header.dtype in FLOATS
            and len(header.shape) == (2 if key.endswith(".weight") else 3)
        ]

    def _quantized_layers(self) -> Iterator[StoredLayer]:
        found = dict[str, str]()
        for key, header in self.headers.items():
            name, _, last = key.rpartition(".")
            if last in _PACKED_SUFFIXES or (last == "weight" and header.dtype not in FLOATS):
                found[name] = key
            elif last.endswith(("_proj_blocks", "_proj_scales")):
                found[key.rpartition("_")[0]] = key
            elif last.endswith("_proj") and header.dtype not in FLOATS:
                found[key] = key
        return (self._layer(name, key) for name, key in found.items())

    def _layer(self, name: str, key: str) -> StoredLayer:
        """Where the config's patterns overlap, the tensors decide between their schemes."""
        names = spellings(name.removesuffix(".weight"))
        schemes = next(filter(None, map(self.dialect.schemes_of, names)), [])
        if not schemes:
            hint = ". If the checkpoint has a config, use fp4kit.load" * (self.dialect is _DENSE)
            error = ValueError(f"{key} is quantized, but the config gives {name} no scheme{hint}")
            if self.dialect is _DENSE:
                raise error
            schemes = [Scheme.refused(error)]
        # W4A4 and weight-only NVFP4 differ in this tensor alone.
        has_input_scale = any(f"{name}{c}{self.dialect.input_scale}" in self.headers for c in "._")
        schemes.sort(
            key=lambda each: each.has_global_scale and each.fp4_activations != has_input_scale
        )
        misfits = []
        for scheme in (each for each in schemes if not each.refusal):
            try:
                if key.startswith(f"{name}_"):
                    return stacked_layer(name, self.headers)
                return quantized_layer(name, scheme, self.dialect, self.headers)
            except ValueError as misfit:
                misfits.append(str(misfit))
        if refused := next((each for each in schemes if each.refusal), None):
            weight = f"{name}.weight"
            return StoredLayer(
                name, refused, (), {"weight": weight if weight in self.headers else key}
            )
        raise ValueError("; or else ".join(dict.fromkeys(misfits)))
