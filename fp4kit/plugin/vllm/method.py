"""Our experts, behind vLLM's interface for them."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.utils import move_parameter, replace_parameter

from ...formats import MXFP4, NVFP4, Format
from ...kernels.cuda.kernel import MAX_EXPERTS
from .experts import PROJECTIONS, find_activation, run_experts, shuffle_experts
from .layer import DUMMY_DIVISOR

# Other subclasses of RoutedExperts run their weights in ways of their own.
_LAYERS = ("RoutedExperts", "TransformersRoutedExperts", "GptOssRoutedExperts")


class FP4KitExperts(FusedMoEMethodBase):  # type: ignore[misc]
    """vLLM's own method still makes the parameters, so that vLLM's loaders fill and split them."""

    format: Format
    has_biases = False
    topk_indices_dtype = torch.int64  # as our routing reads them

    def __init__(self, theirs: Any) -> None:
        super().__init__(theirs.moe)
        self._theirs, moe = theirs, theirs.moe
        settings = (moe.swiglu_limit, moe.swiglu_alpha, moe.swiglu_beta)
        self._activation = find_activation(moe.activation.value, *settings)
        self.gate = self._activation.gate if self._activation else None

    def obstacle(self, layer: Any) -> str | None:
        """Why the layer must stay with vLLM's own method, if it must."""
        moe, block = self.moe, self.format.block_size
        width = self._padded(moe.intermediate_size_per_partition)
        is_spread = moe.dp_size > 1 or moe.pcp_size > 1 or moe.is_sequence_parallel
        reasons = {
            f"--moe-backend asks for {moe.moe_backend}": moe.moe_backend != "auto",
            "expert parallelism is on": moe.use_ep or moe.moe_parallel_config.enable_eplb,
            "tokens are spread over ranks": is_spread,
            "LoRA is on": moe.is_lora_enabled,
            f"the model runs them as {type(layer).__name__}": type(layer).__name__ not in _LAYERS,
            "shared experts are fused in": layer.expert_map_manager.num_fused_shared_experts,
            "the routing weights apply to their input": layer.apply_router_weight_on_input,
            f"we lack their form of the activation {moe.activation.value}": not self._activation,
            "they have biases, but not gpt-oss's layout": moe.has_bias and not self.has_biases,
            f"there are more than {MAX_EXPERTS}": moe.num_experts > MAX_EXPERTS,
            f"a rank's {width} columns cut a block of {block}": width % block,
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    def maybe_roundup_sizes(self, hidden: int, intermediate: int, *_: Any) -> tuple[int, int]:
        return hidden, self._padded(intermediate)

    def create_weights(self, layer: Any, **sizes: Any) -> None:
        self._theirs.create_weights(layer, **sizes)

    def process_weights_after_loading(self, layer: Any) -> None:
        assert self._activation
        for name in PROJECTIONS:
            if hasattr(layer, f"{name}_weight_packed"):
                move_parameter(layer, f"{name}_weight_packed", f"{name}_weight")
        shuffle_experts(layer, self._multipliers(layer), self._activation, replace_parameter)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Only vLLM's own kernels read one."""

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any
    ) -> Tensor:
        assert self._activation
        return run_experts(layer, x, topk_ids, topk_weights, self._activation)

    def _padded(self, width: int) -> int:
        return width

    def _multipliers(self, layer: Any) -> dict[str, Tensor]:
        return {}


class FP4KitMxFp4Experts(FP4KitExperts):
    format = MXFP4


class FP4KitNvFp4Experts(FP4KitExperts):
    format = NVFP4

    def create_weights(self, layer: Any, **sizes: Any) -> None:
        super().create_weights(layer, **sizes)
        for name in PROJECTIONS:
            getattr(layer, f"{name}_weight_global_scale").dummy_weight_value = DUMMY_DIVISOR

    def _multipliers(self, layer: Any) -> dict[str, Tensor]:
        return {name: 1 / getattr(layer, f"{name}_weight_global_scale") for name in PROJECTIONS}


class FP4KitModelOptExperts(FP4KitExperts):
    """vLLM's loader looks for "ModelOpt" in this name."""

    format = NVFP4

    def uses_weight_scale_2_pattern(self) -> bool:
        return True

    def _multipliers(self, layer: Any) -> dict[str, Tensor]:
        return {name: getattr(layer, f"{name}_weight_scale_2").data for name in PROJECTIONS}


class FP4KitGptOssExperts(FP4KitMxFp4Experts):
    weight_dtype = "gpt_oss_mxfp4"  # which its loader reads
    has_biases = True

    def _padded(self, width: int) -> int:
        """Its loader deals out whole blocks, and the last rank's spare ones stay zero."""
        return width + -width % self.format.block_size


# By the name of the method that each replaces. A model's own subclass of one is left alone.
METHODS = {
    "CompressedTensorsW4A4Mxfp4MoEMethod": FP4KitMxFp4Experts,
    "CompressedTensorsW4A4Nvfp4MoEMethod": FP4KitNvFp4Experts,
    "ModelOptNvFp4FusedMoE": FP4KitModelOptExperts,
    "GptOssMxfp4MoEMethod": FP4KitGptOssExperts,
}
