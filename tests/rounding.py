"""Activation rounding in NumPy, by table look-up, sharing no code with the package."""

import numpy as np
import torch
from reference import BLOCK, minifloat

E2M1, E4M3 = minifloat(np.arange(8), 2, 1), minifloat(np.arange(127), 4, 3)


def nearest(values, table):
    """Of two equally near entries, the one whose index, which is its code, is even."""
    size = np.minimum(np.abs(values.astype(np.float64)), table[-1])
    above = np.searchsorted(table, size)
    below = np.maximum(above - 1, 0)
    up, down = table[above] - size, size - table[below]
    index = np.where((up < down) | ((up == down) & (above % 2 == 0)), above, below)
    return np.copysign(table[index], values) + 0.0


def rounded(x, format, global_scale=None):
    """Values and multipliers, in float64."""
    blocks = x.detach().float().cpu().numpy().reshape(*x.shape[:-1], -1, BLOCK[format])
    largest = np.abs(blocks).max(-1, keepdims=True)
    multiplier = np.ones((*x.shape[:-1], 1, 1), np.float32)
    if format == "mxfp4":
        mantissa, exponent = np.frexp(largest.astype(np.float64))  # a mantissa from 0.5 to 1
        scales = 2.0 ** np.clip(exponent - 3 + (mantissa >= 0.875), -127, 127)
        codes = nearest(blocks / scales, E2M1)
    else:
        own = largest.max(-2, keepdims=True) / np.float32(448 * 6)
        multiplier *= (
            np.where(own > 0, own, 1) if global_scale is None else np.float32(global_scale)
        )
        scales = nearest(largest / np.float32(6) / multiplier, E4M3).astype(np.float32)
        codes = nearest(blocks / np.where(scales > 0, scales * multiplier, np.float32(1)), E2M1)
    values = torch.from_numpy((codes * scales).reshape(x.shape))
    return values, torch.from_numpy(multiplier[..., 0]).double()


def as_rounded(x, format, global_scale=None):
    return torch.mul(*rounded(x, format, global_scale))
