"""Linear layers over packed FP4 weights."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from .. import kernels
from ..formats import FP4Tensor, get_format
from ..quantize import quantize_tensor
from .placeholder import WeightPlaceholder

# The standard names for an FP4Tensor's fields. `weight_scale_2` multiplies.
_STATE_NAMES = {
    "codes": "weight_packed",
    "scales": "weight_scale",
    "global_scale": "weight_scale_2",
}


def check_activations(activations: str | None) -> None:
    if activations == "fp4":
        raise NotImplementedError("activations='fp4' is not supported yet: leave it None")
    if activations is not None:
        raise ValueError(f"activations must be None or 'fp4', not {activations!r}")


class FP4Linear(nn.Linear):
    """y = x @ weight.T + bias, with one packed copy of the weight, shuffled for its device.

    The input's dtype decides the arithmetic and the result's dtype. `state_dict` holds the
    standard, unshuffled bytes.

    Args:
        weight: in the subclass's format.
        bias: [N]. A Parameter on the weight's device is kept as it is.
        dtype: what `layer.weight.dtype` reports: by default the bias's, or else bfloat16.
    """

    format: ClassVar[str]
    packed: Tensor
    was_conv1d = False  # so that dequantize_model can make it one again

    def __init__(
        self,
        weight: FP4Tensor,
        bias: Tensor | None = None,
        activations: str | None = None,
        *,
        dtype: torch.dtype | None = None,
    ) -> None:
        nn.Module.__init__(self)  # nn.Linear's would allocate a dense weight
        check_activations(activations)
        if not isinstance(weight, FP4Tensor):
            raise TypeError(
                f"the weight must be an FP4Tensor, not {type(weight).__name__}: "
                "see fp4kit.quantize_tensor, or from_linear"
            )
        if weight.format != getattr(self, "format", None):
            raise ValueError(
                f"{type(self).__name__} cannot hold an {weight.format} weight: "
                f"use {LAYERS[weight.format].__name__}"
            )
        self.out_features, self.in_features = weight.shape
        self.activations = activations
        self.register_parameter("bias", _as_bias(bias, weight))
        self.register_buffer("packed", None, persistent=False)
        self._hold(kernels.pack(weight), dtype or (torch.bfloat16 if bias is None else bias.dtype))

    @classmethod
    def from_linear(
        cls, linear: nn.Linear, activations: str | None = None, *, method: str = "search"
    ) -> Self:
        """Quantize a dense layer, which is left as it is."""
        if isinstance(linear, FP4Linear) or not isinstance(linear, nn.Linear):
            raise TypeError(f"from_linear takes a dense nn.Linear, not {type(linear).__name__}")
        weight = quantize_tensor(linear.weight, cls.format, method)
        bias = None if linear.bias is None else linear.bias.detach().clone()
        return cls(weight, bias, activations, dtype=linear.weight.dtype).train(linear.training)

    def forward(self, input: Tensor) -> Tensor:
        return kernels.linear(input, self.packed_weight(), self.bias)

    def packed_weight(self) -> kernels.PackedWeight:
        return kernels.PackedWeight(self.packed, *self._description)

    def unpack(self) -> FP4Tensor:
        """A copy of the weight that the layer was built from, byte for byte."""
        return kernels.unpack(self.packed_weight())

    def reset_parameters(self) -> None:
        raise RuntimeError("an FP4 layer cannot be reinitialized: see fp4kit.dequantize_model")

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise RuntimeError(
                "an FP4 layer's weight cannot be set or tied: see fp4kit.dequantize_model"
            )
        super().__setattr__(name, value)

    def _hold(self, weight: kernels.PackedWeight, dtype: torch.dtype) -> None:
        self.packed, self._description = weight.data, weight[1:]
        shape = (weight.rows, weight.columns)
        self.__dict__["weight"] = WeightPlaceholder(shape, dtype, weight.data.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Behind .to(), .half() and the like: follow the device, but never cast the bytes."""
        weight = self.packed_weight()
        target = fn(weight.data.new_empty(0, dtype=self.weight.dtype))
        if weight.data.is_meta and not target.is_meta:
            fn(weight.data)  # raises, unless this is to_empty()
            weight = kernels.pack(
                zero_weight(self.format, weight.rows, weight.columns, target.device)
            )
        elif target.device != weight.data.device:
            weight = kernels.move(weight, target.device)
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
        self._hold(kernels.move(self.packed_weight(), self.packed.device), state["weight"])

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        weight = self.unpack()
        for field, key in self._state_keys(prefix).items():
            destination[key] = getattr(weight, field)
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
        keys = self._state_keys(prefix)
        missing = [key for key in keys.values() if key not in state_dict]
        missing_keys += missing
        try:
            if not missing:
                weight = FP4Tensor(**{field: state_dict[key] for field, key in keys.items()})
                self._load(weight, local_metadata.get("assign_to_params_buffers", False))
            elif len(missing) < len(keys):
                raise ValueError(f"it is only partly there, without {', '.join(missing)}")
        except ValueError as error:
            error_msgs.append(f"cannot load {prefix}weight: {error}")
        rest = {key: value for key, value in state_dict.items() if key not in keys.values()}
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _state_keys(self, prefix: str) -> dict[str, str]:
        fields = list(_STATE_NAMES)[: 3 if self.format == "nvfp4" else 2]
        return {field: prefix + _STATE_NAMES[field] for field in fields}

    def _load(self, weight: FP4Tensor, assign: bool) -> None:
        if (weight.format, weight.shape) != (self.format, self.weight.shape):
            raise ValueError(
                f"found {weight.format} {list(weight.shape)}, "
                f"but the layer is {self.format} {list(self.weight.shape)}"
            )
        old = self.packed_weight()
        new = kernels.pack(weight if assign or old.data.is_meta else weight.to(old.data.device))
        if not assign and new.backend == old.backend and not old.data.is_meta:
            # In place, as for any other layer: a CUDA graph may hold the address.
            with torch.inference_mode(old.data.is_inference()):
                new = new._replace(data=old.data.copy_(new.data))
        self._hold(new, self.weight.dtype)


class MXFP4Linear(FP4Linear):
    """A linear layer in MXFP4: blocks of 32 under a power of two. See FP4Linear."""

    format = "mxfp4"


class NVFP4GemvLinear(FP4Linear):
    """A linear layer in NVFP4: blocks of 16 under an E4M3 and a global scale. See FP4Linear."""

    format = "nvfp4"


LAYERS: dict[str, type[FP4Linear]] = {cls.format: cls for cls in (MXFP4Linear, NVFP4GemvLinear)}


def zero_weight(format: str, rows: int, columns: int, device: torch.device | str) -> FP4Tensor:
    """On the meta device, this builds a layer that takes no memory until it is loaded."""
    spec = get_format(format)
    codes = torch.zeros((rows, columns // 2), dtype=torch.uint8, device=device)
    scales = codes.new_zeros((rows, columns // spec.block_size))
    return FP4Tensor(codes, scales.view(spec.scale_dtype))


def _as_bias(bias: Tensor | None, weight: FP4Tensor) -> nn.Parameter | None:
    if bias is None:
        return None
    if not isinstance(bias, Tensor) or not bias.is_floating_point():
        raise TypeError(f"the bias must be a float tensor or None, not {type(bias).__name__}")
    if bias.shape != weight.shape[:1]:
        raise ValueError(f"the bias must have shape [{weight.shape[0]}], not {list(bias.shape)}")
    if isinstance(bias, nn.Parameter) and bias.device == weight.device:
        return bias
    return nn.Parameter(bias.detach().to(weight.device), bias.requires_grad)
