"""Finds the text, conversation or token ids in a record, whatever file or object it came from."""

import contextlib
import itertools
import json
import operator
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from .conversations import Conversation, is_message, read_messages
from .documents import Document, text_documents

Placed = tuple[str, Any]  # a record, after the place that an error should name
RecordFields = dict[str, Any]
_ROWS_TO_JUDGE_BY = 100
_LETTER_IN_A_NUMBER = re.compile(r"(?<=\d)([eE](?=[-+]?\d)|T(?=\d)|Z$)")  # 1e-3, or an ISO time
_SPELLED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""")


class RecordLayout(NamedTuple):
    """A kind of record."""

    needs: tuple[str, ...]
    may_have: tuple[str, ...]
    read: Callable[[RecordFields, str], Iterator[Document]]  # takes the fields in this order


def read_records(records: Iterable[Placed], column: str | None) -> Iterator[Document]:
    rest = ((place, each) for place, each in records if each is not None and not _is_void(each))
    first = list(itertools.islice(rest, 1))
    if first and not column and _is_unknown(first[0][1]):
        first += itertools.islice(rest, _ROWS_TO_JUDGE_BY)
        column = _only_text_column(first)
    elif first and not column and _hidden_columns(first[0][1]):
        first += itertools.islice(rest, _ROWS_TO_JUDGE_BY)
        _check_mostly_filled(first)
    for place, record in itertools.chain(first, rest):
        if column and not isinstance(record, Mapping):
            raise ValueError(f"{place} has no columns, so none named {column!r}")
        try:
            yield from _read(record, place, column)
        except RecursionError:
            raise ValueError(f"{place} is nested too deeply") from None


def columns_to_read(names: Iterable[Any], column: str | None) -> list[Any]:
    """Those of a table's columns that matter. None do if its layout is unknown."""
    names = list(names)
    keys = set(map(_key, names))
    layouts = [each for each in _layouts(column) if keys.issuperset(each.needs)]
    wanted = {key for each in layouts for key in (*each.needs, *each.may_have)}
    return [name for name in names if _key(name) in wanted]


def _key(name: Any) -> str:
    return str(name).strip().lower()


def _is_void(record: Any) -> bool:
    return isinstance(record, Mapping) and not record


def _is_unknown(record: Any) -> bool:
    return isinstance(record, Mapping) and not columns_to_read(record, None)


def _only_text_column(records: list[Placed]) -> str | None:
    """The one column that holds more than numbers, if there is just one."""
    if not all(_is_unknown(record) for _, record in records):
        return None
    cells: dict[Any, list[Any]] = defaultdict(list)
    for _, record in records:
        for name, value in record.items():
            if not _is_empty(value):
                cells[name].append(value)
    names = [name for name in cells if any(map(_holds_text, cells[name]))]
    if len(names) > 1:  # a column of numbers may have a stray "N/A" or "Total"
        names = [n for n in names if 2 * sum(map(_holds_text, cells[n])) >= len(cells[n])]
    if len(names) != 1:
        return None
    (name,) = names
    warnings.warn(f"fp4kit: reading the column {name!r}, the only one with text", stacklevel=1)
    return str(name)


def _hidden_columns(record: Any) -> list[Any]:
    """Those with text, where the columns that we would read are all empty."""
    known = columns_to_read(record, None) if isinstance(record, Mapping) else []
    if not known or not all(_is_empty(record[name]) for name in known):
        return []
    return [name for name, value in record.items() if not _is_empty(value) and _holds_text(value)]


def _check_mostly_filled(records: list[Placed]) -> None:
    place, first = records[0]
    if 2 * sum(bool(_hidden_columns(record)) for _, record in records) > len(records):
        raise ValueError(
            f"{place} like most rows after it, has nothing in {columns_to_read(first, None)} but "
            f"text in {_hidden_columns(first)}: name one of these as the column"
        )


def _holds_text(value: Any) -> bool:
    if not isinstance(value, str):
        return isinstance(value, list | Mapping)
    return any(map(str.isalpha, _LETTER_IN_A_NUMBER.sub("", value)))


def _layouts(column: str | None) -> list[RecordLayout]:
    if not column:
        return _LAYOUTS
    known = [each for each in _LAYOUTS if each.needs == (_key(column),)]
    return known or [RecordLayout((_key(column),), (), _named)]


def _read(value: Any, place: str, column: str | None = None) -> Iterator[Document]:
    if isinstance(value, tuple):
        value = _without_labels(value)
    elif hasattr(value, "ids"):  # the tokenizers library's Encoding
        value = {"input_ids": value.ids, "attention_mask": value.attention_mask}
    value = _plain(value)
    if isinstance(value, str):
        yield from text_documents([value])
    elif isinstance(value, Mapping):
        yield from _read_fields(value, place, column)
    elif isinstance(value, list) and value and is_message(value[0]):
        yield Document(Conversation(read_messages(value, place), place))
    elif _is_batch(value) or (isinstance(value, list) and value and isinstance(value[0], Mapping)):
        for each in value:
            yield from _read(each, place)
    elif value is not None and (ids := _integers(value, place)):
        yield Document(ids)


def _read_fields(record: Mapping[Any, Any], place: str, column: str | None) -> Iterator[Document]:
    # Of two names that differ only in case, the one that is spelled as asked for counts.
    names = sorted(record, key=lambda name: (name == column, name == _key(name)))
    found = {_key(name): record[name] for name in names}
    layouts = [each for each in _layouts(column) if found.keys() >= set(each.needs)]
    if not layouts:
        lack = f"no column {column!r}" if column else 'neither "text" nor "messages"'
        shown = [name[:40] if isinstance(name, str) else name for name in list(record)[:30]]
        raise ValueError(f"{place} has {lack}, only {shown}: name one of these as the column")
    for layout in layouts:
        fields = {key: _plain(found.get(key)) for key in (*layout.needs, *layout.may_have)}
        if not all(_is_empty(fields[key]) for key in layout.needs):
            for row in _rows(fields, place):
                yield from layout.read(row, place)
            return


def _rows(fields: RecordFields, place: str) -> Iterator[RecordFields]:
    """The record itself, or each row of a batch such as a tokenizer gives."""
    first = next(iter(fields.values()))
    if not _is_batch(first):
        yield fields
        return
    given = {key: value for key, value in fields.items() if value is not None}
    if any(not isinstance(each, list) or len(each) != len(first) for each in given.values()):
        raise ValueError(f"{place} has columns of different lengths: {list(given)}")
    for values in zip(*given.values(), strict=True):
        yield fields | dict(zip(given, map(_plain, values), strict=True))


def _named(fields: RecordFields, place: str) -> Iterator[Document]:
    (value,) = fields.values()
    is_spelled = isinstance(value, str) and _SPELLED_MESSAGES.match(value)
    return _read(_decoded(value, place) if is_spelled else value, place)


def _chat(fields: RecordFields, place: str) -> Iterator[Document]:
    messages, system, tools = fields.values()
    if not _is_empty(messages := _decoded(messages, place)):
        turns = read_messages(messages, place)
        if isinstance(system, str) and system.strip() and turns[0]["role"] != "system":
            turns.insert(0, {"role": "system", "content": system})
        yield Document(Conversation(turns, place, _decoded(tools, place) or None))


def _token_ids(fields: RecordFields, place: str) -> Iterator[Document]:
    row, mask = (_decoded(each, place) for each in fields.values())
    ids = [] if row is None else _integers(row, place)
    if mask is not None:
        if len(ids) != len(kept := _integers(mask, place)):
            raise ValueError(f"{place} has {len(ids)} token ids, but a mask of {len(kept)}")
        ids = list(itertools.compress(ids, kept))
    return _read(ids, place)


def _instruction(fields: RecordFields, place: str) -> Iterator[Document]:
    instruction, answer, *context, system = _strings(fields, place)
    question = "\n\n".join(filter(str.strip, (instruction, *context)))
    turns = {"system": system, "user": question, "assistant": answer}
    if messages := [{"role": role, "content": text} for role, text in turns.items() if text]:
        yield Document(Conversation(messages, place, needs_template=False))


def _completion(fields: RecordFields, place: str) -> Iterator[Document]:
    """As TRL reads them: two texts are one text, and two lists of messages one conversation."""
    for key, value in fields.items():
        if isinstance(value, str) and _SPELLED_MESSAGES.match(value):
            fields[key] = _decoded(value, place)
    if not any(isinstance(each, list) for each in fields.values()):
        return _read("".join(_strings(fields, place)), place)
    turns = [
        message
        for role, each in zip(("user", "assistant"), fields.values(), strict=True)
        for message in (each if isinstance(each, list) else [{"role": role, "content": each or ""}])
    ]
    return _read(read_messages(turns, place), place)


# A record is read by the first of these that it has, and that is not empty.
_LAYOUTS = [
    RecordLayout(("messages",), ("system", "tools"), _chat),
    RecordLayout(("text",), (), lambda fields, place: _read(fields["text"], place)),
    RecordLayout(("input_ids",), ("attention_mask",), _token_ids),
    RecordLayout(("conversations",), ("system", "tools"), _chat),
    RecordLayout(("conversation",), ("system", "tools"), _chat),
    RecordLayout(("instruction", "output"), ("input", "system"), _instruction),
    RecordLayout(("instruction", "response"), ("input", "context", "system"), _instruction),
    RecordLayout(("prompt", "completion"), (), _completion),
    RecordLayout(("prompt", "response"), ("system",), _instruction),
]


def _without_labels(parts: tuple[Any, ...]) -> Any:
    """A data set's (inputs, labels), or (inputs, mask, labels)."""
    if parts and getattr(parts[0], "ndim", 0) > 0:
        alike = (each for each in parts[1:] if getattr(each, "shape", None) == parts[0].shape)
        mask = next((each for each in alike if ((each == 0) | (each == 1)).all()), None)
        return {"input_ids": parts[0], "attention_mask": mask}
    return [each for each in parts if isinstance(each, str)] or list(parts)


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str | list) and not value)


def _is_batch(value: Any) -> bool:
    if not isinstance(value, list):
        return False
    first = next((each for each in value if each is not None), None)
    return isinstance(first, str | list | tuple) or getattr(first, "ndim", 0) > 0


def _decoded(value: Any, place: str) -> Any:
    """A table's cell can hold a list only as JSON."""
    if not isinstance(value, str) or value.lstrip()[:1] not in "[":
        return value
    try:
        return json.loads(value) if value.strip() else None
    except ValueError as error:
        raise ValueError(
            f"{place} has {value[:30]!r} where a list should be, and that is not JSON: {error}"
        ) from None


def _strings(fields: RecordFields, place: str) -> list[str]:
    for key, value in fields.items():
        if not isinstance(value, str | int | float | None):
            raise ValueError(f"{place} has a {key!r} that is not text")
    return ["" if value is None else str(value) for value in fields.values()]


def _integers(row: Any, place: str) -> list[int]:
    if not isinstance(row, bytes | bytearray):
        with contextlib.suppress(TypeError):
            ids = list(map(operator.index, row))
            if all(abs(each) < 2**63 for each in (min(ids, default=0), max(ids, default=0))):
                return ids
    raise ValueError(f"{place} is neither text nor a list of token ids")
