"""Dense copies of the few layers that an op cannot multiply by as they are."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...runtime.ops import Linear


class DenseCopy:
    """Parts of a layer's matrix, at addresses that a graph can keep.

    Args:
        layer: one with a part, and no bias.
        cut: from the matrix, [N, K], to the parts.
    """

    def __init__(
        self, layer: Linear, dtype: torch.dtype, cut: Callable[[Tensor], Sequence[Tensor]]
    ) -> None:
        assert layer.part
        self._layer, self._part, self._cut = layer, layer.part, cut
        self._writes = self._count_writes()
        with torch.inference_mode(False), torch.no_grad():
            views = cut(self._matrix())
            self.parts = [each.new_empty(each.shape, dtype=dtype).copy_(each) for each in views]

    @torch.no_grad()
    def follow(self) -> None:
        """Decoding is slow, so a packed weight must have been written to.

        Any other is always copied, as torch does not count the writes through `.data`.
        """
        writes = self._count_writes()
        if writes != self._writes or self._part.adapter or not self._part.format:
            for part, view in zip(self.parts, self._cut(self._matrix()), strict=True):
                part.copy_(view)
            self._writes = writes

    def _count_writes(self) -> list[int]:
        tensors = (self._part.data, self._layer.transform)
        return [each._version for each in tensors if each is not None and not each.is_inference()]

    def _matrix(self) -> Tensor:
        part = self._part
        if not part.format and not part.adapter:
            return part.data
        identity = torch.eye(part.columns, dtype=torch.float32, device=part.data.device)
        return self._layer.reference(identity, identity.dtype).T
