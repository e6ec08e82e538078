"""Linear layers over packed FP4 weights."""

import warnings
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

from ... import kernels
from ...formats import QuantizedTensor
from ...kernels.linear import fp8_linear, rounded_linear
from ...quantize import quantize_tensor
from . import hooks
from .packed import PackedModule, check_activations
from .transform import fold_transforms
from .transposed import TransposedLinear


class FP4Linear(PackedModule, nn.Linear):  # type: ignore[misc]
    """y = x @ weight.T + bias, with one packed copy of the weight, shuffled for its device.

    The input's dtype decides the arithmetic and the result's dtype.

    Args:
        weight: in the subclass's format.
        bias: [N]. A Parameter on the weight's device is kept as it is.
        activations: "fp4" rounds the input to the weight's format too (W4A4), and "fp8" to
            E4M3 where that is faster (W4A8).
        dtype: what `layer.weight.dtype` reports: by default the bias's, or else bfloat16.
    """

    format: ClassVar[str]
    was_conv1d = False  # so that dequantize_model can make it one again

    def __init__(
        self,
        weight: QuantizedTensor,
        bias: Tensor | None = None,
        activations: str | None = None,
        *,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_activations(activations)
        if not isinstance(weight, QuantizedTensor):
            raise TypeError(
                f"the weight must be an FP4Tensor, not {type(weight).__name__}: "
                "see fp4kit.quantize_tensor, or from_linear"
            )
        if weight.format != getattr(self, "format", None):
            raise ValueError(
                f"{type(self).__name__} cannot hold an {weight.format} weight: "
                f"use {LAYERS[weight.format].__name__}"
            )
        if weight.global_scale is not None and weight.global_scale.ndim:
            raise ValueError("a layer's weight must have one global scale, not one for each row")
        kernels.backend_for(weight.device).check_size(*weight.shape)
        super().__init__(weight, bias, dtype)
        self.out_features, self.in_features = weight.shape
        self.activations = activations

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
        if self.input_transform is not None:
            input = self.input_transform(input)
        if self.activations is None:
            y = kernels.linear(input, self.packed_weight(), self._parameters["bias"])
        elif self.activations == "fp8":
            y = fp8_linear(input, self.packed_weight(), self.bias)
        else:
            y = rounded_linear(input, self.packed_weight(), self.bias, self.input_scale)
        return y if self.output_transform is None else self.output_transform(y)

    def unpack(self) -> QuantizedTensor:
        return super().unpack().with_one_global_scale()

    def dense_weight(self) -> Tensor:
        """A decoded copy of the weight, with any transforms folded into it."""
        self.check_whole()
        matrix = self.unpack().dequantize(self.weight.dtype)
        return fold_transforms(matrix, self.input_transform, self.output_transform).contiguous()

    def check_whole(self) -> None:
        if self.weight.shape != (self.out_features, self.in_features):
            raise NotImplementedError(
                "this FP4 layer is split over several ranks, so none can read or train its whole "
                "weight. Load the model without tp_plan."
            )

    def become_dense(self, weight: Tensor) -> None:
        """Turns this very module into an nn.Linear with that weight, which FP4 would round."""
        self.check_whole()
        if weight.shape != self.weight.shape:
            raise ValueError(
                f"the weight must have shape {list(self.weight.shape)}, not {list(weight.shape)}"
            )
        warnings.warn(
            "fp4kit: an FP4 layer's weight was given new values or a gradient, as by PiSSA, OLoRA "
            "or a merge. Such layers are dense from now on, with a dense layer's memory and speed.",
            stacklevel=1,
        )
        parameter = nn.Parameter(weight.to(self.weight.device).detach(), requires_grad=False)
        if self.bias is not None and self.output_transform is not None:
            self.bias.data = self.output_transform(self.bias.data)
        self._drop_packed_state()
        self.__class__ = TransposedLinear if self.was_conv1d else nn.Linear  # type: ignore[assignment]
        self.weight = parameter
        hooks.move_device_hook(self, self)  # it wraps the old class's forward

    def extra_repr(self) -> str:
        return super().extra_repr() + f", activations={self.activations}" * bool(self.activations)

    def reset_parameters(self) -> None:
        raise RuntimeError("an FP4 layer cannot be reinitialized: see fp4kit.dequantize_model")


class MXFP4Linear(FP4Linear):
    """A linear layer in MXFP4: blocks of 32 under a power of two. See FP4Linear."""

    format = "mxfp4"


class NVFP4GemvLinear(FP4Linear):
    """A linear layer in NVFP4: blocks of 16 under an E4M3 and a global scale. See FP4Linear."""

    format = "nvfp4"


NVFP4Linear = NVFP4GemvLinear


class FP8Linear(FP4Linear):
    """The packed twin of an FP8 layer. Models hold a module that passes for dense instead."""

    format = "fp8"


class MXFP8Linear(FP8Linear):
    format = "mxfp8"


class BlockFP8Linear(FP8Linear):
    format = "block-fp8"


LAYERS: dict[str, type[FP4Linear]] = {
    cls.format: cls
    for cls in (MXFP4Linear, NVFP4GemvLinear, FP8Linear, MXFP8Linear, BlockFP8Linear)
}
