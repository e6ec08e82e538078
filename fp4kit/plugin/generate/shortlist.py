"""The FP4 copy of a dense head, which picks the shortlist."""

import warnings

import torch

from ...kernels import pack
from ...kernels.step import Part
from ...quantize import quantize_tensor
from ...runtime.ops import Head


def obstacle(head: Head) -> str | None:
    part = head.layer.part
    if part is None or head.apart or part.adapter:
        return "the head does more than multiply by a dense weight"
    return "the head is quantized already" if part.format else None


class Shortlist:
    def __init__(self, head: Head) -> None:
        assert head.layer.part
        self._weight = head.layer.part.data
        self._mark = self._take_mark()
        self._rough = head.rough = self._quantize()

    def follow(self) -> None:
        """Quantizes the head anew if it was written to, at the address that the graphs hold."""
        version, column = self._take_mark()
        if version != self._mark[0] or not column.equal(self._mark[1]):
            self._rough.data.copy_(self._quantize().data)
            self._mark = version, column

    def _take_mark(self) -> tuple[int, torch.Tensor]:
        """torch does not count the writes through `.data`, so one column stands witness too."""
        weight = self._weight
        return 0 if weight.is_inference() else weight._version, weight[:, 0].clone()

    def _quantize(self) -> Part:
        with warnings.catch_warnings(action="ignore"):  # the copy only ranks, so may be rough
            return Part(pack(quantize_tensor(self._weight.detach(), "nvfp4", "nearest")))
