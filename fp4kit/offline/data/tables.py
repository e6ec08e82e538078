"""The rows of CSV, TSV, Parquet and Arrow files."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from .extras import import_extra
from .records import Placed, columns_to_read
from .text import LONGEST_RECORD

CsvDialect = dict[str, Any]
_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\x1f"  # in a table of one column, a comma is text
_HEADER_WITHIN = 20  # the lines to search, as a title may come first
_ROW_OF_NAMES = re.compile(r'\s*+(?!\|)([\w"]*+[,;|]|[\w "]*+\t)++[\w"]*+\n')
_WORDS_IN_A_NAME = 3
_BATCH_ROWS = 64


def looks_like_table(start: str) -> bool:
    """Whether the first line names columns that we read, as in a spreadsheet saved as .txt."""
    found = _ROW_OF_NAMES.match(start[:1000])
    return bool(found and columns_to_read(re.split(r'[,;|\t"\n]', found[0]), None))


def read_csv(chunks: Iterable[str], name: str, column: str | None) -> Iterator[Placed]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_RECORD))
    lines = _lines(chunks, name)
    top = list(itertools.islice(lines, _HEADER_WITHIN))
    start, dialect = _find_header(top, column)
    rows = csv.reader(itertools.chain(top[start:], lines), strict=True, **dialect)
    header, line = list[str](), start + 1
    try:
        for row in rows:
            place, line = f"{name}, line {line},", start + rows.line_num + 1
            if not _width(row):
                continue
            if not header:
                header = [cell.strip() for cell in row]
                _check_unique(header, column, place)
            elif _width(row) > len(header) or len(row) < _width(header):
                raise ValueError(
                    f"{place} has {len(row)} cells, but the header has {len(header)}. Text that "
                    f"holds {dialect['delimiter']!r} or a line break must be in double quotes."
                )
            elif row != header:  # files that were joined repeat it
                cells = enumerate(zip(header, row, strict=False), 1)
                yield place, {key or f"column {number}": cell for number, (key, cell) in cells}
    except csv.Error as error:
        raise ValueError(
            f"{name}, line {line}, is not a row of a table: {error}. A cell that opens with a "
            "double quote must close with one, and double those inside it."
        ) from None


def _width(row: list[str]) -> int:
    """Without the empty cells at its end."""
    return max((index + 1 for index, cell in enumerate(row) if cell.strip()), default=0)


def _check_unique(header: list[str], column: str | None, place: str) -> None:
    for name in columns_to_read(header, column):
        if header.count(name) > 1:
            raise ValueError(f"{place} has two columns named {name!r}: rename one")


def _find_header(lines: list[str], column: str | None) -> tuple[int, CsvDialect]:
    """The first line that names columns to read, or else that heads rows as wide as itself.

    Titles are narrower than their table. Below a line that is not, "text" is a cell like any other.
    """
    candidates, widest = [], 0
    for index, line in enumerate(lines):
        if not line.strip() or line.startswith("sep="):  # Excel's hint: the header tells as much
            continue
        dialect = _dialect_of(line, column)
        cells = next(csv.reader([line], **dialect))
        if columns_to_read(cells, column) and widest < max(len(cells), 2):
            return index, dialect
        candidates.append((index, dialect))
        widest = max(widest, sum(bool(cell.strip()) for cell in cells))
    heading = (each for each in candidates if _heads_its_rows(lines[each[0] :], each[1]))
    return next(itertools.chain(heading, candidates), (0, {"delimiter": ","}))


def _dialect_of(header: str, column: str | None) -> CsvDialect:
    def rank(dialect: CsvDialect) -> tuple[bool, int]:
        cells = next(csv.reader([header], **dialect))
        return bool(columns_to_read(cells, column)), len(cells)

    # A quote after a space opens a cell only if the space is skipped.
    dialects: list[CsvDialect] = [
        {"delimiter": each, "skipinitialspace": header.count(each) == header.count(f"{each} ") > 0}
        for each in _SEPARATORS
    ]
    best = max(dialects, key=rank)
    return best if rank(best)[1] > 1 else {"delimiter": _NO_SEPARATOR}


def _heads_its_rows(lines: list[str], dialect: CsvDialect) -> bool:
    header, *rest = csv.reader(lines, **dialect)
    rows = list(filter(_width, rest))
    rows = rows[:-1] or rows  # the last may be cut short
    words = [len(cell.split()) for cell in header[: _width(header)]]
    # pandas gives its index no name.
    is_named = len(words) > 1 and all(words[1:]) and max(words) <= _WORDS_IN_A_NAME
    fits = all(_width(row) <= _width(header) and len(row) >= _width(header) for row in rows)
    return is_named and fits and bool(rows)


def _lines(chunks: Iterable[str], name: str) -> Iterator[str]:
    line = ""
    for chunk in chunks:
        for piece in io.StringIO(chunk):
            line += piece
            if len(line) > LONGEST_RECORD:
                raise ValueError(f"{name} has a line of over {LONGEST_RECORD} characters")
            if line.endswith("\n"):
                yield line.removeprefix("\ufeff")
                line = ""
    yield line


def read_arrow(path: Path, is_parquet: bool, column: str | None) -> Iterator[Placed]:
    arrow = import_extra("pyarrow", str(path))
    try:
        with path.open("rb") as file:
            batches = _parquet_batches(file, column) if is_parquet else _ipc_batches(arrow, file)
            for index, row in enumerate(arrow_rows(batches)):
                yield f"{path}, row {index + 1},", row
    except (arrow.ArrowException, OSError) as error:
        raise ValueError(f"cannot read {path}: {' '.join(str(error).split())}") from None


def arrow_rows(batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        for start in range(0, len(batch), _BATCH_ROWS):
            yield from batch.slice(start, _BATCH_ROWS).to_pylist()


def _parquet_batches(file: Any, column: str | None) -> Iterator[Any]:
    parquet = import_extra("pyarrow.parquet", file.name)
    table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    columns = columns_to_read(table.schema_arrow.names, column) or None
    return table.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False)


def _ipc_batches(arrow: Any, file: Any) -> Iterator[Any]:
    """`datasets` saves Arrow's stream format, and Feather is its file format."""
    if not file.peek(6).startswith(b"ARROW1"):
        return arrow.ipc.open_stream(file)
    table = arrow.ipc.open_file(file)
    return map(table.get_batch, range(table.num_record_batches))
