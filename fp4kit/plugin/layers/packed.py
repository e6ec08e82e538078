"""What every module with an FP4 weight shares: holding, moving, copying and loading it."""

import math
import warnings
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from ... import kernels
from ...checkpoints.scheme import StoredActivations
from ...formats import (
    Format,
    FP4Tensor,
    QuantizedTensor,
    fp8_obstacle,
    get_format,
    quantized_tensor,
)
from . import guard
from .placeholder import WeightPlaceholder
from .transform import Transform

# The standard names for an FP4Tensor's fields. `weight_scale_2` multiplies.
_STATE_NAMES = {
    "codes": "weight_packed",
    "scales": "weight_scale",
    "global_scale": "weight_scale_2",
}
_INPUT_SCALE = "input_scale"
# save_pretrained writes these multipliers as divisors, and Trainer resumes from what it wrote.
_DIVISORS = {"weight_global_scale": "weight_scale_2", "input_global_scale": _INPUT_SCALE}


def check_activations(activations: str | None) -> None:
    if activations not in (None, "fp4", "fp8"):
        raise ValueError(f"activations must be None, 'fp4' or 'fp8', not {activations!r}")


class PackedModule(nn.Module):
    """One packed copy of a weight, shuffled for its device. `state_dict` holds standard bytes.

    Attributes:
        input_transform, output_transform: what the checkpoint wants applied at run time.
        activations: "fp4" rounds the input to the weight's format, after its transform, and "fp8"
            to E4M3.
        stored_activations: how its checkpoint rounds activations. Saved again, used or not.
        input_scale: the global scales in that, float32 [matrices] on the weight's device.
        matrices: how many the weight stacks: one, or each expert's gate, up or down.
    """

    _version = 2  # of the state dict, which before had no input scales

    packed: Tensor
    weight: Tensor
    bias: nn.Parameter | None
    input_transform: Transform | None
    output_transform: Transform | None
    activations: str | None = None
    stored_activations: StoredActivations | None = None
    input_scale: Tensor | None = None
    matrices = 1

    def __init__(
        self, weight: QuantizedTensor, bias: Tensor | None, dtype: torch.dtype | None
    ) -> None:
        nn.Module.__init__(self)  # and not nn.Linear's, which would allocate a dense weight
        self.register_parameter("bias", _as_bias(bias, weight))
        self.register_buffer("packed", None, persistent=False)
        self.input_transform = self.output_transform = None
        self._hold(kernels.pack(weight), dtype or (torch.bfloat16 if bias is None else bias.dtype))

    def packed_weight(self) -> kernels.PackedWeight:
        held, data = self._held, self._buffers["packed"]
        # accelerate and torch.func swap buffers without telling their module.
        return held if held.data is data else kernels.PackedWeight(data, *held[1:])  # type: ignore[arg-type]

    @property
    def spec(self) -> Format:
        return get_format(self._held.format)

    def unpack(self) -> QuantizedTensor:
        """A copy of the weight that the module was built from, byte for byte."""
        return kernels.unpack(self.packed_weight())

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise RuntimeError(
                "an FP4 layer's weight cannot be set or tied: see fp4kit.dequantize_model"
            )
        if name == "activations":
            check_activations(value)
            if value and self.spec.code_bits != 4:
                raise ValueError(f"activations={value!r} needs FP4 weights, not {self.spec.name}")
            weight, device = self.packed_weight(), self.packed.device
            if value == "fp8" and device.type != "meta" and (why := fp8_obstacle(self.unpack())):
                warnings.warn(
                    f"fp4kit: a layer keeps 16-bit activations, because {why}", stacklevel=1
                )
                value = None
            if device.type == "cuda" and kernels.backend_for(device, value).name != weight.backend:
                self._hold(kernels.move(weight, device, value), self.weight.dtype)
        super().__setattr__(name, value)
        if name == "stored_activations":
            self._place_input_scale()

    def _place_input_scale(self) -> None:
        """Not a buffer, so that no cast can reach it."""
        scales = self.stored_activations and self.stored_activations.global_scales
        with torch.inference_mode(False):
            self.input_scale = (
                self.packed.new_tensor(scales, dtype=torch.float32) if scales else None
            )

    def _hold(self, weight: kernels.PackedWeight, dtype: torch.dtype) -> None:
        guard.install()
        self.packed, self._held = weight.data, weight
        shape = (weight.rows, weight.columns)
        self.__dict__["weight"] = WeightPlaceholder(shape, dtype, weight.data.device, self)
        # Left where it is if possible, because a CUDA graph may hold the address.
        if self.input_scale is None or self.input_scale.device != weight.data.device:
            self._place_input_scale()

    def _drop_packed_state(self) -> None:
        del self.packed, self.input_transform, self.output_transform
        for name in ("weight", "_held", "activations", "stored_activations", "input_scale"):
            self.__dict__.pop(name, None)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Behind .to(), .half() and the like: follow the device, but never cast the bytes."""
        weight = self.packed_weight()
        target = fn(weight.data.new_empty(0, dtype=self.weight.dtype))
        if weight.data.is_meta and not target.is_meta:
            fn(weight.data)  # raises, unless this is to_empty()
            weight = kernels.pack(
                zero_weight(weight.format, weight.rows, weight.columns, target.device),
                self.activations,
            )
        elif target.device != weight.data.device:
            weight = kernels.move(weight, target.device, self.activations)
        self._buffers["packed"] = None
        try:
            super()._apply(fn, recurse)
        finally:
            self._hold(weight, target.dtype)
        return self

    def __getstate__(self) -> dict[str, Any]:
        # The placeholder's device would not follow torch.load's map_location.
        return super().__getstate__() | {"weight": self.weight.dtype}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._hold(
            kernels.move(self.packed_weight(), self.packed.device, self.activations),
            state["weight"],
        )

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        weight = self.unpack()
        for field, key in self._state_keys(prefix).items():
            destination[key] = getattr(weight, field)
        if self.input_scale is not None:
            destination[prefix + _INPUT_SCALE] = self.input_scale.clone()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        keys, state_dict, input_scale = self._state_keys(prefix), dict(state_dict), None
        if "global_scale" in keys:
            for divisor, multiplier in _DIVISORS.items():
                if prefix + divisor in state_dict:
                    state_dict[prefix + multiplier] = 1 / state_dict.pop(prefix + divisor)
            input_scale = state_dict.pop(prefix + _INPUT_SCALE, None)
        missing = [key for key in keys.values() if key not in state_dict]
        missing_keys += missing
        try:
            if not missing:
                weight = quantized_tensor(**{field: state_dict[key] for field, key in keys.items()})
                self._load(weight, local_metadata.get("assign_to_params_buffers", False))
            elif len(missing) < len(keys):
                raise ValueError(f"it is only partly there, without {', '.join(missing)}")
        except ValueError as error:
            error_msgs.append(f"cannot load {prefix}weight: {error}")
        try:
            if input_scale is not None:
                self._load_input_scale(input_scale)
            elif (
                self.input_scale is not None and not missing and local_metadata.get("version") == 2
            ):
                self.stored_activations = None  # the module that was saved had none
        except ValueError as error:
            error_msgs.append(f"cannot load {prefix}{_INPUT_SCALE}: {error}")
        rest = {key: value for key, value in state_dict.items() if key not in keys.values()}
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _state_keys(self, prefix: str) -> dict[str, str]:
        fields = list(_STATE_NAMES)[: 3 if self.spec.has_global_scale else 2]
        return {field: prefix + _STATE_NAMES[field] for field in fields}

    def _load(self, weight: QuantizedTensor, assign: bool) -> None:
        if (weight.format, weight.shape) != (self.packed_weight().format, self.weight.shape):
            raise ValueError(
                f"found {weight.format} {list(weight.shape)}, "
                f"but the layer is {self.packed_weight().format} {list(self.weight.shape)}"
            )
        old = self.packed_weight()
        new = kernels.pack(
            weight if assign or old.data.is_meta else weight.to(old.data.device), self.activations
        )
        if not assign and new.backend == old.backend and not old.data.is_meta:
            # In place, as for any other layer: a CUDA graph may hold the address.
            with torch.inference_mode(old.data.is_inference()):
                new = new._replace(data=old.data.copy_(new.data))
        self._hold(new, self.weight.dtype)
        self.activations = self.activations  # the new weight may not suit FP8

    def _load_input_scale(self, scale: Tensor) -> None:
        """Zeros stand for scales that were never calibrated, so each token takes its own."""
        held = self.input_scale
        if scale.numel() != (count := self.matrices if held is None else len(held)):
            raise ValueError(f"found {scale.numel()} values, but the layer takes {count}")
        if scale.is_meta:
            return
        values = tuple(scale.float().flatten().tolist())
        if not any(values):
            self.stored_activations = None
            return
        if wrong := [value for value in values if not 0 < value < math.inf]:
            raise ValueError(f"it must be positive and finite, not {wrong[0]}")
        self.stored_activations = StoredActivations(values)
        if held is not None:  # in place, because a CUDA graph may hold the address
            self.input_scale = held.copy_(scale.detach().flatten())


def zero_weight(format: str, rows: int, columns: int, device: torch.device | str) -> FP4Tensor:
    """On the meta device, this builds a layer that takes no memory until it is loaded."""
    spec = get_format(format)
    codes = torch.zeros((rows, columns // 2), dtype=torch.uint8, device=device)
    scales = codes.new_zeros((rows, columns // spec.block_size))
    return FP4Tensor(codes, scales.view(spec.scale_dtype))


def _as_bias(bias: Tensor | None, weight: QuantizedTensor) -> nn.Parameter | None:
    if bias is None:
        return None
    if not isinstance(bias, Tensor) or not bias.is_floating_point():
        raise TypeError(f"the bias must be a float tensor or None, not {type(bias).__name__}")
    if bias.shape != weight.shape[:1]:
        raise ValueError(f"the bias must have shape [{weight.shape[0]}], not {list(bias.shape)}")
    if isinstance(bias, nn.Parameter) and bias.device == weight.device:
        return bias
    return nn.Parameter(bias.detach().to(weight.device), bias.requires_grad)
