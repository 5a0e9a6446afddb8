import csv
import datetime as dt
import io
from decimal import Decimal

import openpyxl
import polars as pl
import pytest

from metaflow_dagster.datasets.formula_escaping import UnescapedReading
from metaflow_dagster.datasets.writers import write_file
from metaflow_dagster.errors import Held
from metaflow_dagster.metadata.column_types import TEXT, TIMESTAMP, parse_type

NAMES = ["a.csv", "a.tsv", "a.csv.gz", "a.json", "a.jsonl", "a.jsonl.gz", "a.parquet", "a.xlsx"]
COLUMNS = {  # type, values, and how to read one from text
    "*": ("text", ['1+1, "x"\r\ny;', "<r>_x0041_é😀\x01</r>", "0081"], str),
    "^n$": ("bigint", [2**63 - 1, -5, None], int),
    'sum "net"': ("decimal(30,2)", [Decimal("1234567890123456789.01"), Decimal("0.10"), None], Decimal),
    "ratio": ("double", [0.1 + 0.2, float("-inf"), 1e300], float),
    "flag": ("boolean", [True, False, None], {"true": True, "false": False}.get),
    "day": ("date", [dt.date(9999, 12, 31), dt.date(1850, 1, 2), None], dt.date.fromisoformat),
    "at": (
        "timestamp",
        [dt.datetime(2026, 1, 2, 3, 4, 5, 678901), dt.datetime(2026, 1, 2, 3), None],
        dt.datetime.fromisoformat,
    ),
    "clock": ("time", [dt.time(1, 2, 3, 4), dt.time(0), dt.time(23, 59, 59, 999000)], dt.time.fromisoformat),
    "blob": ("binary", [b"\x00\xff", b"1", None], lambda text: bytes.fromhex(text[2:])),
}


def write(folder, name, columns, chunks, **options):
    write_file(folder.root / name, name, folder.dataset(**options), columns, iter(chunks))
    return (folder.root / name).read_bytes()


@pytest.mark.parametrize("name", NAMES)
def test_what_is_written_reads_back(folder, name):
    frame = pl.DataFrame([values for _, values, _ in COLUMNS.values()], orient="col")
    write(folder, name, {column: parse_type(kind) for column, (kind, *_) in COLUMNS.items()}, frame.iter_slices(1))
    read = folder.read()
    assert (read.names, read.problems) == (list(COLUMNS), {})
    for (_, values, parse), found in zip(COLUMNS.values(), zip(*read.rows, strict=True), strict=True):
        assert [parse(each) if isinstance(each, str) else each for each in found] == values


@pytest.mark.parametrize("name", NAMES)
def test_no_rows(folder, name):
    write(folder, name, {"a": TEXT}, [])
    read = folder.read(expected=["a"])
    assert (read.names, read.rows) == (["a"], [])


def test_a_declared_dialect(folder):
    columns, frame = {"a": TEXT, "b": parse_type("double")}, pl.DataFrame({"x": ["é;'"], "y": [1.5]})
    written = write(
        folder, "a.csv", columns, [frame], delimiter=";", quote="'", encoding="cp1252", decimal=",", header=False
    )
    assert written == b"'\xe9;''';1,5\n"


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.xlsx"])
def test_timestamps_are_marked_where_bare_ones_would_be_local(folder, name):
    write(folder, name, {"at": TIMESTAMP}, [pl.DataFrame({"x": [dt.datetime(2026, 1, 2)]})], timezone="Asia/Tokyo")
    assert folder.read().rows == [("2026-01-02 00:00:00+00:00",)]


def test_workbook_cells_have_their_types_and_text_is_no_formula(folder):
    frame = pl.DataFrame({"a": ["=1+1"], "b": [7], "c": [dt.date(2026, 1, 2)]})
    write(folder, "a.xlsx", {"{=A1}": TEXT, "b": parse_type("int"), "c": parse_type("date")}, [frame], sheet="Out")
    sheet = openpyxl.load_workbook(folder.root / "a.xlsx")["Out"]
    assert [cell.data_type for cell in (sheet["A1"], *sheet[2])] == ["s", "s", "n", "d"]


@pytest.mark.parametrize(
    "name, values, options, message",
    [
        ("a.csv", ["Ω"], {"encoding": "cp1252"}, r"no character U\+03A9"),
        ("a.csv", ["a,b"], {"quote": ""}, "Set quote"),
        ("a.xlsx", ["😀" * 16_384], {}, "32,767 characters"),
        ("a.xlsx", ["a"] * 1_048_576, {}, "1,048,576 rows"),
        ("a.xlsx", ["a"], {"sheet": "a/b"}, "Change sheet"),
    ],
)
def test_nothing_is_cut(folder, name, values, options, message):
    with pytest.raises(Held, match=message):
        write(folder, name, {"a": TEXT}, [pl.DataFrame({"x": values})], **options)


RUN = [
    "=1+1",
    " =A1",
    "\t=A1",
    "\uff1d1",
    "@SUM(A1)",
    "+1+HYPERLINK (A1)",
    "-2+3+cmd|' /C calc'!A0",
    "-\nA.B(1)",
    "'=1",
]
HARMLESS = ["+44 (0)20 7946 0000", "+1(555)123", "-5", "-1.5e3", "@home", "- milk", "-", "'tis", "a=b", "f(x)", "'-5"]


def test_text_that_a_spreadsheet_would_run_is_escaped_and_can_be_had_back(folder):
    frame = pl.DataFrame({"x": RUN + HARMLESS})
    written = write(folder, "a.csv", {"=name": TEXT}, [frame])
    assert [row[0] for row in csv.reader(io.StringIO(written.decode()))] == [
        f"'{t}" for t in ["=name", *RUN]
    ] + HARMLESS
    with folder.open() as reading:
        original = UnescapedReading(reading)
        assert [column.name for column in original.columns] == ["=name"]
        assert pl.concat(original.chunks()).to_series(1).to_list() == RUN + HARMLESS
    assert write(folder, "a.csv", {"=a": TEXT}, [frame.head(1)], formulas="keep") == b"=a\n=1+1\n"
