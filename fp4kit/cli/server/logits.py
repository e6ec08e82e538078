"""A logits processor. It reads no value back from the GPU, which would stall the fast loop."""

import torch
from torch import Tensor

from ...runtime.drafts import rules
from .job import AnswerJob


class Adjustments:
    """OpenAI's `logit_bias` and penalties. The penalties count the tokens from `start` on."""

    def __init__(self, job: AnswerJob, start: int) -> None:
        self._job, self._start = job, start
        self._bias: Tensor | None = None

    def __call__(self, sequences: Tensor, scores: Tensor) -> Tensor:
        job = self._job
        if job.logit_bias:
            if self._bias is None:
                self._bias = self._biases(scores.shape[1]).to(scores.device)
            scores = scores + self._bias
        if job.frequency_penalty or job.presence_penalty:
            answer = sequences[:, self._start :]
            counts = torch.zeros_like(scores).scatter_add_(1, answer, scores.new_ones(answer.shape))
            scores = scores - job.frequency_penalty * counts - job.presence_penalty * (counts > 0)
        return scores

    def fp4kit_rules(self, vocabulary: int) -> list[rules.Rule]:
        """The same for the nodes of a tree of drafts."""
        job = self._job
        found = [rules.bias(self._biases(vocabulary))] if job.logit_bias else []
        if job.frequency_penalty or job.presence_penalty:
            found += [rules.count_penalty(job.frequency_penalty, job.presence_penalty, self._start)]
        return found

    def _biases(self, vocabulary: int) -> Tensor:
        biases = torch.zeros(vocabulary)
        for token, value in self._job.logit_bias:
            biases[token : token + 1] = value
        return biases
