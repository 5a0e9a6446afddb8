import datetime as dt

import openpyxl
import pytest

from metaflow_dagster.errors import Held


def save(folder, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, cells in sheets.items():
        sheet = book.create_sheet(name)
        for reference, value in cells.items():
            sheet[reference] = value
    book.save(folder.root / "a.xlsx")


@pytest.mark.parametrize(
    "cell, text",
    [
        (1001, "1001"),
        (123456789012345, "123456789012345"),
        (1e21, "1000000000000000000000"),
        (1234.123456789012, "1234.123456789012"),
        (1e-12, "0.000000000001"),
        (" 0081 ", "0081"),
        ("NULL", "NULL"),
        (True, "true"),
        ("#DIV/0!", "#DIV/0!"),
        (dt.date(9999, 12, 31), "9999-12-31"),
        (dt.datetime(2026, 1, 2, 3, 4, 5, 678000), "2026-01-02 03:04:05.678000"),
        (dt.time(3, 4), "03:04:00"),
        (dt.timedelta(hours=30), "30:00:00"),
    ],
)
def test_cells(folder, cell, text):
    save(folder, data={"A1": "v", "A2": cell})
    assert folder.read().rows == [(text,)]


def test_a_table_far_from_the_corner(folder):
    save(
        folder, data={"C3": "Parts", "C5000": "id", "D5000": 2026, "C5001": "a", "D5001": 1, "C9000": "b", "D9000": 2.5}
    )
    read = folder.read()
    assert (read.names, read.rows) == (["id", "2026"], [("a", "1"), ("b", "2.5")])
    assert read.places == ["a.xlsx:5001", "a.xlsx:9000"]


def test_a_title_left_of_the_table_adds_no_column(folder):
    save(folder, data={"A1": "Parts", "B3": "id", "C3": "sum", "B4": "a", "C4": 1})
    assert folder.read().rows == [("a", "1")]


def test_options(folder):
    save(folder, data={"A2": "junk", "A3": 1, "B3": "#N/A", "A4": "Total", "B4": "=SUM(A3)"})
    read = folder.read(header=False, skip_rows=2, skip_footer=1, null_values=("#N/A",))
    assert (read.names, read.rows, read.problems) == (["column1", "column2"], [("1", None)], {})


def test_bad_rows(folder):
    save(
        folder, data={"A1": "a", "B1": "b", "A2": 1, "B2": 2, "A3": "=1+1", "A4": 1, "C4": "note", "A5": "a", "B5": "b"}
    )
    problems = folder.read(expected=["a", "b"]).problems
    assert list(problems) == ["a.xlsx:3", "a.xlsx:4", "a.xlsx:5"]
    assert "A3 holds a formula" in problems["a.xlsx:3"]


def test_choosing_the_sheet(folder):
    save(folder, blank={}, notes={"A1": "Read me"}, data={"A1": "id", "A2": 1})
    assert folder.read(expected=["id"]).rows == folder.read(sheet="DATA").rows == [("1",)]
    with pytest.raises(Held, match=r"'notes', 'data'\. Set sheet"):
        folder.read()
    with pytest.raises(Held, match="Did you mean 'data'"):
        folder.read(sheet="dat")


def test_two_sheets_that_fit_are_not_guessed_between(folder):
    save(folder, jan={"A1": "id", "A2": 1}, feb={"A1": "id", "A2": 2})
    with pytest.raises(Held, match="Set sheet"):
        folder.read(expected=["id"])


def test_a_stray_cell_is_refused_before_it_fills_the_memory(folder):
    save(folder, data={"A1": "id", "XFD1048576": 1})
    with pytest.raises(Held, match="row 1,048,576 and column 16,384"):
        folder.read()


@pytest.mark.parametrize("content", [b"", b"id\n1\n", b"PK\x05\x06" + bytes(18)])
def test_not_a_workbook(folder, content):
    with pytest.raises(Held, match=r"a\.xlsx: this cannot be read"):
        folder.one(content, "a.xlsx")


def test_with_no_header_an_empty_first_column_keeps_its_place(folder):
    save(folder, data={"B1": "x"})
    assert folder.read(header=False).rows == [(None, "x")]


def test_a_note_beside_one_column_is_no_header(folder):
    save(folder, data={"A1": "name", "A2": "a", "A3": "b", "B3": "note", "A4": "c"})
    read = folder.read()
    assert (read.names, len(read.rows), list(read.problems)) == (["name"], 3, ["a.xlsx:3"])
