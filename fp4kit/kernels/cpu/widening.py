"""Dense 16-bit products in float32, on a CPU that has no instructions for them.

torch's own way there takes several times as long. It too sums in float32 and rounds once.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .backend import multiplies_bfloat16_natively

FEWEST_TOKENS = 16  # that repay the widening of a weight
_TILE_WEIGHTS = 1 << 20  # widened at a time, so that a head needs no copy of twice its size
_NARROW = (torch.bfloat16, torch.float16)


def widened_products(
    device: torch.device, dtype: torch.dtype
) -> contextlib.AbstractContextManager[object]:
    """For the forward of a dense model. It does nothing where torch is fast already."""
    is_slow = device.type == "cpu" and dtype in _NARROW and not multiplies_bfloat16_natively()
    return _Widened() if is_slow else contextlib.nullcontext()


class _Widened(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        if function is nn.functional.linear and not options and _gains(*arguments):
            return _linear(*arguments)
        if function is torch.addmm and not options and len(arguments) == 3:  # GPT-2's Conv1D
            bias, x, transposed = arguments
            if _gains(x, transposed.t(), bias):
                return _linear(x, transposed.t(), bias)
        return function(*arguments, **options or {})


def _gains(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    """Subclasses are left to their own rules, and odd operands to torch."""
    operands = (x, weight) if bias is None else (x, weight, bias)
    return (
        x.dtype in _NARROW
        and all(type(each) in (Tensor, nn.Parameter) for each in operands)
        and all(each.is_cpu and each.dtype == x.dtype for each in operands)
        and x.shape[:-1].numel() >= FEWEST_TOKENS
        and weight.ndim == 2
        and weight.numel() > 0
        and (bias is None or bias.shape == weight.shape[:1])
    )


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    wide, height, parts = x.float(), max(64, _TILE_WEIGHTS // x.shape[-1]), []
    for index, tile in enumerate(weight.split(height)):
        shift = None if bias is None else bias[index * height :][:height].float()
        parts.append(nn.functional.linear(wide, tile.float(), shift).to(x.dtype))
    return torch.cat(parts, -1)
