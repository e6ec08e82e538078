"""The FP4 and FP8 number formats in plain torch: the reference for everything else."""

from .activations import round_activations
from .layouts import (
    from_aiter_codes,
    from_aiter_scales,
    from_blocked_scales,
    to_aiter_codes,
    to_aiter_scales,
    to_blocked_scales,
)
from .numbers import (
    BLOCK_FP8,
    FORMATS,
    FP8,
    FP8_FORMATS,
    MXFP4,
    MXFP8,
    NVFP4,
    RUN_ROWS,
    Format,
    fp4_format,
    get_format,
    target_format,
)
from .tensor import FP4Tensor, FP8Tensor, QuantizedTensor, quantized_tensor, row_chunks
from .w4a8 import FEWEST_FP8_TOKENS, fp8_obstacle, narrowed, round_to_fp8

__all__ = [
    "BLOCK_FP8",
    "FEWEST_FP8_TOKENS",
    "FORMATS",
    "FP8",
    "FP8_FORMATS",
    "MXFP4",
    "MXFP8",
    "NVFP4",
    "RUN_ROWS",
    "FP4Tensor",
    "FP8Tensor",
    "Format",
    "QuantizedTensor",
    "fp4_format",
    "fp8_obstacle",
    "from_aiter_codes",
    "from_aiter_scales",
    "from_blocked_scales",
    "get_format",
    "narrowed",
    "quantized_tensor",
    "round_activations",
    "round_to_fp8",
    "row_chunks",
    "target_format",
    "to_aiter_codes",
    "to_aiter_scales",
    "to_blocked_scales",
]
