"""The back end in plain torch. It runs anywhere, exactly and slowly.

Its layout is the standard bytes end to end: each row's global scale, the codes, the scales.
"""

import torch
from torch import Tensor

from ..formats import MXFP4, FP4Tensor, get_format
from .backend import Backend, PackedWeight


class PlainBackend(Backend):
    name = "torch"

    def obstacle(self, device: torch.device) -> str | None:
        return None

    def holds(self, data: Tensor) -> bool:
        return not data.is_cuda

    def pack(self, weight: FP4Tensor) -> PackedWeight:
        if weight.device.type != "meta":
            weight.check_finite()
        header = torch.ones((weight.shape[0], 1), dtype=torch.float32, device=weight.device)
        if weight.global_scale is not None:
            header[:] = weight.global_scale
        parts = (header, weight.codes, weight.scales)
        data = torch.cat([part.view(torch.uint8).flatten() for part in parts])
        return PackedWeight(data, self.name, weight.format, weight.shape[0], weight.shape[1])

    def unpack(self, weight: PackedWeight) -> FP4Tensor:
        view = _view(weight)
        global_scale = None if view.global_scale is None else view.global_scale.clone()
        return FP4Tensor(view.codes.clone(), view.scales.clone(), global_scale)

    def dense_rows(self, weight: PackedWeight, rows: slice, dtype: torch.dtype) -> Tensor:
        return _view(weight).rows(rows).dequantize(dtype)


def offsets(weight: PackedWeight) -> tuple[int, int]:
    """Where the codes and the scales start."""
    return 4 * weight.rows, weight.rows * (4 + weight.columns // 2)


def _view(weight: PackedWeight) -> FP4Tensor:
    format = get_format(weight.format)
    header, codes, scales = weight.data.tensor_split(offsets(weight))
    return FP4Tensor(
        codes.view(weight.rows, -1),
        scales.view(weight.rows, -1).view(format.scale_dtype),
        None if format == MXFP4 else header.view(torch.float32)[:, None],
    )
