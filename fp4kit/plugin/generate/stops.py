"""Which sequences have finished. The host keeps track, which spares the GPU a dozen launches."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers as hf
from torch import Tensor

from ...runtime.sampling import NoTokenError
from ...runtime.transfers import send_to_device, send_to_host

# These look at no more than the last token and the length, on any device.
_BY_LAST_TOKEN = (hf.MaxLengthCriteria, hf.MaxTimeCriteria, hf.EosTokenCriteria)


class Stops:
    """A call's stopping criteria, and the padding that follows a sequence's end."""

    def __init__(self, criteria: Any, pad: Tensor | None, sequences: int) -> None:
        self._simple = [each for each in criteria if type(each) in _BY_LAST_TOKEN]
        self._others = [each for each in criteria if type(each) not in _BY_LAST_TOKEN]
        pads = pad is not None and any(hasattr(each, "eos_token_id") for each in criteria)
        self._pad = send_to_host(pad) if pad is not None and pads and sequences > 1 else None
        self.longest: int | None = criteria.max_length
        self._finished, self._asked = np.zeros(sequences, bool), list[Callable[[], Tensor]]()

    @property
    def is_done(self) -> bool:
        return bool(self._finished.all())

    @property
    def is_padded(self) -> np.ndarray:
        """For each sequence, whether its next token is padding."""
        return self._finished & (self._pad is not None)

    def padded(self, tokens: Tensor) -> Tensor:
        if not self._pad or not self._finished.any():
            return tokens
        is_padded = send_to_device(torch.from_numpy(self.is_padded), tokens.device)
        return tokens.masked_fill(is_padded, int(self._pad()))

    def ask_on_device(self, sequences: Tensor, scores: tuple[Tensor, ...] | None) -> None:
        """Calls the criteria that need whole sequences. `note` reads their answers."""
        answers = (each(sequences, scores) for each in self._others)
        self._asked = [send_to_host(torch.as_tensor(each)) for each in answers]

    def note(self, tokens: Tensor, length: int) -> Tensor:
        """Takes the picks that bring the sequences to this length, and gives them padded."""
        column = tokens.numpy().copy()
        if self._pad:
            column[self._finished] = int(self._pad())
        if column[~self.is_padded].min() < 0:
            raise NoTokenError("cannot pick a token: the scores hold NaN or inf, or are all -inf")
        tokens = torch.from_numpy(column)
        as_sequences = tokens[:, None].expand(-1, length)
        for answer in (*(each(as_sequences, None) for each in self._simple), *self._answers()):
            self._finished |= answer.numpy().astype(bool)
        return tokens

    def ask_from_host(self, sequences: Tensor, device: torch.device) -> None:
        """After `note`, for sequences that the GPU has run ahead of.

        A user's criterion still gets them on `device`, in a stream that waits for no step.
        """
        for each in self._others:
            is_anywhere = type(each) is hf.StopStringCriteria or device.type != "cuda"
            with contextlib.nullcontext() if is_anywhere else torch.cuda.stream(_stream(device)):
                answer = each(sequences if is_anywhere else sequences.to(device), None)
                self._finished |= torch.as_tensor(answer).cpu().numpy().astype(bool)

    def _answers(self) -> list[Tensor]:
        asked, self._asked = self._asked, []
        return [receive() for receive in asked]


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
