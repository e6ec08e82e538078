"""Batched QR, and the random rotations that come of it."""

from .orthogonal import random_orthogonal
from .qr import geqrf, qr

__all__ = ["geqrf", "qr", "random_orthogonal"]
