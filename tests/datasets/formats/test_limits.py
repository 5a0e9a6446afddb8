import gzip
import json

import pytest

from metaflow_dagster.datasets.formats.base import CHUNK_CELLS
from metaflow_dagster.delimited.limits import MAX_COLUMNS, MAX_RECORD_BYTES
from metaflow_dagster.errors import Held


def test_columns(folder):
    header = ",".join(f"c{number}" for number in range(MAX_COLUMNS))
    assert len(folder.one(f'{header}\n"x"{"," * (MAX_COLUMNS - 1)}\n').rows[0]) == MAX_COLUMNS
    with pytest.raises(Held, match="limit is 4,096"):
        folder.one(header + ",more\n")
    with pytest.raises(Held, match=r"a\.jsonl:\d+: .*limit is 4,096"):
        folder.one("\n".join(json.dumps({number: 1}) for number in range(5000)), "a.jsonl")


@pytest.mark.parametrize(
    "name, start, filler, end",
    [
        ("a.csv", "a,b\n1,2\n3,", "xx", "\n"),
        ("a.csv", 'a,b\n1,2\n3,"', "x" * 999 + "\n", ""),
        ("a.jsonl", '{}\n{}\n{"a":"', "xx", '"}\n'),
        ("a.json", '[\n{},\n{"a":"', "xx", '"}]'),
    ],
    ids=["csv", "open quote", "jsonl", "json"],
)
def test_record_size(folder, name, start, filler, end):
    with pytest.raises(Held, match=rf"{name}:3: the record is longer"):
        folder.one(start + filler * (MAX_RECORD_BYTES // len(filler) + 9) + end, name)


def test_unpacked_size(folder, monkeypatch):
    monkeypatch.setattr("metaflow_dagster.datasets.formats.content.FREE_EXPANSION_BYTES", 2**20)
    with pytest.raises(Held, match="200 times its size"):
        folder.one(gzip.compress(b"a\n" + b"1\n" * 2**20), "a.csv.gz")


def test_short_lines_under_a_wide_header_come_in_bounded_chunks(folder):
    folder.put("a.csv", ",".join(f"c{number}" for number in range(500)) + "\n" + "1\n" * 40_000)
    with folder.open(skip_rows=0) as reading:
        heights = [chunk.height for chunk in reading.chunks()]
    assert sum(heights) == 40_000 and max(heights) * 500 < 2 * CHUNK_CELLS


def test_records_below_very_many_empty_rows_are_never_taken_for_none(folder):
    with pytest.raises(Held, match="100,000 empty rows"):
        folder.one("\n" * 100_001 + "1,2\n", header=False)
    assert folder.one("a,b\n" + "\n" * 100_001 + "1,2\n").places == ["a.csv:100003"]
