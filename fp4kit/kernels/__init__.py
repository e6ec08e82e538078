"""The operators. They know tensors, never models."""

from .backend import PackedWeight
from .linear import linear
from .packing import backend_for, move, pack, unpack

__all__ = ["PackedWeight", "backend_for", "linear", "move", "pack", "unpack"]
