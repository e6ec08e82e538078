"""What fp4kit knows of a family of models."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ...runtime.ops import Op
from .reader import Ends, Reader


class Family(NamedTuple):
    """Loading, patching and calibration need none of this.

    Attributes:
        layer: the ops of one decoder layer.
        rotates: whether a rotation can be fused into its weights. It then has RMS norms and
            Llama's names, and only linear layers read and write its residual stream.
        norm_offset: what its norms add to their weights.
        ends: what happens before the first layer and after the head.
        in_vllm: whether its classes in vLLM have been compared with its file.
    """

    layer: Callable[[Reader, Any], list[Op]]
    rotates: bool = False
    norm_offset: float = 0.0
    ends: Callable[[Reader], Ends] = lambda _: Ends()
    in_vllm: bool = False
