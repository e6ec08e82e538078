"""Our kernels, behind vLLM's interface for them."""

from typing import Any

from torch import Tensor
from vllm.model_executor.kernels.linear import MxFp4LinearKernel, NvFp4LinearKernel
from vllm.model_executor.utils import replace_parameter

from .layer import multiply, shuffle, shuffle_fp8


class _Kernel:
    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, None]:
        return True, None  # some back end runs anywhere, and a slow one warns

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, None]:
        return True, None

    @classmethod
    def executed_activation_key(cls, activation_quant_key: Any) -> None:
        """Activations stay as they are."""

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return multiply(layer, x, bias)


class FP4KitFp8LinearKernel(_Kernel):
    """It takes the weight as it was loaded, where vLLM's get it transposed or rounded anew."""

    def process_weights_after_loading(self, layer: Any) -> None:
        shuffle_fp8(layer, replace_parameter)


class FP4KitMxFp4LinearKernel(_Kernel, MxFp4LinearKernel):  # type: ignore[misc]
    def process_weights_after_loading(self, layer: Any) -> None:
        shuffle(layer, None, replace_parameter)


class FP4KitNvFp4LinearKernel(_Kernel, NvFp4LinearKernel):  # type: ignore[misc]
    """vLLM offers one global scale for a merged layer. This keeps each part's own."""

    divisors: Tensor | None = None  # compressed-tensors', as they were loaded

    def process_weights_after_loading(self, layer: Any) -> None:
        multipliers = layer.weight_scale_2.data if self.divisors is None else 1 / self.divisors
        shuffle(layer, multipliers, replace_parameter)
