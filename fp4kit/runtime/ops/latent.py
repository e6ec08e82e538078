"""Multi-head latent attention (MLA), over the compressed cache."""

import torch
from torch import Tensor

from ...kernels.step import Latent, Norm, attend_latent, normalize
from .attention import Attend, rotated
from .flow import Flow, rms_norm, widened
from .projections import Linear, Multiply


class AttendLatent(Attend):
    """From x = queries, the latent and the shared rotary key to x = the heads' results.

    The cache holds one key a token: the normalized latent, then the rotated key.

    Args:
        query: the norm and the layer that expand the queries, if x holds them compressed.
    """

    def __init__(self, latent: Latent, query: tuple[Norm, Linear] | None = None) -> None:
        super().__init__(latent.heads)
        self.latent = latent
        self._query = query and (query[0], Multiply(query[1], latent.to_latent.dtype))
        self.apart = self._query[1].apart if self._query else []

    def obstacle(self) -> str | None:
        is_aligned = not self._query or len(self._query[0].weight) % 8 == 0
        if self.latent.has_kernels and is_aligned:
            return None
        return "its latent attention has sizes that the kernels do not take"

    def launch(self, flow: Flow) -> None:
        flow.x, keys = flow.x.tensor_split([-self.heads.size], 1)
        if self._query:
            flow.x = normalize(flow.x, self._query[0])
            self._query[1].launch(flow)
        at, is_decode = flow.batch.sequences(self.place.group), flow.batch.is_decode
        flow.x = attend_latent(flow.x, keys, self.latent, at, self.place.layer, is_decode)

    def reference(self, flow: Flow) -> None:
        latent, dtype, positions = self.latent, flow.x.dtype, flow.batch.positions
        heads, rank, plain_size = latent.to_latent.shape
        flow.x, keys = flow.x.tensor_split([-self.heads.size], 1)
        if self._query:
            flow.x = rms_norm(flow.x, self._query[0]).to(dtype)
            self._query[1].reference(flow)

        def turned(x: Tensor) -> Tensor:
            x = torch.cat([x[..., 0::2], x[..., 1::2]], -1) if latent.is_interleaved else x
            return rotated(x, latent.rope, positions)

        plain, rotary = widened(flow.x).unflatten(1, (heads, -1)).tensor_split([plain_size], 2)
        absorbed = torch.einsum("thk,hnk->thn", plain, widened(latent.to_latent))
        compressed, key = widened(keys)[:, None].tensor_split([rank], 2)
        entries = torch.cat([rms_norm(compressed, latent.norm), turned(key)], 2)[:, None]
        sums = self._attend(flow, torch.cat([absorbed, turned(rotary)], 2), entries.to(dtype))
        results = torch.einsum("thk,hnk->thn", sums[..., :rank], widened(latent.to_values))
        flow.x = results.flatten(1).to(dtype)
