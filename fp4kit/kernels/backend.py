"""What a back end provides, and the exact products that any of them can fall back on."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from ..formats import FP4Tensor, row_chunks


class PackedWeight(NamedTuple):
    """A weight in its back end's layout. The fields are plain, for operators to take."""

    data: Tensor  # flat uint8, scales included, so that casting a model cannot touch them
    backend: str
    format: str
    rows: int
    columns: int
    fits_float16: bool = True  # whether the fast kernels can serve float16 activations


class Backend(ABC):
    name: str

    @abstractmethod
    def obstacle(self, device: torch.device) -> str | None:
        """Why it cannot run on this device, if it cannot."""

    @abstractmethod
    def pack(self, weight: FP4Tensor) -> PackedWeight: ...

    @abstractmethod
    def unpack(self, weight: PackedWeight) -> FP4Tensor:
        """Standard bytes that share no memory with `weight`, on whichever device that is."""

    @abstractmethod
    def dense_rows(self, weight: PackedWeight, rows: slice, dtype: torch.dtype) -> Tensor:
        """Some rows, from a multiple of 16 on, in float32 or float64."""

    def check_size(self, rows: int, columns: int) -> None:  # noqa: B027
        """Refuses a weight that is too large."""

    def settle(self, data: Tensor) -> None:  # noqa: B027
        """Called after a write to a weight's bytes."""

    def linear(self, x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
        """Decode some rows, multiply, drop them."""
        wide = x.reshape(-1, weight.columns).to(torch.promote_types(x.dtype, torch.float32))
        y = x.new_empty((len(wide), weight.rows))
        with torch.autocast(x.device.type, enabled=False):
            for rows in row_chunks(weight.rows, weight.columns, x.device):
                sums = wide @ self.dense_rows(weight, rows, wide.dtype).T
                y[:, rows] = sums if bias is None else sums.add_(bias[rows])
        return y.view(*x.shape[:-1], weight.rows)

    def input_gradient(self, gradient: Tensor, weight: PackedWeight) -> Tensor:
        """gradient [..., N] @ weight."""
        dtype = torch.promote_types(gradient.dtype, torch.float32)
        flat = gradient.reshape(-1, weight.rows)
        sums = flat.new_zeros((len(flat), weight.columns), dtype=dtype)
        with torch.autocast(flat.device.type, enabled=False):
            for rows in row_chunks(weight.rows, weight.columns, flat.device):
                dense = self.dense_rows(weight, rows, dtype)
                if flat.is_cuda and flat.dtype == torch.bfloat16:
                    # On tensor cores, rounding the weights as a bf16 layer would hold them.
                    sums += torch.mm(flat[:, rows], dense.bfloat16(), out_dtype=dtype)
                else:
                    sums.addmm_(flat[:, rows].to(dtype), dense)
        return sums.to(gradient.dtype).view(*gradient.shape[:-1], weight.columns)
