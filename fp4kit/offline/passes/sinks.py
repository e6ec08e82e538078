"""Gives a window's first token the weight of many.

It is the attention sink: every later token reads its key and value, so its error reaches them all.
Its features are unlike any other token's, and a plain Hessian hardly sees them.
"""

import torch

from ...quantize.moments import Sample
from .base import Pass, Problem

_SHARE = 1 / 8  # a window's first token weighs as much as this share of all its tokens


class WeighSinks(Pass):
    def __call__(self, problem: Problem) -> None:
        if problem.names:
            problem.samples = map(self._weighed, problem.samples)

    def _weighed(self, sample: Sample) -> Sample:
        length, tokens = self.run.windows.shape[1], len(sample.actual)
        # What a sink adds to the stream is huge already. Pooled or routed tokens have no windows.
        if sample.streams is not None or tokens % length:
            return sample
        factor = max(1.0, _SHARE * length) ** 0.5
        sizes = torch.linalg.vector_norm(sample.actual, dim=1, keepdim=True, dtype=torch.float32)
        importance = torch.ones_like(sizes)
        # One with massive activations has that weight by itself.
        importance[::length].masked_fill_(sizes[::length] < factor * sizes.median(), factor)
        return sample._replace(importance=importance)
