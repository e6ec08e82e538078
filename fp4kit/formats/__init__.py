"""The FP4 number formats in plain torch: the reference for everything else."""

from .activations import round_activations
from .layouts import (
    from_aiter_codes,
    from_aiter_scales,
    from_blocked_scales,
    to_aiter_codes,
    to_aiter_scales,
    to_blocked_scales,
)
from .numbers import FORMATS, MXFP4, NVFP4, Format, get_format
from .tensor import FP4Tensor, row_chunks

__all__ = [
    "FORMATS",
    "MXFP4",
    "NVFP4",
    "FP4Tensor",
    "Format",
    "from_aiter_codes",
    "from_aiter_scales",
    "from_blocked_scales",
    "get_format",
    "round_activations",
    "row_chunks",
    "to_aiter_codes",
    "to_aiter_scales",
    "to_blocked_scales",
]
