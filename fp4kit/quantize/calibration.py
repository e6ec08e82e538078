"""Calibration data, as users have it, cut into windows of token ids."""

import contextlib
import itertools
import json
import operator
import random
import re
from collections.abc import Iterable, Mapping
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..checkpoints.text import read_text

Calibration = str | PathLike[str] | Iterable[Any]
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_LOOKS_LIKE_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')
# Long text is tokenized in runs of whole lines, so that a large file need not be tokenized whole.
_RUN_OF_LINES = re.compile(r".{1,100000}[^\n]*\n?", re.DOTALL)
_SURPLUS = 16  # times the tokens needed are read, and the windows spread evenly over those


class _Continuation(str):
    """Text that goes on in the next document, with no separator."""


def read_documents(calibration: Calibration) -> list[Any]:
    """Texts, conversations (mappings with "messages") and lists of token ids. Never empty."""
    if isinstance(calibration, str | PathLike):
        name, records = str(calibration), _read_file(Path(calibration))
    elif isinstance(calibration, Iterable) and not isinstance(calibration, Mapping | bytes):
        items = list(calibration.tolist() if hasattr(calibration, "tolist") else calibration)
        items = [items] if items and isinstance(items[0], Integral) else items
        name = "the calibration data"
        records = [(f"item {index} of {name}", item) for index, item in enumerate(items)]
    else:
        raise TypeError(
            "calibration must be a file, or a list of strings or of token ids, "
            f"not {type(calibration).__name__}"
        )
    documents = [part for place, each in records for part in _documents(each, place)]
    if not documents:
        raise ValueError(f"{name} is empty")
    return documents


def _read_file(path: Path) -> list[tuple[str, Any]]:
    """Records, each after the place that an error should name."""
    try:
        text = read_text(path)
    except OSError as error:
        raise type(error)(
            f"cannot read the calibration file {str(path)[:200]!r}: {error.strerror}"
        ) from None
    if path.suffix.lower() not in _JSON_SUFFIXES and not _LOOKS_LIKE_JSON.match(text):
        return [(str(path), text)]
    records, decoder, position, line = list[tuple[str, Any]](), json.JSONDecoder(), 0, 1
    # Value by value, so that an array or indented objects are read too. Files that were joined
    # keep their byte-order marks.
    while found := re.compile(r"[^\s\ufeff]").search(text, position):
        try:
            value, end = decoder.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            raise ValueError(f"{path}, line {error.lineno}, is not JSON: {error.msg}") from None
        place = f"{path}, line {line + text.count(chr(10), position, found.start())},"
        line, position = line + text.count("\n", position, end), end
        if _holds_records(value):
            records += [(f"{place} item {index},", each) for index, each in enumerate(value)]
        else:
            records.append((place, value))
    return records


def _holds_records(value: Any) -> bool:
    """Whether it is an array of records, and not one of token ids or of messages."""
    if not isinstance(value, list):
        return False
    return not any(isinstance(x, int) or (isinstance(x, dict) and "role" in x) for x in value[:1])


def _documents(record: Any, place: str) -> list[Any]:
    if isinstance(record, list) and record and isinstance(record[0], Mapping):
        record = {"messages": record}
    if isinstance(record, Mapping):
        if messages := record.get("messages"):
            if not isinstance(messages, list) or not all(
                isinstance(each, Mapping) and "role" in each for each in messages
            ):
                raise ValueError(
                    f'{place} has "messages" that are not a list of roles and contents'
                )
            return [{"messages": messages, "tools": record.get("tools"), "place": place}]
        key = next((key for key in ("text", "input_ids", "messages") if key in record), None)
        if key is None:
            raise ValueError(f'{place} has neither "text" nor "messages", only {list(record)}')
        mask, record = record.get("attention_mask"), record[key]
        if key == "input_ids" and mask is not None:
            ids, kept = _integers(record, place), _integers(mask, place)
            if len(ids) != len(kept):
                raise ValueError(f"{place} has {len(ids)} token ids, but a mask of {len(kept)}")
            record = list(itertools.compress(ids, kept))
    if record is None:
        return []
    if isinstance(record, str):
        *runs, last = _RUN_OF_LINES.findall(record) or [""]
        return [*map(_Continuation, runs), last] if record.strip() else []
    ids = _integers(record, place)
    return [ids] if ids else []


def _integers(row: Any, place: str) -> list[int]:
    if not isinstance(row, bytes | bytearray):
        with contextlib.suppress(TypeError):
            return list(map(operator.index, row.tolist() if hasattr(row, "tolist") else row))
    raise ValueError(f"{place} is neither text nor a list of token ids")


def cut_windows(documents: list[Any], tokenizer: Any, most: int, length: int) -> Tensor:
    """Up to `most` windows, [windows, length], spread over the documents laid end to end.

    Where the tokenizer starts a text with a special token, each window of text starts with it too.
    `tokenizer` may be None if all documents are token ids.
    """
    order = random.Random(0).sample(range(len(documents)), len(documents))
    encoded, count = {}, 0
    for index in order:
        encoded[index] = _encode(documents[index], tokenizer, index == len(documents) - 1)
        if (count := count + len(encoded[index])) >= _SURPLUS * most * length:
            break
    if count < length:
        raise ValueError(
            f"the calibration data has {count} tokens, too few for one window of {length}"
        )
    ids = torch.tensor(
        [token for index in sorted(encoded) for token in encoded[index]], device="cpu"
    )
    whole = ids[: count // length * length].view(-1, length)
    kept = min(most, len(whole))
    windows = whole[[index * len(whole) // kept for index in range(kept)]]
    if tokenizer is not None and tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]:
        shifted = torch.nn.functional.pad(windows[:, :-1], (1, 0), value=tokenizer.bos_token_id)
        windows = windows.where(windows[:, :1] == tokenizer.bos_token_id, shifted)
    return windows


def needs_tokenizer(documents: list[Any]) -> bool:
    return not all(isinstance(document, list) for document in documents)


def common_length(documents: list[Any]) -> int | None:
    """The length of token ids that come already cut into windows."""
    lengths = set(map(len, documents))
    is_cut = len(documents) > 1 and len(lengths) == 1 and not needs_tokenizer(documents)
    return lengths.pop() if is_cut else None


def _encode(document: Any, tokenizer: Any, is_last: bool) -> list[int]:
    if isinstance(document, list):
        return document
    text = document if isinstance(document, str) else _render(document, tokenizer)
    # JSON can hold half an emoji, which no tokenizer takes.
    text = text.encode(errors="replace").decode()
    ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    is_separated = type(document) is str and not is_last and tokenizer.eos_token_id is not None
    return [*ids, tokenizer.eos_token_id] if is_separated else ids


def _render(conversation: Mapping[str, Any], tokenizer: Any) -> str:
    from jinja2 import TemplateError

    messages, place = conversation["messages"], conversation["place"]
    if not tokenizer.chat_template:
        raise ValueError(
            f'{place} has "messages", but this model has no chat template: give "text" instead'
        )
    try:
        return tokenizer.apply_chat_template(messages, conversation["tools"], tokenize=False)
    except (TemplateError, TypeError, KeyError) as error:
        raise ValueError(f"{place} does not fit the model's chat template: {error}") from None
