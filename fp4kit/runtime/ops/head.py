"""The logits: from the whole head, or from the rows that an FP4 copy of it shortlists."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...kernels.step import (
    CLASSES,
    SHORTLIST,
    Norm,
    Part,
    add,
    multiply,
    normalized,
    rescore,
)
from .flow import Flow, rms_norm, widened
from .projections import Linear, Project, dense


class Head(Project):
    """x = the logits after each sequence's last new token, times a factor and soft-capped.

    Attributes:
        rough: the FP4 copy of a dense head, for the batches that are shortlisted.
    """

    def __init__(
        self, norm: Norm, layer: Linear, factor: float = 1.0, cap: float | None = None
    ) -> None:
        super().__init__(norm, layer)
        self.layer, self._factor, self._cap = layer, factor, cap
        self.rough: Part | None = None

    def inputs(self, flow: Flow) -> Tensor:
        """The last hidden states, after a run."""
        return rms_norm(flow.hidden, self.norm).to(self._dtype)

    def reference(self, flow: Flow) -> None:
        self._keep_last_tokens(flow)
        super().reference(flow)
        if flow.batch.is_shortlisted:
            assert self.rough
            x = widened(self.inputs(flow))
            rough = torch.nn.functional.linear(x, *dense(self.rough, x.dtype)).to(self._dtype)
            threshold = best_of_classes(rough)[0].topk(SHORTLIST).values[:, -1:]
            flow.x = flow.x.masked_fill(rough < threshold, -torch.inf)
        self._finish(flow)

    def launch(self, flow: Flow) -> None:
        if not flow.batch.is_decode and self._keep_last_tokens(flow):
            flow.stream = add(flow.hidden, None, self.norm)
        if flow.batch.is_shortlisted:
            assert self.rough and self.layer.part
            x = normalized(flow.stream)
            flow.x = rescore(multiply(x, self.rough), x, self.layer.part)
        else:
            super().launch(flow)
        self._finish(flow)

    def _finish(self, flow: Flow) -> None:
        if self._cap:
            flow.x = widened(flow.x).mul_(self._factor / self._cap).tanh_().mul_(self._cap)
        elif self._factor != 1:
            flow.x = widened(flow.x).mul_(self._factor)

    def _keep_last_tokens(self, flow: Flow) -> bool:
        """Unless they are a draft, whose every token counts."""
        if flow.batch.ancestors is None:
            flow.hidden = flow.hidden.index_select(0, (flow.batch.offsets[1:] - 1).clamp(min=0))
        return flow.batch.ancestors is None


def best_of_classes(scores: Tensor) -> tuple[Tensor, Tensor]:
    """The best score among the tokens with each remainder modulo CLASSES, and whose it is."""
    scores = pad(scores, (0, -scores.shape[1] % CLASSES), value=-torch.inf)
    best, turns = scores.unflatten(1, (-1, CLASSES)).max(1)
    return best, turns * CLASSES + torch.arange(CLASSES, device=scores.device)
