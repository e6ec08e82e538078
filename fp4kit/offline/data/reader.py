"""The one way in for `quantize` and `eval`."""

import errno
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from torch.utils.data import Dataset

from .documents import Document
from .files import files_in, read_file
from .hub import is_hub_name, read_hub
from .objects import read_rows, rows_of
from .records import read_records
from .splits import SplitChoice

DataSource = str | os.PathLike[str] | Iterable[Any] | Dataset[Any]


@dataclass(frozen=True)
class Data:
    """Its documents can be read once, and there is at least one."""

    documents: Iterator[Document]
    home: Literal["memory", "disk", "stream"]  # a stream may have no end
    name: str | None = None  # of the file, folder or hub data set
    parts: Mapping[str, str | None] = field(default_factory=dict)  # the column, split and subset


def open_data(
    source: DataSource,
    purpose: Literal["calibration", "text"] = "calibration",
    column: str | None = None,
    split: str | None = None,
    subset: str | None = None,
) -> Data:
    """Reads as far as the first document, so that most faults show at once."""
    choice = SplitChoice(split, subset, "train" if purpose == "calibration" else "test")
    if isinstance(source, str | os.PathLike):
        name, data = os.fspath(source), _open_named(source, purpose, column, choice)
    else:
        name = f"the {purpose} data"
        data = _open_object(source, name, column, choice)
    if (first := next(data.documents, None)) is None:
        raise ValueError(f"{name} is empty")
    path = os.path.expanduser(source) if isinstance(source, str | os.PathLike) else None
    parts = {"column": column, "split": split, "subset": subset}
    return Data(itertools.chain([first], data.documents), data.home, path, parts)


def _open_named(
    source: str | os.PathLike[str], purpose: str, column: str | None, choice: SplitChoice
) -> Data:
    name = os.path.expanduser(source)
    if os.path.isdir(name):
        files = files_in(Path(name), choice)
        return Data((each for path in files for each in read_file(path, column)), "disk")
    if os.path.exists(name):
        choice.refuse(name)
        return Data(read_file(Path(name), column), "disk")
    if isinstance(source, str) and is_hub_name(name):
        return Data(read_records(read_hub(name, choice), column), "stream")
    raise FileNotFoundError(
        f"cannot read the {purpose} file {name[:200]!r}: {os.strerror(errno.ENOENT)}"
    )


def _open_object(source: Any, name: str, column: str | None, choice: SplitChoice) -> Data:
    parts = list(source.values()) if isinstance(source, Mapping) else []
    if parts and all(hasattr(each, "features") for each in parts):  # a DatasetDict
        source, choice = choice.pick(source, name), SplitChoice(None, choice.subset, "")
    choice.refuse(name)
    rows = rows_of(source)
    return Data(read_rows(rows, name, column), "memory" if isinstance(rows, Sized) else "stream")
