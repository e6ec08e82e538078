"""The tokens of a sample that are given rather than drawn: its start, and a chat's markup.

A chat model takes both sides. After the opening of a user's turn it writes a question, as in
Magpie (arXiv 2406.08464), and then it answers that.
"""

import itertools
import random
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

from ..data.windows import adds_start_token

_QUESTION, _ANSWER, _FOLLOW_UP = "FirstQuestion", "FirstAnswer", "SecondQuestion"
# Many models never learnt to end a user's turn.
_LONGEST_QUESTION = 96


@dataclass(frozen=True)
class Turn:
    stops: frozenset[int]  # the tokens with which the model ends it
    closing: list[int]  # takes the stop's place, and opens the next turn
    longest: int | None = None


@dataclass(frozen=True)
class Script:
    opening: list[int]
    first_words: list[int]  # one of these, at random, follows the opening
    turns: list[Turn]  # taken in a cycle

    def write(self, chance: random.Random) -> Generator[int, int, None]:
        """Yields a sample's tokens. Before each but the first, send it the model's own choice."""
        given = self.opening + ([chance.choice(self.first_words)] if self.first_words else [])
        for turn in itertools.cycle(self.turns):
            for token in given:
                drawn = yield token
            for _ in itertools.islice(itertools.count(), turn.longest):
                if drawn in turn.stops:
                    break
                drawn = yield drawn
            given = turn.closing or [drawn]


def script_for(tokenizer: Any) -> Script:
    if tokenizer.chat_template:
        return _chat_script(tokenizer)
    # Left to choose the first word, a model writes the openings of documents alone.
    words = set(tokenizer.get_vocab().values()) - tokenizer.added_tokens_decoder.keys()
    start = [tokenizer.bos_token_id] if adds_start_token(tokenizer) else []
    return Script(start, sorted(words), [Turn(frozenset(), [])])


def _chat_script(tokenizer: Any) -> Script:
    def encode(text: str) -> list[int]:
        return tokenizer(text, add_special_tokens=False)["input_ids"]

    def turn(closing: str, longest: int | None = None) -> Turn:
        marks = set(encode(closing.lstrip())[:1]) & tokenizer.added_tokens_decoder.keys()
        return Turn(frozenset({tokenizer.eos_token_id, *marks} - {None}), encode(closing), longest)

    opening, is_shown, after_question = _render(tokenizer, _QUESTION).partition(_QUESTION)
    if not is_shown:
        raise ValueError("this model's chat template leaves out what the user says")
    chat = _render(tokenizer, _QUESTION, _ANSWER, _FOLLOW_UP)
    after_answer = chat.partition(_ANSWER)[2].partition(_FOLLOW_UP)[0]
    turns = [turn(after_question, _LONGEST_QUESTION), turn(after_answer)]
    # A word brings its own space.
    if ids := encode(opening.rstrip(" ")):
        return Script(ids, [], turns)
    return Script([], sorted(tokenizer.get_vocab().values()), turns)


def _render(tokenizer: Any, *sayings: str) -> str:
    from jinja2 import TemplateError

    roles = itertools.cycle(("user", "assistant"))
    messages = [{"role": next(roles), "content": each} for each in sayings]
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    except (TemplateError, TypeError, KeyError) as error:
        raise ValueError(
            f"this model's chat template refuses a plain conversation: {error}. "
            "Calibrate on data instead."
        ) from None
