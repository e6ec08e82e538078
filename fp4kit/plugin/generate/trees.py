"""The decode loop while the runtime speculates.

The GPU adds several tokens a step, and runs ahead. The host hands them to the criteria and the
streamer one at a time, as transformers' loop would, and then cuts the cache back to those.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers as hf
from torch import Tensor

from ...runtime import CaptureError
from ...runtime.drafts import Choosing, Speculation
from .engine import Engine
from .steps import Steps

NO_TOKEN = "cannot pick a token: the scores hold NaN or inf, or are all -inf"
# These work on any device, and on the host they wait for nothing.
_HOST_CRITERIA = (
    hf.MaxLengthCriteria,
    hf.MaxTimeCriteria,
    hf.EosTokenCriteria,
    hf.StopStringCriteria,
)


class Trees:
    """One call's. `is_on` turns false if the loop must go on without drafts."""

    def __init__(self, engine: Engine, steps: Steps, choosing: Choosing, criteria: Any) -> None:
        self._engine, self._steps, self._choosing = engine, steps, choosing
        self._criteria, self.is_on = criteria, True

    def go_on(
        self, sequences: Tensor, finished: Tensor, pad: Tensor | None, streamer: Any
    ) -> tuple[Tensor, Tensor]:
        """The sequences and which have finished, after as many tokens as one run can add."""
        engine, way = self._engine, self._steps.fused
        if way is None:
            self.is_on = not self._steps.has_started  # else it has said why it is not fused
            return sequences, finished
        if cause := way.tree_obstacle():
            self._turn_off(cause)
        room = way.clip((self._criteria.max_length or 2**31) - sequences.shape[1])
        if cause or room < 1:
            return sequences, finished

        text = _Text(sequences, finished, self._criteria)
        speculation = way.speculate(engine.speculator, text.tokens, room, self._choosing)
        try:
            text.extend(speculation, None if pad is None else int(pad), streamer)
        except CaptureError as error:
            engine.release()
            engine.draft_failure = f"a draft's check cannot be captured ({error})"
            self._turn_off(engine.draft_failure)
        finally:
            if self._steps.returns_cache or not text.finished.all():
                added = text.tokens.shape[1] - sequences.shape[1]
                way.resume(speculation.close(added), text.tokens[:, :-1], added)
        return text.tokens.to(sequences), torch.from_numpy(text.finished).to(finished.device)

    def _turn_off(self, cause: str) -> None:
        self._engine.tell_of_no_drafts(cause)
        self.is_on = False


class _Text:
    """The sequences, on the host."""

    def __init__(self, sequences: Tensor, finished: Tensor, criteria: Any) -> None:
        self._array, self._length = sequences.cpu().numpy().astype(np.int64), sequences.shape[1]
        self.finished = finished.cpu().numpy().copy()
        self._criteria = [
            each if type(each) in _HOST_CRITERIA else _beside_the_steps(each, sequences.device)
            for each in criteria
        ]

    @property
    def tokens(self) -> Tensor:
        return torch.from_numpy(self._array[:, : self._length])

    def extend(self, speculation: Speculation, pad: int | None, streamer: Any) -> None:
        for _ in range(speculation.room):
            is_wanted = ~self.finished | (pad is None)
            column = np.array(speculation.take(is_wanted))
            if column[is_wanted].min() < 0:
                raise RuntimeError(NO_TOKEN)
            column[~is_wanted] = pad or 0
            if self._length == self._array.shape[1]:
                self._array = np.pad(self._array, ((0, 0), (0, self._length)))
            self._array[:, self._length], self._length = column, self._length + 1
            tokens = self.tokens
            for criterion in self._criteria:
                self.finished |= np.asarray(criterion(tokens, None), bool)
            if streamer is not None:
                streamer.put(torch.from_numpy(column))
            if self.finished.all():
                return


def _beside_the_steps(criterion: Any, device: torch.device) -> Callable[[Tensor, None], Tensor]:
    """A user's criterion gets its tokens where it expects them, in a stream of its own."""
    stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def call(sequences: Tensor, scores: None) -> Tensor:
        with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
            return torch.as_tensor(criterion(sequences.to(device), scores)).cpu()

    return call
