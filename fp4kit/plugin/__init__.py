"""The layers, and their ways into a model."""

from .decode import optimize_decode
from .experts import FP4Experts
from .hub.load import load, load_tokenizer
from .hub.saving import make_savable
from .layers import FP4Linear, MXFP4Linear, NVFP4GemvLinear
from .patch import dequantize_model, patch_model
from .report import PatchReport

__all__ = [
    "FP4Experts",
    "FP4Linear",
    "MXFP4Linear",
    "NVFP4GemvLinear",
    "PatchReport",
    "dequantize_model",
    "load",
    "load_tokenizer",
    "make_savable",
    "optimize_decode",
    "patch_model",
]
