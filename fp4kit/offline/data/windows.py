"""Lays documents end to end, and cuts them into windows of token ids."""

import dataclasses
import functools
import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from .conversations import Conversation
from .documents import Document
from .held_out import held_out
from .reader import Data
from .sampling import hold
from .text import split_runs

_SURPLUS = 16  # how many times the needed tokens are tokenized, to spread the windows over


def first_windows(data: Data, load_tokenizer: Callable[[], Any], count: int, length: int) -> Tensor:
    """For scoring: the start of the data, [count, length]. A window gets no special tokens."""
    tokenizer, needed = functools.cache(load_tokenizer), count * length
    ids, separator = list[int](), list[int]()
    for document in data.documents:
        ids += separator
        if isinstance(document.content, list):
            ids += document.content
        else:
            ids += _start_of(_runs(document, data.documents, tokenizer()), tokenizer(), needed)
        if len(ids) >= needed:
            return torch.tensor(ids[:needed], device="cpu").view(count, length)
        separator = _separator(Document(document.content), tokenizer)
    raise ValueError(
        f"the text has {len(ids)} tokens, but {count} windows of {length} need {needed}. "
        "Give more text, or fewer or shorter windows."
    )


def spread_windows(
    data: Data,
    load_tokenizer: Callable[[], Any],
    count: int | None,
    length: int | None,
    usual: tuple[int, int],
    limit: int | None = None,
) -> tuple[Tensor, Tensor]:
    """For calibration: up to `count` windows from all over the data, and some that are held out.

    Where the tokenizer starts a text with a special token, each window of text starts with it too.

    Args:
        usual: the count and length if none is given, and the data is not cut into windows already.
        limit: the model's, on a window's length.
    """
    first = next(data.documents)
    data = dataclasses.replace(data, documents=itertools.chain([first], data.documents))
    widest = length or max(usual[1], _row_length([first, first]) or 0)
    documents, is_whole = hold(data, _SURPLUS * (count or usual[0]) * widest)
    if not length and (row := _row_length(documents)):
        usual = (len(documents) if is_whole else usual[0], row)
    count, length = count or usual[0], length or min(usual[1], limit or usual[1])
    tokenizer = functools.cache(load_tokenizer)
    ids = _encode_sample(documents, tokenizer, _SURPLUS * count * length)
    if len(ids) < length:
        raise ValueError(
            f"the calibration data has {len(ids)} tokens, too few for one window of {length}"
        )
    whole = ids[: len(ids) // length * length].view(-1, length)
    if not all(isinstance(each.content, list) for each in documents):
        whole = _with_first_token(whole, tokenizer())
    windows = evenly(whole, count)
    return windows, held_out(whole, windows)


def evenly(windows: Tensor, count: int) -> Tensor:
    """Up to `count` of them."""
    kept = min(count, len(windows))
    return windows[[index * len(windows) // kept for index in range(kept)]]


def _row_length(documents: list[Document]) -> int | None:
    """Of token ids that come already cut into windows."""
    is_cut = all(isinstance(each.content, list) and not each.continues for each in documents)
    lengths = {each.size for each in documents} if is_cut and len(documents) > 1 else set()
    return lengths.pop() if len(lengths) == 1 else None


def _encode_sample(documents: list[Document], tokenizer: Callable[[], Any], tokens: int) -> Tensor:
    """Documents drawn at random until they have so many tokens, then put back in their order."""
    encoded, count = {}, 0
    for index in random.Random(0).sample(range(len(documents)), len(documents)):
        document, ids = documents[index], list[int]()
        if isinstance(document.content, list):
            ids += document.content
        else:
            for run in _runs(Document(document.content), iter(()), tokenizer()):
                ids += _tokenize(run, tokenizer())
                if len(ids) >= tokens:
                    break
        encoded[index] = ids + (_separator(document, tokenizer) * (index < len(documents) - 1))
        # One long sequence of ids costs no tokenizing, so all its pieces are kept.
        is_piece = isinstance(document.content, list) and document.continues
        if (count := count + len(encoded[index])) >= tokens and not is_piece:
            break
    return torch.tensor(
        [each for index in sorted(encoded) for each in encoded[index]], device="cpu"
    )


def _runs(document: Document, following: Iterator[Document], tokenizer: Any) -> Iterator[str]:
    """Of a text or a conversation, to its end."""
    if isinstance(document.content, Conversation):
        yield from split_runs([document.content.render(tokenizer)])
        return
    for each in itertools.chain([document], following):
        yield str(each.content)
        if not each.continues:
            return


def _start_of(runs: Iterable[str], tokenizer: Any, needed: int) -> list[int]:
    """At least `needed` tokens, or all, as tokenizing the whole text would give them.

    A cut can change the tokens before it, so the text is doubled until those needed stay the same.
    """
    text, done, ids = "", 0, list[int]()
    for run in runs:
        text += run
        if len(text) >= 2 * done:
            earlier, ids, done = ids, _tokenize(text, tokenizer), len(text)
            if len(earlier) >= needed and earlier[:needed] == ids[:needed]:
                break
    return ids if done == len(text) else _tokenize(text, tokenizer)


def _tokenize(text: str, tokenizer: Any) -> list[int]:
    text = text.encode(errors="replace").decode()  # JSON can hold half an emoji
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def _separator(document: Document, tokenizer: Callable[[], Any]) -> list[int]:
    """The end-of-text token after a text. A chat template ends its conversations itself."""
    content = document.content
    if document.continues or isinstance(content, list):
        return []
    is_text = isinstance(content, str) or content.is_plain_for(tokenizer())
    return [tokenizer().eos_token_id] if is_text and tokenizer().eos_token_id is not None else []


def adds_start_token(tokenizer: Any) -> bool:
    return bool(tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id])


def _with_first_token(windows: Tensor, tokenizer: Any) -> Tensor:
    if not adds_start_token(tokenizer):
        return windows
    start = tokenizer.bos_token_id
    shifted = torch.nn.functional.pad(windows[:, :-1], (1, 0), value=start)
    return windows.where(windows[:, :1] == start, shifted)
