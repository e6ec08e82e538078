"""The back end in plain torch. It runs anywhere, exactly and slowly.

Its layout is the standard bytes end to end: each row's global scale, the codes, the scales.
The scales start on a multiple of their own size, and have a row for each of row_groups.py's groups.
"""

import torch
from torch import Tensor

from ..formats import QuantizedTensor, get_format, quantized_tensor, row_groups
from .backend import Backend, PackedWeight


class PlainBackend(Backend):
    name = "torch"

    def obstacle(self, device: torch.device) -> str | None:
        return None

    def holds(self, data: Tensor) -> bool:
        return not data.is_cuda

    def pack(self, weight: QuantizedTensor) -> PackedWeight:
        if weight.device.type != "meta":
            weight.check_finite()
        header = torch.ones((weight.shape[0], 1), dtype=torch.float32, device=weight.device)
        if weight.global_scale is not None:
            header[:] = weight.global_scale
        gap = header.new_zeros(-weight.codes.numel() % weight.scales.itemsize, dtype=torch.uint8)
        parts = (header, weight.codes, gap, row_groups.shared_scales(weight))
        data = torch.cat([part.view(torch.uint8).flatten() for part in parts])
        return PackedWeight(data, self.name, weight.format, weight.shape[0], weight.shape[1])

    def unpack(self, weight: PackedWeight) -> QuantizedTensor:
        view = _view(weight, slice(0, weight.rows))
        global_scale = None if view.global_scale is None else view.global_scale.clone()
        return quantized_tensor(view.codes.clone(), view.scales.clone(), global_scale)

    def dense_rows(self, weight: PackedWeight, rows: slice, dtype: torch.dtype) -> Tensor:
        return _view(weight, rows).dequantize(dtype)


def offsets(weight: PackedWeight) -> tuple[int, int]:
    """Where the codes and the scales start."""
    format = get_format(weight.format)
    end = weight.rows * (4 + format.code_bytes(weight.columns))
    return 4 * weight.rows, end + -end % format.scale_dtype.itemsize


def _view(weight: PackedWeight, rows: slice) -> QuantizedTensor:
    format = get_format(weight.format)
    header, codes, scales = weight.data.tensor_split(offsets(weight))
    codes = codes[: weight.rows * format.code_bytes(weight.columns)]
    scales = scales.view(format.scale_dtype).view(-1, format.blocks(weight.columns))
    return quantized_tensor(
        codes.view(format.code_dtype).view(weight.rows, -1)[rows],
        row_groups.spread(format, scales, rows),
        header.view(torch.float32)[rows, None] if format.has_global_scale else None,
    )
