"""Every layout of a data file gives the same records, and any other input a clear error."""

import csv
import gzip
import io
import json
import random

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from common.cli.errors import UserError
from common.data import tables
from common.data.records import BadRecord, read_records

ROWS = [{"query": '봄, "a"\nb', "response": "] ["}, {"query": "책", "response": "{;}"}]
KNOWN = ("query", "response", "text")


def read(path, **options):
    return [record.columns() for record in read_records(path, known_columns=KNOWN, **options)]


def as_csv(rows, separator=","):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([list(rows[0]), *(row.values() for row in rows)])
    return text.getvalue()


def dumps(value, **options):
    return json.dumps(value, ensure_ascii=False, **options)


def texts(rows):
    """The same rows under each name and in each layout."""
    lines = "".join(dumps(row) + "\n" for row in rows)
    by_column = {name: {str(index): row[name] for index, row in enumerate(rows)} for name in rows[0]}
    split = {"columns": list(rows[0]), "index": [0, 1], "data": [list(row.values()) for row in rows]}
    return {
        "lines.jsonl": lines,
        "lines.txt": lines,
        "array.json": dumps(rows),
        "array.txt": dumps(rows, indent=1),
        "wrapped.json": dumps({"version": 1, "data": rows}),
        "wrapped_indented.json": dumps({"data": rows}, indent=1),
        "wrapped_by_hand.json": '{"data": [\n' + ",\n".join(map(dumps, rows)) + "\n]}",
        "pandas.json": dumps(by_column),
        "pandas_index.json": dumps(dict(enumerate(rows))),
        "pandas_split.json": dumps(split),
        "a.csv": as_csv(rows),
        "excel.txt": as_csv(rows, "\t"),
    }


@pytest.mark.parametrize("encoding", ["utf-8", "cp949", "utf-16"])
def test_every_layout_gives_the_same_rows(encoding, tmp_path):
    for name, text in texts(ROWS).items():
        (tmp_path / name).write_bytes(text.encode(encoding))
        (tmp_path / f"{name}.gz").write_bytes(gzip.compress(text.encode(encoding)))
        assert read(tmp_path / name, encoding=encoding) == read(tmp_path / f"{name}.gz", encoding=encoding) == ROWS
        if encoding != "utf-8":
            with pytest.raises(UserError, match="--text_encoding"):
                read(tmp_path / name, encoding="utf-8")


def test_a_single_row_is_not_taken_for_a_wrapper(tmp_path):
    row = {"text": "a", "data": [{"b": 1}]}
    (tmp_path / "a.json").write_text(dumps(row))
    assert read(tmp_path / "a.json") == [row]


def test_documents_of_plain_text_and_a_bad_line_inside_one(tmp_path):
    (path := tmp_path / "a.txt").write_text("Well, then\nb\n\n\nc\n")
    assert read(path) == [{"text": text} for text in ("Well, then", "b", "c")]
    assert read(path, documents="blank_line") == [{"text": "Well, then\nb"}, {"text": "c"}]
    assert read(path, documents="file") == [{"text": "Well, then\nb\n\n\nc"}]
    path.write_text("a\nb\0\nc\n\nd")
    found = [(record.line, "NUL" in record.fault) for record in read_records(path, documents="blank_line")]
    assert found == [(1, True), (5, False)]


def test_tables_give_the_values_that_were_saved(tmp_path):
    kind = pa.struct({"a": pa.json_(), "b": pa.string()})
    plain = pa.struct({"a": pa.string(), "b": pa.string()})
    table = pa.table({"text": ['{"x": 1}'], "items": pa.array([[{"a": '{"x": null}'}]], pa.list_(plain))})
    table = table.cast(pa.schema({"text": pa.string(), "items": pa.list_(kind)}))
    pq.write_table(table, tmp_path / "a.parquet")
    pa.feather.write_feather(table, tmp_path / "file.arrow")
    with pa.ipc.new_stream(tmp_path / "stream.arrow", table.schema) as writer:
        writer.write_table(table)
    for name in ("a.parquet", "file.arrow", "stream.arrow"):
        assert read(tmp_path / name) == [{"text": '{"x": 1}', "items": [{"a": {"x": None}}]}]
        assert read(tmp_path / name, only_known=True) == [{"text": '{"x": 1}'}]


def test_parquet_is_batched_by_bytes_and_obeys_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "BATCH_BYTES", 50_000)
    monkeypatch.setattr(tables, "MAX_ROW_BYTES", 30_000)
    pq.write_table(pa.table({"text": ["a" * 20_000] * 256}), path := tmp_path / "a.parquet")  # one dictionary entry
    with open(path, "rb") as file:
        assert {len(batch) for batch in tables._parquet_batches(path, file, ["text"])} == {2}
    pq.write_table(pa.table({"text": ["a", "b" * 40_000, "c"]}), path)
    assert ["over the limit" in record.fault for record in read_records(path)] == [False, True, False]
    pq.write_table(pa.table({"text": ["b" * 40_000]}), path)
    with pytest.raises(UserError, match="over the limit"):
        read(path)


def test_random_rows_come_back_from_every_layout(tmp_path):
    rng = random.Random(0)
    for _ in range(20):
        rows = [{name: "x" + "".join(rng.choices('a가,;\t"\n{}[]\\ ', k=9)) for name in KNOWN[:2]} for _ in range(2)]
        for name, text in texts(rows).items():
            (tmp_path / name).write_bytes(text.encode())
            assert read(tmp_path / name) == rows, name


def damaged(content, rng):
    content = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(content) + 1)
        content[at : at + rng.choice([0, 1, 1, 9])] = rng.choice([b"", b'"', b"\n", b"[", b"}", rng.randbytes(1)])
    return bytes(content)


def samples():
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(ROWS), sink)
    return {**{name: text.encode() for name, text in texts(ROWS).items()}, "a.parquet": sink.getvalue().to_pybytes()}


def test_a_damaged_file_gives_records_or_an_error_with_its_name(tmp_path):
    rng = random.Random(0)
    refused = 0
    for name, content in list(samples().items()) * 30:
        (tmp_path / name).write_bytes(damaged(content, rng))
        try:
            assert all(isinstance(row, dict) for row in read(tmp_path / name))
        except UserError as error:
            refused += 1
            assert name in str(error)
        except BadRecord as bad:
            assert bad.reason
    assert refused > 50
