"""The operators. They know tensors, never models."""

from .backend import Gate, PackedWeight
from .experts import combine, grouped_linear, route
from .linear import linear
from .orthogonal import random_orthogonal
from .packing import backend_for, move, pack, slowness, unpack

__all__ = [
    "Gate",
    "PackedWeight",
    "backend_for",
    "combine",
    "grouped_linear",
    "linear",
    "move",
    "pack",
    "random_orthogonal",
    "route",
    "slowness",
    "unpack",
]
