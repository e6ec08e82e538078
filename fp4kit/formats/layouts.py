"""The byte orders that vendors' FP4 kernels read, from and to the standard row-major one.

Each function pads with zeros where its layout needs whole tiles, and keeps the dtype. The inverses
take the true shape, and accept their bytes in any shape.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class _Layout(NamedTuple):
    """A row index and a column index are cut into digits, which are then put in another order."""

    row_digits: tuple[int, ...]  # their sizes, after the leading one
    column_digits: tuple[int, ...]
    order: tuple[int, ...]
    tile: tuple[int, int]  # rows and columns are padded to multiples of these

    def padded(self, rows: int, columns: int) -> tuple[int, int]:
        return rows + -rows % self.tile[0], columns + -columns % self.tile[1]

    def places(self, matrix: Tensor) -> Tensor:
        """A view of a padded matrix, whose elements come in the layout's order."""
        digits = matrix.unflatten(1, (-1, *self.column_digits)).unflatten(0, (-1, *self.row_digits))
        return digits.permute(self.order)

    def shuffle(self, matrix: Tensor) -> Tensor:
        if matrix.ndim != 2 or matrix.numel() == 0:
            raise ValueError(f"expected a non-empty matrix, not {list(matrix.shape)}")
        source, (rows, columns) = _as_bytes(matrix), matrix.shape
        whole = source.new_zeros(self.padded(rows, columns))
        whole[:rows, :columns] = source
        return self.places(whole).reshape(whole.shape).view(matrix.dtype)

    def unshuffle(self, shuffled: Tensor, rows: int, columns: int) -> Tensor:
        source = _as_bytes(shuffled)
        whole = source.new_empty(self.padded(rows, columns))
        if source.numel() != whole.numel():
            raise ValueError(
                f"[{rows}, {columns}] takes {whole.numel()} bytes in this layout, "
                f"not {source.numel()}"
            )
        places = self.places(whole)
        places.copy_(source.reshape(places.shape))
        return whole[:rows, :columns].contiguous().view(shuffled.dtype)


_AITER_CODES = _Layout((16,), (16,), (0, 2, 1, 3), (16, 16))
_AITER_SCALES = _Layout((2, 16), (2, 4), (0, 3, 5, 2, 4, 1), (256, 8))
_BLOCKED_SCALES = _Layout((4, 32), (4,), (0, 3, 2, 1, 4), (128, 4))


def to_aiter_codes(codes: Tensor) -> Tensor:
    """[N, K/2] in tiles of 16 rows by 16 bytes, as AITER's MXFP4 GEMM reads a weight."""
    return _AITER_CODES.shuffle(codes)


def from_aiter_codes(shuffled: Tensor, shape: tuple[int, int]) -> Tensor:
    """`shape` is (N, K/2)."""
    return _AITER_CODES.unshuffle(shuffled, *shape)


def to_aiter_scales(scales: Tensor) -> Tensor:
    """[N, K/32] in AITER's tiles of 32 by 8, with the rows padded to 256."""
    return _AITER_SCALES.shuffle(scales)


def from_aiter_scales(shuffled: Tensor, shape: tuple[int, int]) -> Tensor:
    """`shape` is (N, K/32)."""
    return _AITER_SCALES.unshuffle(shuffled, *shape)


def to_blocked_scales(scales: Tensor) -> Tensor:
    """[N, blocks] in tiles of 128 by 4, flat, as Blackwell's `torch._scaled_mm` reads them."""
    return _BLOCKED_SCALES.shuffle(scales).flatten()


def from_blocked_scales(shuffled: Tensor, shape: tuple[int, int]) -> Tensor:
    """`shape` is (N, blocks)."""
    return _BLOCKED_SCALES.unshuffle(shuffled, *shape)


def _as_bytes(tensor: Tensor) -> Tensor:
    if tensor.element_size() != 1:
        raise TypeError(f"codes and scales take one byte each, unlike {tensor.dtype}")
    return tensor.view(torch.uint8)
