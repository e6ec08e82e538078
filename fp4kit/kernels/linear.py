"""y = x @ weight.T + bias, as a torch operator with a short route for eager calls."""

from typing import Any

import torch
from torch import Tensor

from .backend import Mode, PackedWeight
from .dispatch import multiply, usable, weight_operator

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def linear(x: Tensor, weight: PackedWeight, bias: Tensor | None = None) -> Tensor:
    """Like `torch.nn.functional.linear`. The result has x's dtype, or autocast's."""
    x, bias = checked_operands(x, weight, bias)
    if needs_operator(x, bias):
        return _linear_operator(x, bias, *weight)
    return _run(x, weight, bias)


def rounded_linear(
    x: Tensor, weight: PackedWeight, bias: Tensor | None = None, input_scale: Tensor | None = None
) -> Tensor:
    """W4A4: `linear` of x rounded to the weight's format. Gradients pass the rounding unchanged.

    Args:
        input_scale: NVFP4's global scale for x, float32 [1]. By default each token's own.
    """
    x, bias = checked_operands(x, weight, bias)
    input_scale = checked_input_scale(input_scale, x, 1)
    if needs_operator(x, bias):
        return _rounded_operator(x, bias, input_scale, *weight)
    return _run(x, weight, bias, Mode("fp4", input_scale))


def fp8_linear(x: Tensor, weight: PackedWeight, bias: Tensor | None = None) -> Tensor:
    """W4A8 where that is faster than `linear`, for a weight without an `fp8_obstacle`."""
    x, bias = checked_operands(x, weight, bias)
    if needs_operator(x, bias):
        return _fp8_operator(x, bias, *weight)
    return _run(x, weight, bias, Mode("fp8"))


def checked_input_scale(scale: Tensor | None, x: Tensor, count: int) -> Tensor | None:
    if scale is None:
        return None
    if scale.dtype != torch.float32 or scale.numel() != count:
        raise ValueError(
            f"the input scale must be float32 [{count}], not {scale.dtype} {list(scale.shape)}"
        )
    return scale.to(x.device).reshape(count)


def checked_operands(
    x: Tensor, weight: PackedWeight, bias: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Refuses what does not fit the weight, and settles on one dtype."""
    if x.dtype not in _DTYPES:
        raise TypeError(f"the input must be bfloat16, float16, float32 or float64, not {x.dtype}")
    shape, device = x.shape, x.device
    if not shape or shape[-1] != weight.columns:
        raise ValueError(f"the input's last size must be {weight.columns}, not {list(shape)}")
    if device != weight.data.device:
        raise RuntimeError(f"the input is on {device}, but the weight on {weight.data.device}")
    if torch._C._is_any_autocast_enabled():
        x = _autocast(x)
    if bias is None:
        return x, None
    if bias.shape != (weight.rows,) or bias.device != device:
        raise ValueError(
            f"the bias must be [{weight.rows}] on {device}, not {list(bias.shape)} on {bias.device}"
        )
    return x, (bias if bias.dtype == x.dtype else bias.to(x.dtype)).contiguous()


def _autocast(x: Tensor) -> Tensor:
    kind = x.device.type
    if kind == "meta" or x.dtype == torch.float64 or not torch.is_autocast_enabled(kind):
        return x
    return x.to(torch.get_autocast_dtype(kind))


def needs_operator(x: Tensor, bias: Tensor | None) -> bool:
    """Whether autograd, a compiler or a tracer must see the call. That costs much host time."""
    return bool(
        torch.compiler.is_compiling()
        or type(x) is not Tensor
        or x.is_meta
        or (
            torch.is_grad_enabled()
            and (x.requires_grad or (bias is not None and bias.requires_grad))
        )
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
    )


def _run(x: Tensor, weight: PackedWeight, bias: Tensor | None, mode: Mode | None = None) -> Tensor:
    if x.numel() == 0:
        return x.new_empty((*x.shape[:-1], weight.rows))
    if mode is not None:
        return multiply(x, weight, bias, mode)
    backend, weight = usable(weight)
    return backend.linear(x, weight, bias)


@weight_operator("linear", "Tensor x, Tensor? bias")
def _linear_operator(x: Tensor, bias: Tensor | None, *weight: Any) -> Tensor:
    return _operate(x, bias, weight, None)


@weight_operator("fp8_linear", "Tensor x, Tensor? bias")
def _fp8_operator(x: Tensor, bias: Tensor | None, *weight: Any) -> Tensor:
    return _operate(x, bias, weight, Mode("fp8"))


@weight_operator("rounded_linear", "Tensor x, Tensor? bias, Tensor? input_scale")
def _rounded_operator(x: Tensor, bias: Tensor | None, scale: Tensor | None, *weight: Any) -> Tensor:
    return _operate(x, bias, weight, Mode("fp4", scale))


def _operate(x: Tensor, bias: Tensor | None, weight: tuple[Any, ...], mode: Mode | None) -> Tensor:
    return _own(_run(x, PackedWeight(*weight), None if bias is None else bias.contiguous(), mode))


@weight_operator("linear_input_gradient", "Tensor gradient")
def _input_gradient_operator(gradient: Tensor, *fields: Any) -> Tensor:
    backend, weight = usable(PackedWeight(*fields))
    flat = backend.input_gradient(gradient.reshape(-1, weight.rows), weight, None)
    return _own(flat.view(*gradient.shape[:-1], weight.columns))


def _own(result: Tensor) -> Tensor:
    """Autograd forbids changing an operator's result in place, as AdaLoRA does, if it is a view."""
    return result.detach()


def _fake_result(x: Tensor, *operands: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], _weight_among(operands).rows))


def _weight_among(operands: tuple[Any, ...]) -> PackedWeight:
    return PackedWeight(*operands[-len(PackedWeight._fields) :])


@_input_gradient_operator.register_fake
def _(gradient: Tensor, *weight: Any) -> Tensor:
    return gradient.new_empty((*gradient.shape[:-1], PackedWeight(*weight).columns))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    data, *ctx.description = _weight_among(inputs)
    ctx.constants = len(inputs) - 2
    ctx.save_for_backward(data)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    for_x = for_bias = None
    if ctx.needs_input_grad[0]:
        for_x = _input_gradient_operator(gradient, *ctx.saved_tensors, *ctx.description)
    if ctx.needs_input_grad[1]:
        for_bias = gradient.reshape(-1, gradient.shape[-1]).sum(0)
    return for_x, for_bias, *[None] * ctx.constants


def _backward_of_gradient(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    for_gradient = _linear_operator(gradient, None, *ctx.saved_tensors, *ctx.description)
    return for_gradient, *[None] * len(PackedWeight._fields)


_input_gradient_operator.register_autograd(_backward_of_gradient, setup_context=_remember)
for _operator in (_linear_operator, _fp8_operator, _rounded_operator):
    _operator.register_fake(_fake_result)
    _operator.register_autograd(_backward, setup_context=_remember)
