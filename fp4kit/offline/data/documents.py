"""What every kind of data comes to: texts, conversations and token ids."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from .conversations import Conversation
from .text import split_runs

_CHARACTERS_A_TOKEN = 4


@dataclass(frozen=True, slots=True)
class Document:
    content: str | Conversation | list[int]
    continues: bool = False  # whether the next document goes on from it, with no separator

    @property
    def size(self) -> int:
        """In tokens, as far as can be told without a tokenizer."""
        if isinstance(self.content, list):
            return len(self.content)
        text = self.content if isinstance(self.content, str) else str(self.content.messages)
        return len(text) // _CHARACTERS_A_TOKEN + 1


def text_documents(chunks: Iterable[str]) -> Iterator[Document]:
    """One text, in runs. A blank one gives none."""
    runs = split_runs(chunks)
    held = next(runs, "")
    is_blank = not held.strip()
    for run in runs:
        yield Document(held, continues=True)
        held, is_blank = run, False
    if not is_blank:
        yield Document(held)
