"""Each kind of file gives the texts that were put in it, or a message that names the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import sys

import datasets
import pyarrow
import pytest
from pyarrow import feather, parquet

from fp4kit.offline.data import json_records, open_data

TEXTS = ['The caf\u00e9, and "all" of it.', "Two; lines\nof\ttext | here.", "text", "NA", "007"]
ROWS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
DEEP = "[" * 100_000 + "]" * 100_000


def read(source, **options):
    return [each.content for each in open_data(source, **options).documents]


def table(header=("id", "text"), **dialect):
    file = io.StringIO()
    rows = [row[-len(header) :] for row in enumerate(TEXTS)]
    csv.writer(file, lineterminator="\n", **dialect).writerows([header, *rows])
    return file.getvalue()


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("name", ["data.csv", "data.TSV"])
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\r"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_table_is_read_however_it_was_saved(separator, name, encoding, newline, tmp_path):
    content = table(delimiter=separator) + f"\n{separator}\n"
    (tmp_path / name).write_text(content, encoding, newline=newline)
    assert read(tmp_path / name) == TEXTS


@pytest.mark.filterwarnings("ignore:fp4kit. reading the column")
@pytest.mark.parametrize("header", [("id", " Text "), ("", "text"), ("id", "review"), ("", "body")])
@pytest.mark.parametrize("top", ["", "sep=,\n", "A report,\n,\n", "# Made today\n# By us\n"])
def test_a_header_is_found_below_a_title(top, header, tmp_path):
    (tmp_path / "data.csv").write_text(top + table(header), "utf-8")
    assert read(tmp_path / "data.csv") == TEXTS


def test_in_a_table_of_one_column_a_comma_is_text(tmp_path):
    texts = ["At first it was all plain", *(f"Yes, line {n} is rather long" for n in range(30))]
    (tmp_path / "data.csv").write_text("\n".join(["review", *texts]))
    with pytest.warns(UserWarning, match="reading the column 'review', the only one with text"):
        assert read(tmp_path / "data.csv") == texts


def test_an_ambiguous_table_is_refused_with_its_columns(tmp_path):
    (tmp_path / "data.csv").write_text("kind,body\nimage,A cat\ntext,A poem\nsound,A bell\n")
    with pytest.raises(ValueError, match=r"only \['kind', 'body'\]: name one of these"):
        read(tmp_path / "data.csv")
    assert read(tmp_path / "data.csv", column="body") == ["A cat", "A poem", "A bell"]
    with pytest.raises(ValueError, match=r"no column 'title', only \['kind', 'body'\]"):
        read(tmp_path / "data.csv", column="title")


@pytest.mark.parametrize(
    "content",
    [
        *(LINES, json.dumps(ROWS, indent=1), json.dumps(TEXTS), json.dumps({"text": TEXTS})),
        *("{}\nnull\n" + LINES, table(), "\n\n" + table(delimiter="|")),
    ],
    ids=["lines", "array", "strings", "columns", "empty lines", "table", "table with bars"],
)
def test_records_under_another_suffix_are_not_prose(content, tmp_path):
    (tmp_path / "data.txt").write_text(content, "utf-8")
    assert read(tmp_path / "data.txt") == TEXTS


@pytest.mark.parametrize(
    "text", ["[1] A note.\n", '"Hi," she said.\n"Bye."\n', "Well, text\nis.", "|id|text|\n|-|-|\n"]
)
def test_prose_that_starts_like_records_is_prose(text, tmp_path):
    (tmp_path / "data.txt").write_text(text)
    assert read(tmp_path / "data.txt") == [text]


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_a_compressed_file_is_read_unless_it_is_cut_short(suffix, module, tmp_path):
    for name, content in (("data.jsonl", LINES), ("data.csv", table(delimiter=";"))):
        path = tmp_path / f"{name}.{suffix}"
        path.write_bytes(module.compress(content.encode("utf-16")))
        assert read(path) == TEXTS
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises((ValueError, OSError), match=f"cannot read .*data.csv.{suffix}"):
        read(path)


@pytest.mark.parametrize(
    ("name", "write"), [("x.parquet", parquet.write_table), ("x.arrow", feather.write_feather)]
)
def test_parquet_and_arrow_are_read_unless_cut_short(name, write, tmp_path, monkeypatch):
    path = tmp_path / name
    write(pyarrow.Table.from_pylist([*ROWS, {"id": 9, "text": None}]), path)
    assert read(path) == TEXTS
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ValueError, match=f"cannot read .*{name}"):
        read(path)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ValueError, match=r"`data` extra: pip install (pyarrow|datasets)$"):
        read(path)


def test_a_folder_gives_its_files_in_order(tmp_path):
    (tmp_path / "b").mkdir()
    (tmp_path / "b" / "back").symlink_to(tmp_path)
    files = {"a.txt": "First.", "b/c.jsonl": LINES, "README.md": "About", ".DS_Store": "\0"}
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    assert read(tmp_path) == ["First.", *TEXTS]
    assert read(tmp_path, subset="b")[:5] == TEXTS
    with pytest.raises(ValueError, match="has no splits"):
        read(tmp_path / "a.txt", split="train")


def test_a_file_that_hides_a_folders_splits_is_named(tmp_path):
    for name in ("train.txt", "test.txt", "prepare.py"):
        (tmp_path / name).write_text(name)
    with pytest.warns(UserWarning, match=r"prepare\.py belongs to none"):
        assert len(read(tmp_path)) == 3
    assert read(tmp_path, split="train") == ["train.txt"]


def test_a_known_column_that_is_mostly_empty_hides_no_other(tmp_path):
    path = tmp_path / "data.csv"
    path.write_text("text,body\n,One.\n,Two.\nx,Three.\n")
    with pytest.raises(ValueError, match=r"nothing in \['text'\] but text in \['body'\]"):
        read(path)
    assert (read(path, column="text"), len(read(path, column="body"))) == (["x"], 3)
    path.write_text("text,source\n,web\nOne.,web\nTwo.,web\n")
    assert read(path) == ["One.", "Two."]


@pytest.mark.parametrize("home", ["folder", "hub"])
def test_a_data_set_gives_one_split(home, tmp_path, monkeypatch):
    splits = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("train", "test")}
    source = tmp_path
    if home == "folder":
        datasets.DatasetDict(splits).save_to_disk(tmp_path)
    else:  # the library streams a folder as it does a repository
        for name, rows in splits.items():
            rows.to_parquet(tmp_path / "data" / f"{name}-00000-of-00001.parquet")
        source, load = "some/data", datasets.load_dataset
        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / ".cache")
        monkeypatch.setattr(
            datasets,
            "load_dataset",
            lambda name, *rest, **options: load({source: str(tmp_path)}[name], *rest, **options),
        )
        with pytest.raises(ValueError, match="some/other is no file here, and cannot be read from"):
            read("some/other")
    assert read(source) == ["train"]
    assert read(source, purpose="text") == read(source, split="test") == ["test"]
    with pytest.raises(ValueError, match=r"no split 'dev': name one of \['test', 'train'\]"):
        read(source, split="dev")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("x.csv", "id,text\n1,One\n2,Two, unquoted\n", "line 3, has 3 cells, but the header has 2"),
        ("x.csv", 'id,text\n1,"Open\n2,Two\n', "line 2, is not a row of a table"),
        ("x.csv", "text,text\nOne,Two\n", "two columns named 'text'"),
        ("x.csv", "id,text\n", "is empty"),
        ("x.txt", "Caf\udce9 au lait", "is not utf-8 text, after 'Caf'"),
        ("x.xlsx", "PK\3\4\24\0\0\0", "holds NUL bytes"),
        ("x.json", DEEP, "nested too deeply"),
        ("x.txt", DEEP, "nested too deeply"),
        ("x.jsonl", LINES + f'{{"text": {DEEP}}}', "line 6, is nested too deeply"),
        ("x.txt", '{"a":' * 100_000, "nested too deeply"),
        ("x.csv", f"messages\n{DEEP}", "line 2, is nested too deeply"),
    ],
    ids=lambda value: ascii(value[:12]),
)
def test_a_bad_file_is_refused_by_name(name, content, cause, tmp_path):
    (tmp_path / name).write_text(content, errors="surrogateescape")
    with pytest.raises(ValueError, match=f"{name}.*{cause}"):
        read(tmp_path / name)


def test_a_record_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(json_records, "LONGEST_RECORD", 100_000)
    (tmp_path / "x.json").write_text(json.dumps([{"text": "a" * 90_000}] * 4))
    assert read(tmp_path / "x.json") == ["a" * 90_000] * 4
    (tmp_path / "x.json").write_text(json.dumps([{"text": "a" * 300_000}]))
    with pytest.raises(ValueError, match="a record of over 100000 characters"):
        read(tmp_path / "x.json")
