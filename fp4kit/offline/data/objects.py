"""The records of Python objects: lists, tensors, tables, data sets, loaders and iterators."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sized
from numbers import Integral
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from .conversations import is_message
from .documents import Document
from .records import read_records
from .tables import arrow_rows

_MOST_ROWS = 10_000  # a data set up to this size is read whole, and a larger one is sampled
_IDS_AT_ONCE = 4096


def rows_of(data: Any) -> Iterable[Any]:
    """A collection if all of it is to be read, and otherwise an iterator."""
    if isinstance(data, Mapping) or hasattr(data, "ids"):  # a tokenizer's output, or columns
        return [data]
    if isinstance(data, DataLoader):
        return _loaded_rows(data)
    if hasattr(data, "itertuples"):  # pandas: iterating it gives the names of its columns
        return data.astype(object).where(data.notna(), None).to_dict("records")
    if hasattr(data, "to_batches"):
        return list(arrow_rows(data.to_batches()))
    if hasattr(data, "tolist"):
        return data.tolist()
    if isinstance(data, list | tuple | range | set):
        return data
    if not isinstance(data, bytes | bytearray):
        if _is_indexed(data):
            return _indexed_rows(data)
        if isinstance(data, Iterable):
            return iter(data)
    raise TypeError(
        "calibration must be a file, or a list of strings or of token ids, "
        f"not {type(data).__name__}"
    )


def read_rows(rows: Iterable[Any], name: str, column: str | None) -> Iterator[Document]:
    rest = iter(rows)
    first = list(itertools.islice(rest, 1))
    items = itertools.chain(first, rest)
    if first and isinstance(first[0], Integral):
        return _one_sequence(items, name)
    if first and is_message(first[0]) and isinstance(rows, Sized):
        return read_records([(name, list(items))], column)
    return read_records(((f"item {n} of {name}", each) for n, each in enumerate(items)), column)


def _one_sequence(ids: Iterator[Any], name: str) -> Iterator[Document]:
    while piece := list(itertools.islice(ids, _IDS_AT_ONCE)):
        for document in read_records([(name, piece)], None):
            yield Document(document.content, continues=True)


def _is_indexed(data: Any) -> bool:
    is_stream = isinstance(data, IterableDataset)
    return hasattr(data, "__getitem__") and isinstance(data, Sized) and not is_stream


def _indexed_rows(data: Any) -> Iterable[Any]:
    if len(data) <= _MOST_ROWS:
        return [data[index] for index in range(len(data))]
    order = torch.randperm(len(data), generator=torch.Generator().manual_seed(0), device="cpu")
    return (data[int(index)] for index in order.numpy())


def _loaded_rows(loader: DataLoader[Any]) -> Iterator[Any]:
    """torch's own collation transposes lists of token ids, so rows are taken from before it."""
    if loader.collate_fn is not default_collate or loader.batch_sampler is None:
        return iter(loader)
    if isinstance(loader.dataset, IterableDataset):
        return iter(loader.dataset)
    return (loader.dataset[index] for batch in loader.batch_sampler for index in batch)
