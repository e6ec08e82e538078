"""The layers, and their ways into a model."""

from .layers import FP4Linear, MXFP4Linear, NVFP4GemvLinear
from .load import load
from .patch import dequantize_model, patch_model
from .report import PatchReport

__all__ = [
    "FP4Linear",
    "MXFP4Linear",
    "NVFP4GemvLinear",
    "PatchReport",
    "dequantize_model",
    "load",
    "patch_model",
]
