"""Tells what kind a file is, and which files of a folder are data."""

import itertools
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from .documents import Document, text_documents
from .json_records import looks_like_json, read_json
from .records import read_records
from .splits import SplitChoice
from .tables import looks_like_table, read_arrow, read_csv
from .text import DECOMPRESSORS, read_chunks

_JSON, _TABLES = {".json", ".jsonl", ".ndjson"}, {".csv", ".tsv"}
_PARQUET, _ARROW = {".parquet", ".pq"}, {".arrow", ".feather"}
SUFFIXES = {".txt", ".raw", ".md", *_JSON, *_TABLES, *_PARQUET, *_ARROW, *DECOMPRESSORS}
_NOT_DATA = re.compile(
    r"\..*|~\$.*|.*~|__MACOSX|__pycache__|thumbs\.db|desktop\.ini|(readme|licen[cs]e)(\.\w+)?"
    r"|(dataset_infos?|dataset_dict|state)\.json",
    re.IGNORECASE,
)
_SPLIT = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev)(?![a-z])")


def read_file(path: Path, column: str | None) -> Iterator[Document]:
    kind = Path(path.stem if path.suffix.lower() in DECOMPRESSORS else path).suffix.lower()
    if kind in _PARQUET | _ARROW:
        return read_records(read_arrow(path, kind in _PARQUET, column), column)
    rest = read_chunks(path)
    first = list(itertools.islice(rest, 2))
    start, chunks = "".join(first[:1]), itertools.chain(first, rest)
    if kind in _JSON or looks_like_json(start, len(first) < 2, kind not in _TABLES):
        return read_records(read_json(chunks, str(path)), column)
    if kind in _TABLES or column or looks_like_table(start):
        return read_records(read_csv(chunks, str(path), column), column)
    return text_documents(chunks)


def files_in(folder: Path, choice: SplitChoice) -> list[Path]:
    """In the order of their names. Where every name tells a split, those of one split."""
    if choice.subset:
        folder = folder / choice.subset
    files, splits = list(_walk(folder)), defaultdict(list)
    for path in files:
        found = _SPLIT.findall(path.relative_to(folder).as_posix().lower())
        splits[found[-1] if found else ""].append(path)
    if "" in splits and not choice.split:
        if len(named := sorted(filter(None, splits))) > 1:
            warnings.warn(
                f"fp4kit: reading all of {folder}, with the splits {named}, because "
                f"{splits[''][0].name} belongs to none. To read one, name it as the split",
                stacklevel=1,
            )
        return files
    splits.pop("", None)
    return choice.pick(splits, str(folder)) if files else []


def _walk(folder: Path) -> Iterator[Path]:
    def fail(error: OSError) -> None:
        raise error

    seen = set[str]()  # a link may lead back to a folder above it
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not _NOT_DATA.fullmatch(name))
        yield from (Path(parent, name) for name in sorted(names) if not _NOT_DATA.fullmatch(name))
