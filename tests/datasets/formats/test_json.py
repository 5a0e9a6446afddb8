import json
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from metaflow_dagster.errors import Held


@pytest.fixture(params=[0, 500], ids=["fast", "careful"])
def either_path(request, monkeypatch):
    monkeypatch.setattr("metaflow_dagster.datasets.formats.json.reader.FEW_RECORDS", request.param)


@pytest.mark.parametrize(
    "written, value",
    [
        ("123456789012345678901234567890", "123456789012345678901234567890"),
        ("0.1000000000000000000001", "0.1000000000000000000001"),
        ("12.50", "12.50"),
        ("1E400", "1E400"),
        ("NaN", "NaN"),
        ("true", "true"),
        ("null", None),
        ('"null"', "null"),
        ('""', ""),
        ('" a "', " a "),
        (r'"\"\u00e9\ud83d\ude00\n\""', '"é😀\n"'),
        ('[1.0, "a b", null]', '[1.0,"a b",null]'),
        ('[{"k": "\\u00e9, ]"}, []]', '[{"k":"é, ]"},[]]'),
    ],
)
def test_values_lose_nothing(folder, either_path, written, value):
    read = folder.one(f'{{"id": 1, "v": {written}}}\n{{"id": "x", "v": 2}}', "a.jsonl")
    assert read.rows == [("1", value), ("x", "2")]
    assert {(column.type, column.canonical) for column in read.columns} == {(None, True)}


def test_nested_and_late_keys(folder, either_path):
    read = folder.one('{"id":1,"at":null}\n\n{"at":{"x":1,"y":{"z":2}},"id":2}\n{"id":3,"at":{},"*":4}\n', "a.jsonl")
    assert read.names == ["id", "at.x", "at.y.z", "*"]
    assert read.rows == [("1", None, None, None), ("2", "1", "2", None), ("3", None, None, "4")]
    assert read.places == ["a.jsonl:1", "a.jsonl:3", "a.jsonl:4"]


def test_more_keys_than_one_pattern_captures(folder, either_path):
    record = {f"key {number}": number for number in range(40)}
    assert folder.one(json.dumps([record] * 2, indent=1), "a.json").rows == [tuple(map(str, range(40)))] * 2


@pytest.mark.parametrize(
    "line, problem",
    [
        ('{"a":', "not JSON"),
        ('{"a": 01}', "not JSON"),
        ("[1]", "not a JSON object"),
        ('{"a": 1, "a": 2}', "twice"),
        ('{"a.b": 1, "a": {"b": 2}}', "same name"),
        (r'{"a": "\ud83d"}', "half a character"),
        ('{"a":' * 51 + "1" + "}" * 51, "deeper"),
        pytest.param('{"a":' + "[" * 100_000, "deeper", id="very deep"),
    ],
)
def test_a_broken_line_is_a_bad_row(folder, either_path, line, problem):
    read = folder.one(f'{{"a": 1}}\n{line}\n{{"a": 3}}\n', "a.jsonl")
    assert (read.rows, read.unparsed) == ([("1",), (None,), ("3",)], {"a.jsonl:2": line})
    assert problem in read.problems["a.jsonl:2"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_array_is_cut_anywhere(folder, tiny_blocks, encoding):
    text = json.dumps([{"a": 'é}"{', "b": {"c": 1}}, {"a": "x"}], indent=2, ensure_ascii=False)
    read = folder.one(text.encode(encoding), "a.json")
    assert (read.rows, read.places) == ([('é}"{', "1"), ("x", None)], ["a.json:2", "a.json:8"])


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize(
    "odd", [{"id": 0}, {"other": 1}, {"id": 0, "list": [{"id": 1}, {"id": 2}]}, {"id": '}, {"id": 3}'}]
)
def test_cutting_at_the_usual_opening_gives_the_same_records(folder, monkeypatch, indent, odd):
    records = [{"id": n} for n in range(60)]
    text = json.dumps([*records, odd, *records], indent=indent)
    whole = folder.one(text, "a.json")
    monkeypatch.setattr("metaflow_dagster.datasets.formats.content.BLOCK_BYTES", 200)
    in_blocks = folder.one(text, "a.json")
    assert (len(in_blocks.rows), in_blocks.rows, in_blocks.places) == (121, whole.rows, whole.places)


def test_objects_with_no_array(folder):
    assert folder.one('{"a": 1}\n{"a": 2}', "a.json").rows == [("1",), ("2",)]


@pytest.mark.parametrize(
    "text", ['[{"a": 1},\n{"a": 2', '[\n{"a": 1}', '[{"a": 1},\n2]', '[{"a": 1}\n{"a": 2}]', "\nnull"]
)
def test_a_broken_document_is_held(folder, text):
    with pytest.raises(Held, match=r"a\.json:2: "):
        folder.one(text, "a.json")


@pytest.mark.parametrize("name, text", [("a.json", "[ ]\n"), ("a.jsonl", ""), ("a.jsonl", "\n")])
def test_no_records_lack_no_column(folder, name, text):
    read = folder.one(text, name, expected=["id"])
    assert (read.names, read.rows) == (["id"], [])


def test_only_broken_lines_are_still_bad_rows(folder):
    read = folder.one("oops\n", "a.jsonl", expected=["id"])
    assert (read.names, list(read.problems)) == (["id"], ["a.jsonl:1"])


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text('a ,"\\]}:é😀\n', max_size=4)
KEYS = st.sampled_from(["a", "b", "é", "c:", "d\\"])
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner), max_leaves=4)


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(st.lists(st.dictionaries(KEYS, VALUES, min_size=1), min_size=1, max_size=4), st.booleans())
def test_the_fast_and_the_careful_path_agree(shared_folder, records, escaped):
    text = "\n".join(json.dumps(record, ensure_ascii=escaped) for record in records)
    careful = shared_folder.one(text, "a.jsonl")
    with patch("metaflow_dagster.datasets.formats.json.reader.FEW_RECORDS", 0):
        assert shared_folder.one(text, "a.jsonl") == careful


def test_an_empty_document_is_a_failed_export(folder):
    with pytest.raises(Held, match="empty"):
        folder.one("", "a.json")


@pytest.mark.usefixtures("any_blocks")
def test_records_inside_an_envelope(folder):
    content = '{"x": [{"d": {"r": [1]}}], "s": "\\"d\\": [",\n"d": {"r": [\n{"a": 1.50},\n{"a": "]"}], "n": 2}}'
    read = folder.one(content, "a.json", records="d.r")
    assert (read.names, read.rows, read.places) == (["a"], [("1.50",), ("]",)], ["a.json:3", "a.json:4"])
    assert folder.one('{"d": []}', "a.json", records="d").rows == []


@pytest.mark.parametrize(
    "content, message",
    [
        ('{"date": [{"a": 1}]}', "no array at 'data'.*Did you mean 'date'"),
        ('{"data": null}', "no array at 'data'"),
        ('{"data": [{"a": 1}, {"a"', "cut short"),
        ('{"data": [{"a": 1}], "next": ', "not one whole"),
        ('{"data": [{"a": 1}]}\n{"data": [{"a": 2}]}', "not one whole"),
        ('{"data": [{"a": 1}], "data": [{"a": 2}]}', "not one whole"),
    ],
)
def test_an_envelope_that_would_lose_records(folder, content, message):
    with pytest.raises(Held, match=message):
        folder.one(content, "a.json", records="data")


def test_an_undeclared_envelope_is_named_if_the_mapped_names_are_inside(folder, monkeypatch):
    folder.put("a.json", '{"id": 7, "out": {"rows": [{"id": 1, "town": "Oslo"}]}}')
    assert len(folder.read(expected=["id"]).rows) == 1
    with pytest.raises(Held, match=r"Set records to out\.rows"):
        folder.read(expected=["id", "town"])
    monkeypatch.setattr("metaflow_dagster.datasets.formats.json.records.MAX_RECORD_BYTES", 32)
    monkeypatch.setattr("metaflow_dagster.datasets.formats.content.BLOCK_BYTES", 48)
    with pytest.raises(Held, match=r"Set records to out\.rows"):
        folder.read()
