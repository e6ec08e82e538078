"""The FP4 number formats in plain torch: the reference for everything else."""

from .numbers import FORMATS, MXFP4, NVFP4, Format, get_format
from .tensor import FP4Tensor, row_chunks

__all__ = ["FORMATS", "MXFP4", "NVFP4", "FP4Tensor", "Format", "get_format", "row_chunks"]
