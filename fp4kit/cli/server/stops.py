"""Finds stop strings in an answer as its tokens come, wherever those are cut."""

from collections import deque
from collections.abc import Sequence
from typing import Any

_MAX_HELD_SPACES = 64


class Detokenizer:
    """Decodes each token after the ones before it, as its text may depend on them."""

    def __init__(self, tokenizer: Any, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._before = list(prompt[-8:])
        self._pending: list[int] = []

    def step(self, token: int) -> str:
        """The new text, which is empty within a character."""
        self._pending.append(token)
        text = self.decode(self._before + self._pending)[len(self.decode(self._before)) :]
        if text.endswith("\ufffd"):
            return ""
        self._before, self._pending = self._pending, []
        return text

    def decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False)


class StopFilter:
    """Holds tokens back until they are known to lie before any stop string."""

    def __init__(self, tokenizer: Any, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        self._detokenizer = Detokenizer(tokenizer, prompt)
        self._special = set(tokenizer.all_special_ids)
        added = getattr(tokenizer, "added_tokens_decoder", {}) if stops else {}
        self._special |= {token for token, entry in added.items() if entry.special}
        self._held = deque[tuple[int, str]]()
        self._last = deque(prompt, 8)  # the tokens just before the held ones
        self.has_stopped = False
        self.tail = ""  # what lies between the last token let through and the stop string

    def push(self, token: int) -> list[int]:
        """The tokens that are now part of the answer."""
        if not self._stops:
            return [token]
        if token in self._special:
            # It is no part of the text, so a stop string matches it whole or not at all.
            self.has_stopped = self._detokenizer.decode([token]) in self._stops
            return self.flush() + ([] if self.has_stopped else [token])
        self._held.append((token, self._detokenizer.step(token)))
        text = "".join(piece for _, piece in self._held)
        starts = [text.index(stop) for stop in self._stops if stop in text]
        if not starts:
            return self._release(self._first_possible_start(text))
        self.has_stopped = True
        released = self._release(min(starts))
        rest = "".join(piece for _, piece in self._held)
        self.tail = text[len(text) - len(rest) : min(starts)]
        self._held.clear()
        return released + self._spell_tail()

    def flush(self) -> list[int]:
        tokens = [token for token, _ in self._held]
        self._held.clear()
        return tokens

    def _first_possible_start(self, text: str) -> int:
        starts = (
            start
            for start in range(len(text))
            if any(stop.startswith(text[start:]) for stop in self._stops)
        )
        return next(starts, len(text))

    def _release(self, length: int) -> list[int]:
        """The tokens within the first `length` characters, but for spaces at their end.

        Those belong in `tail` if a stop string follows, as transformers strips a parsed reply.
        """
        count = end = 0
        for index, (_, piece) in enumerate(self._held):
            end += len(piece)
            if end > length:
                break
            if piece and (not piece[-1].isspace() or index - count >= _MAX_HELD_SPACES):
                count = index + 1
        released = [self._held.popleft()[0] for _ in range(count)]
        self._last.extend(released)
        return released

    def _spell_tail(self) -> list[int]:
        """Turns the tail into tokens if it can, so that a reply's parser puts it in its place."""
        text, before = self.tail.rstrip(), list(self._last)
        tokens = self._tokenizer.encode(text, add_special_tokens=False)
        decode = self._detokenizer.decode
        if decode(before + tokens) != decode(before) + text or self._special & set(tokens):
            return []
        self.tail = self.tail[len(text) :]
        return tokens
