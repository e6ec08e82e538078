"""Run Hugging Face models with FP4 weights, on kernels made for decode."""

from . import kernels
from .formats import FP4Tensor
from .plugin import (
    FP4Linear,
    MXFP4Linear,
    NVFP4GemvLinear,
    PatchReport,
    dequantize_model,
    load,
    patch_model,
)
from .quantize import quantize_tensor

__version__ = "0.1.0"

__all__ = [
    "FP4Linear",
    "FP4Tensor",
    "MXFP4Linear",
    "NVFP4GemvLinear",
    "PatchReport",
    "dequantize_model",
    "kernels",
    "load",
    "patch_model",
    "quantize_tensor",
]
