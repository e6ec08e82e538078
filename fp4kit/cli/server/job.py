"""What passes between the API and the model, which may be in a process of its own."""

import contextlib
import itertools
import multiprocessing
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

from .errors import ApiError

_MAX_ERROR_LENGTH = 2000  # a report must fit in the pipe


@dataclass(frozen=True)
class AnswerJob:
    """How to generate one answer. It travels as JSON."""

    ticket: int = 0
    prompt_field: str = "prompt"  # the field that an error about the prompt names
    options: dict[str, Any] = field(default_factory=dict)  # fields of a GenerationConfig
    seed: int | None = None
    stop: list[str] = field(default_factory=list)
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: list[tuple[int, float]] = field(default_factory=list)


@dataclass
class Report:
    """What the tokens of an answer do not tell."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    finish_reason: str = "stop"
    lead: str = ""  # the space that SentencePiece drops from the start of a text
    tail: str = ""  # the text between the last whole token and a stop string
    error: ApiError | None = None

    @classmethod
    def of_failure(cls, error: ApiError) -> Self:
        reason = error.reason[:_MAX_ERROR_LENGTH]
        return cls(error=ApiError(error.field, reason, error.status, error.code))


class Reports:
    """The API's end of a pipe. The model sends a report ahead of the tokens that it concerns."""

    def __init__(self) -> None:
        self._reader, self.writer = multiprocessing.Pipe(duplex=False)
        self._tickets = itertools.count()
        self._latest: dict[int, Report] = {}

    @contextlib.contextmanager
    def expect(self) -> Iterator[tuple[int, Callable[[], Report]]]:
        """A new ticket, and a function that gives its latest report."""
        ticket = next(self._tickets)
        self._latest[ticket] = Report()

        def latest() -> Report:
            while self._reader.poll():
                addressee, report = self._reader.recv()
                if addressee in self._latest:  # else its client hung up
                    self._latest[addressee] = report
            return self._latest[ticket]

        try:
            yield ticket, latest
        finally:
            latest()  # keeps the pipe from filling
            del self._latest[ticket]
