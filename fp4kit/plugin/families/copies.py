"""Dense copies of the few layers that an op cannot multiply by as they are."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...runtime.ops import Linear

Cutter = Callable[[Tensor], Sequence[Tensor]]


class DenseCopy:
    """Parts of a layer's matrix, at addresses that a graph can keep.

    Args:
        layer: one with a part, and no bias.
        cut: from the matrix, [N, K], to the parts. Without it, the matrix is the one part.
    """

    def __init__(self, layer: Linear, dtype: torch.dtype, cut: Cutter | None = None) -> None:
        assert layer.part
        self._layer, self._part, self._dtype = layer, layer.part, dtype
        self._cut: Cutter = cut or (lambda matrix: [matrix])
        self._writes = self._count_writes()
        self._decoded: Tensor | None = None  # kept only where an adapter is added to it
        with torch.inference_mode(False), torch.no_grad():
            views = self._cut(self._matrix())
            self.parts = [each.new_empty(each.shape).copy_(each) for each in views]

    @torch.no_grad()
    def follow(self) -> None:
        """Decoding is slow, so a packed weight must have been written to.

        Any other is always copied, as torch does not count the writes through `.data`.
        """
        if (writes := self._count_writes()) != self._writes:
            self._writes, self._decoded = writes, None
        elif self._part.format and not self._part.adapter:
            return
        for part, view in zip(self.parts, self._cut(self._matrix()), strict=True):
            part.copy_(view)

    def _count_writes(self) -> list[int]:
        tensors = (self._part.data, self._layer.transform)
        return [each._version for each in tensors if each is not None and not each.is_inference()]

    def _matrix(self) -> Tensor:
        if not self._part.adapter:
            return self._base()
        down, up, scaling = self._part.adapter
        base = self._base() if self._decoded is None else self._decoded
        self._decoded = base if self._part.format else None
        return base.to(up.dtype).addmm(up, down, alpha=scaling).to(self._dtype)

    def _base(self) -> Tensor:
        part = self._part._replace(adapter=None)
        if not part.format:
            return part.data.to(self._dtype)
        identity = torch.eye(part.columns, dtype=torch.float32, device=part.data.device)
        return self._layer._replace(part=part).reference(identity, identity.dtype).T.to(self._dtype)
