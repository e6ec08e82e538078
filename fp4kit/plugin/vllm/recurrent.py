"""The gated delta rule on vLLM's state, by vLLM's kernels."""

from typing import Any

import torch
from torch import Tensor
from vllm.utils.torch_utils import _encode_layer_name

from ...runtime.ops import Flow, Op


class RecurInEngine(Op):
    """From x = the results of `in_proj_qkvz` and `in_proj_ba` to x = the input of `out_proj`.

    vLLM's operator finds the batch in its forward context, and ends a piece of a piecewise graph.
    """

    def __init__(self, mixer: Any) -> None:
        self._mixer, self._heads = mixer, mixer.num_v_heads // mixer.tp_size
        values = self._heads * mixer.head_v_dim
        self._widths = [mixer.conv_dim // mixer.tp_size, values, self._heads, self._heads]

    def launch(self, flow: Flow) -> None:
        # Its package imports the whole model, with its image processors.
        from vllm.models.qwen3_5.common.fused_gdn_gated_norm import fused_gdn_gated_rms_norm

        y, gates = self._scan(torch.ops.vllm.qwen_gdn_attention_core, flow.x)
        norm, flow.x = self._mixer.norm, y.flatten(1)
        settings = (norm.eps, *y.shape[1:], norm.norm_before_gate, norm.activation)
        fused_gdn_gated_rms_norm(flow.x, gates, norm.weight, flow.x, *settings)

    def reference(self, flow: Flow) -> None:
        y, gates = self._scan(torch.ops.vllm.cpu_gdn_attention_core, flow.x)
        flow.x = self._mixer.norm(y, gates.view(y.shape)).flatten(1)

    def _scan(self, operator: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        """[tokens, value heads, size], with anything in the rows of padding, and the gates."""
        qkv, gates, strengths, steps = x.split(self._widths, 1)
        y = x.new_empty(len(x), self._heads, self._mixer.head_v_dim)
        operator(qkv, strengths, steps, y, _encode_layer_name(self._mixer.prefix))
        return y, gates
