"""The operators. They know tensors, never models."""

from .backend import Gate, PackedWeight
from .experts import combine, grouped_linear, route
from .gemv import nvfp4_gemv
from .householder import geqrf, qr, random_orthogonal
from .linear import linear
from .packing import backend_for, move, pack, slowness, unpack

__all__ = [
    "Gate",
    "PackedWeight",
    "backend_for",
    "combine",
    "geqrf",
    "grouped_linear",
    "linear",
    "move",
    "nvfp4_gemv",
    "pack",
    "qr",
    "random_orthogonal",
    "route",
    "slowness",
    "unpack",
]
