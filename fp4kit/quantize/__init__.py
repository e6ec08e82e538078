"""Dense weights to FP4."""

from .tensor import global_scale_for, largest_magnitude, quantize_tensor

__all__ = ["global_scale_for", "largest_magnitude", "quantize_tensor"]
