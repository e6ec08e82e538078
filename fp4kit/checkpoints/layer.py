"""One layer's tensors: found and checked from the headers, and read on demand."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from ..formats import (
    FORMATS,
    MXFP4,
    RUN_ROWS,
    Format,
    FP4Tensor,
    QuantizedTensor,
    numbers,
)
from . import fp8
from .cut import ExpertCut, stack_grid
from .scheme import Dialect, Scheme
from .store import Header

FLOATS = ("BF16", "F16", "F32", "F64")
_FLOAT32 = torch.finfo(torch.float32)
# The dtypes that hold each kind's codes, and how many to an element.
_CODES = {"fp4": (("U8", "I8"), 2), "fp8": (("F8_E4M3", "F8_E5M2"), 1), "int8": (("I32",), 4)}
_SCALE_DTYPES = {"nvfp4": ("F8_E4M3",), "mxfp4": ("U8", "F8_E8M0")}


class Tensors(Protocol):
    def read(self, name: str) -> Tensor: ...


@dataclass(frozen=True)
class StoredLayer:
    name: str  # the module's, or the parameter's for a stack of experts
    scheme: Scheme
    shape: tuple[int, ...]  # of the dense weight: [N, K], or [E, N, K] if quantized and stacked
    keys: dict[str, str]  # the name of each tensor, by its role
    scales_divide: bool = False
    is_transposed: bool = False  # a stack whose tensors are [E, K, N]
    cut: ExpertCut | None = None  # its share of the tensors, if they hold other layers too
    format: Format | None = None  # the format that it can stay packed in, if any

    @property
    def weight_key(self) -> str:
        """What a dense checkpoint would call the weight."""
        return self.name if len(self.shape) == 3 else f"{self.name}.weight"

    @property
    def needs_cutting(self) -> bool:
        """A quantized stack is read an expert at a time, unless it is in gpt-oss's layout."""
        is_gpt_oss = self.keys["weight"].endswith("_blocks")
        return len(self.shape) == 3 and self.scheme.kind != "dense" and not is_gpt_oss

    @property
    def has_static_scale(self) -> bool:
        """Whether its rounded activations need a scale from calibration."""
        return "input_scale" in self.keys or "global_scale" in self.keys

    @property
    def has_unshared_scales(self) -> bool:
        """Whether it is block FP8 whose scales change too often down its rows to be packed."""
        height = self.scheme.block[0] if self.scheme.block else 1
        return bool(self.format and self.format.has_float_blocks and height % RUN_ROWS)

    def part(self, name: str, cut: ExpertCut) -> "StoredLayer":
        rows, columns = self.shape[-2:]
        block = self.scheme.block if cut.ways > 1 else None
        if rows % cut.ways or (block and (cut.alternates or rows // cut.ways % block[0])):
            raise ValueError(f"{self.keys['weight']} cannot be cut into a gate and an up")
        return replace(self, name=name, shape=(rows // cut.ways, columns), cut=cut)

    def check_supported(self) -> None:
        if self.scheme.refusal:
            raise ValueError(f"{self.name}: {self.scheme.refusal}")

    def read(self, store: Tensors, role: str) -> Tensor | None:
        if role not in self.keys:
            return None
        if not (tensor := store.read(self.keys[role])).isfinite().all():
            raise ValueError(f"{self.keys[role]} holds NaN or infinity")
        return tensor

    def read_share(self, store: Tensors, role: str) -> Tensor:
        """This layer's part of one of the tensors that follow its rows."""
        if self.needs_cutting:
            raise ValueError(f"{self.keys['weight']} is a quantized stack: use fp4kit.load")
        tensor = store.read(self.keys[role])
        if not self.cut:
            return tensor
        # llmcompressor stacks weights in halves whatever the model's order, which biases keep.
        in_halves = self.cut.expert is not None and not self.is_transposed and role != "bias"
        share = self.cut.of(tensor, self.is_transposed, in_halves)
        return share.flatten() if role == "bias" else share

    def read_input_scale(self, store: Tensors) -> float | None:
        """As a multiplier. None if it is unusable, as for an expert that calibration never ran."""
        stored = self.read_share(store, "input_scale").double()
        multiplier = (1 / stored if self.scales_divide and self.scheme.is_fp4 else stored).item()
        return multiplier if _FLOAT32.tiny <= multiplier <= _FLOAT32.max else None

    def read_global_scale(self, store: Tensors) -> float | None:
        if not (key := self.keys.get("global_scale")):
            return None
        stored = self.read_share(store, "global_scale").item()
        if not math.isfinite(stored) or (stored == 0 and self.scales_divide):
            raise ValueError(f"{key} is {stored}")
        return 1 / stored if self.scales_divide else stored

    def read_packed(self, store: Tensors) -> QuantizedTensor:
        """[N, K], or [E * N, K]."""
        if not self.scheme.is_fp4:
            codes, scales = (self.read_share(store, role) for role in ("weight", "scales"))
            return fp8.read_weight(codes, scales, self.scheme.block)
        rows = math.prod(self.shape[:-1])
        codes, scales = (
            self.read_share(store, role).view(rows, -1) for role in ("weight", "scales")
        )
        return FP4Tensor(codes.view(torch.uint8), scales, self.read_global_scale(store))  # type: ignore[arg-type]

    def read_dense(self, store: Tensors, device: torch.device) -> Tensor:
        """As stored if dense, and otherwise decoded to float32."""
        if self.scheme.is_fp4:
            weight = self.read_packed(store).to(device)
            weight.check_finite()
            return weight.dequantize().view(self.shape)
        values = self.read_share(store, "weight").to(device)
        if self.scheme.kind == "dense":
            return values
        if self.scheme.kind == "int8":  # four to an int32, each plus 128
            values = values.view(torch.uint8).float().sub_(128)
        scales = numbers.decode_scales(self.read_share(store, "scales").to(device))
        (rows, columns), grid = self.shape, fp8.scale_grid(tuple(scales.shape))
        height, width = fp8.covered(self.shape, grid, self.scheme.block)
        scales = scales.view(grid).repeat_interleave(height, 0)[:rows]
        if grid[1] > 1:
            scales = scales.repeat_interleave(width, 1)[:, :columns]
        dense = values.float().mul_(scales)
        if not dense.sum().isfinite():
            raise ValueError(f"{self.keys['weight']} or its scale holds NaN or infinity")
        return dense


def dense_layer(key: str, headers: Mapping[str, Header]) -> StoredLayer:
    name = key.removesuffix(".weight")
    keys = {"weight": key, "bias": f"{name}_bias" if name == key else f"{name}.bias"}
    present = {role: found for role, found in keys.items() if found in headers}
    return StoredLayer(name, Scheme("dense"), headers[key].shape, present)


def stacked_layer(name: str, headers: Mapping[str, Header]) -> StoredLayer:
    """gpt-oss's."""
    keys = {"weight": f"{name}_blocks", "scales": f"{name}_scales", "bias": f"{name}_bias"}
    *outer, blocks = _expect(headers, keys["scales"], ("U8",), (None, None, None))
    _expect(headers, keys["weight"], ("U8",), (*outer, blocks, 16))
    _expect(headers, keys["bias"], FLOATS, tuple(outer))
    return StoredLayer(
        name, Scheme(MXFP4.name), (*outer, blocks * MXFP4.block_size), keys, format=MXFP4
    )


def quantized_layer(
    name: str, scheme: Scheme, dialect: Dialect, headers: Mapping[str, Header]
) -> StoredLayer:
    """A matrix, or a stack of them in one of the layouts that cut.py lists."""
    is_transposed = name in headers  # ModelOpt then leaves the codes in the dense parameter's place
    prefix = f"{name}_" if is_transposed else f"{name}."
    codes = prefix + ("weight" if scheme.is_fp8 else dialect.codes)
    options = [prefix + suffix for suffix in dialect.scales]
    keys = {"weight": name if is_transposed else codes}
    keys["scales"] = next((key for key in options if key in headers), options[0])
    *outer, rows, columns = _weight_shape(headers, keys["weight"], scheme, is_transposed)
    # Gate and up may each have a scale of their own.
    ways = 2 if outer and not name.endswith((".gate_proj", ".up_proj", ".down_proj")) else 1

    def grid_of(key: str, dtypes: tuple[str, ...]) -> tuple[int, ...]:
        """How many numbers the tensor has down and across one matrix."""
        shape = _expect(headers, key, dtypes)
        if not outer:
            return fp8.scale_grid(shape)
        experts, *grid = stack_grid(shape, is_transposed)
        if experts not in (1, *outer) or len(grid) > 2:
            raise ValueError(f"{key} has shape {list(shape)}, but there are {outer[0]} experts")
        return tuple(grid)

    if format := FORMATS.get(scheme.kind):
        block = format.block_size
        if columns % block:
            raise ValueError(f"{keys['weight']} has {columns} columns: not whole blocks of {block}")
        sizes = (columns // block, rows) if is_transposed else (rows, columns // block)
        _expect(headers, keys["scales"], _SCALE_DTYPES[scheme.kind], (*outer, *sizes))
    else:
        grid = grid_of(keys["scales"], (*FLOATS, *_SCALE_DTYPES["mxfp4"]))
        if not _fits_8bit_weight(grid, scheme, rows, columns, ways):
            found, wanted = list(headers[keys["scales"]].shape), [*outer, rows, columns]
            raise ValueError(f"{keys['scales']} has shape {found}, which does not fit {wanted}")
        if headers[keys["weight"]].dtype == "F8_E4M3":
            width = scheme.block[1] if scheme.block else columns // grid[1]
            format = fp8.packed_format(grid[1], width, headers[keys["scales"]].dtype not in FLOATS)
    if scheme.kind == "int8" and (key := f"{prefix}weight_shape") in headers:
        keys["shape"] = key

    optional = {"bias": (f"{name}_bias" if outer else f"{name}.bias", (*outer, rows))}
    if not outer:
        optional["pre_quant_scale"] = f"{name}.pre_quant_scale", (columns,)
    for role, (key, shape) in optional.items():
        if key in headers:
            _expect(headers, key, FLOATS, shape)
            keys[role] = key
    scalars = {"global_scale": dialect.global_scale} if format and format.has_global_scale else {}
    if scalars and prefix + dialect.input_scale in headers:
        scalars["input_scale"] = dialect.input_scale
    elif (key := f"{prefix}input_scale") in headers:
        is_fp8s = scheme.is_fp8 and math.prod(headers[key].shape) in (1, *outer)
        keys["input_scale" if is_fp8s else "unused_input_scale"] = key
    for role, suffix in scalars.items():
        keys[role] = key = prefix + suffix
        if grid_of(key, FLOATS) not in ((1, 1), (ways, 1)):
            raise ValueError(f"{key} must be one number, not {list(headers[key].shape)}")
    # Where transformers saves llmcompressor's repacked experts, it may add to their names.
    name, shape = name.removesuffix(".weight"), (*outer, rows, columns)
    return StoredLayer(
        name, scheme, shape, keys, dialect.scales_divide, is_transposed, format=format
    )


def _weight_shape(
    headers: Mapping[str, Header], key: str, scheme: Scheme, is_transposed: bool
) -> tuple[int, ...]:
    """[N, K] or [E, N, K]."""
    dtypes, per_element = _CODES["fp4" if scheme.is_fp4 else scheme.kind]
    is_stack = is_transposed or len(_expect(headers, key, dtypes)) == 3
    shape = _expect(headers, key, dtypes, (None,) * (3 if is_stack else 2))
    *outer, width = stack_grid(shape, is_transposed) if is_stack else shape
    return (*outer, width * per_element)


def _expect(
    headers: Mapping[str, Header],
    key: str,
    dtypes: tuple[str, ...],
    shape: tuple[int | None, ...] | None = None,
) -> tuple[int, ...]:
    """The tensor's shape. None in `shape` stands for any size."""
    if key not in headers:
        raise ValueError(f"the checkpoint lacks {key}")
    found = headers[key]
    if found.dtype not in dtypes:
        raise ValueError(f"{key} is {found.dtype}, but its scheme needs {' or '.join(dtypes)}")
    if shape is not None and (
        len(shape) != len(found.shape)
        or any(wanted not in (None, size) for wanted, size in zip(shape, found.shape, strict=True))
    ):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{key} has shape {list(found.shape)}, but should have [{wanted}]")
    return found.shape


def _fits_8bit_weight(
    grid: tuple[int, ...], scheme: Scheme, rows: int, columns: int, ways: int
) -> bool:
    if scheme.block:
        return grid == (-(-rows // scheme.block[0]), -(-columns // scheme.block[1]))
    down, across = grid
    return grid in ((1, 1), (ways, 1)) or (down == rows and across > 0 and columns % across == 0)
