"""The records of a JSON file: lines, an array or indented objects, one in memory at a time."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from .conversations import is_message
from .records import Placed
from .text import LONGEST_RECORD

_OPENS_AN_OBJECT = re.compile(r'\s*+(```\w*+\s*+|//.*+\s*+)?(\[\s*+)*+((\{\}|null),?\s*+)*+\{\s*+"')
_OPENS_STRINGS = re.compile(r'\s*".*"[ \t]*\n\s*"')
_OPENS_TOKEN_IDS = re.compile(r"\[\s*\d")
_MARK = re.compile(r"[^\s\ufeff]")  # files that were joined keep their byte-order marks
_DECODER = json.JSONDecoder()


class _RanOut(Exception):
    """All of a file's start was JSON."""


class _PastLimit(ValueError):
    """It is JSON, but more than the decoder takes."""


def looks_like_json(start: str, is_whole: bool, may_be_strings: bool) -> bool:
    """Prose may open with a bracket or a quote too, but it does not go on as JSON."""
    if _OPENS_AN_OBJECT.match(start):
        return True
    if not (start.lstrip().startswith("[") or (may_be_strings and _OPENS_STRINGS.match(start))):
        return False

    def chunks() -> Iterator[str]:
        yield start
        if not is_whole:
            raise _RanOut

    try:
        return bool(list(read_json(chunks(), "")))
    except (_RanOut, ValueError) as end:
        return isinstance(end, _RanOut | _PastLimit)


def read_json(chunks: Iterable[str], name: str) -> Iterator[Placed]:
    cursor = _Cursor(chunks, name)
    while mark := cursor.peek():
        place = cursor.place()
        if mark != "[" or cursor.is_at(_OPENS_TOKEN_IDS):
            yield place, cursor.value()
            continue
        items = _items(cursor)
        for first in itertools.islice(items, 1):
            if is_message(first[1]) or isinstance(first[1], int):  # the array is one record
                yield place, [first[1], *(value for _, value in items)]
            else:
                yield first
                yield from items


def _items(cursor: "_Cursor") -> Iterator[Placed]:
    cursor.take("[")
    for index in itertools.count():
        if cursor.peek() == "]":
            break
        if index:
            cursor.take(",")
            cursor.peek()
        yield f"{cursor.place()} item {index},", cursor.value()
    cursor.take("]")


class _Cursor:
    """Feeds the standard decoder from a text that is never held whole."""

    def __init__(self, chunks: Iterable[str], name: str) -> None:
        self._chunks, self._name = iter(chunks), name
        self._text, self._position, self._line = "", 0, 1

    def place(self) -> str:
        return f"{self._name}, line {self._line},"

    def peek(self) -> str:
        """Moves to the next character that is not blank. It is empty at the end of the file."""
        while not (found := _MARK.search(self._text, self._position)):
            self._move(len(self._text))
            if not self._read_more():
                return ""
        self._move(found.start())
        return found[0]

    def is_at(self, pattern: re.Pattern[str]) -> bool:
        return bool(pattern.match(self._text, self._position))

    def take(self, mark: str) -> None:
        if self.peek() != mark:
            raise ValueError(f"{self.place()} is not JSON: Expecting {mark!r}")
        self._move(self._position + 1)

    def value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                # Nothing in JSON spans a line end, so more text cannot mend a fault before one.
                if self._text.find("\n", error.pos) >= 0 or not self._read_more():
                    self._move(error.pos)
                    raise ValueError(f"{self.place()} is not JSON: {error.msg}") from None
            except (RecursionError, ValueError):
                raise _PastLimit(
                    f"{self.place()} is nested too deeply, or holds too long a number"
                ) from None
            else:
                if end < len(self._text) or not self._read_more():  # a number may go on
                    self._move(end)
                    return value

    def _move(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Doubles what is held, so that a long record is decoded only a few times."""
        held, more, size = len(self._text) - self._position, [], 0
        if held > LONGEST_RECORD:
            raise ValueError(
                f"{self.place()} is not JSON, or has a record of over {LONGEST_RECORD} characters"
            )
        for chunk in self._chunks:
            more.append(chunk)
            if (size := size + len(chunk)) > min(held, LONGEST_RECORD - held):
                break
        if more:
            self._text, self._position = "".join([self._text[self._position :], *more]), 0
        return bool(more)
