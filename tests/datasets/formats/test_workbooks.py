import datetime as dt
import io
import zipfile
from struct import pack

import openpyxl
import pytest
import xlsxwriter
import xlwt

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


ZIP, DAY = "00000", "yyyy-mm-dd"
# The same sheet in each format: A2:A3 is merged, B2 is padded with zeros, and B3 is a negative date.
SHEET = [("id", None), ("v", None)], [("a", None), (81, ZIP)], [None, (-5, DAY)], [("b", None), (123456, ZIP)]
CELLS = [(row, column, *cell) for row, cells in enumerate(SHEET) for column, cell in enumerate(cells) if cell]


def as_xlsx():
    with xlsxwriter.Workbook(content := io.BytesIO()) as book:
        sheet = book.add_worksheet()
        sheet.merge_range(1, 0, 2, 0, "")
        for row, column, value, code in CELLS:
            sheet.write(row, column, value, book.add_format({"num_format": code or "General"}))
    return content.getvalue()


def as_xls():
    sheet = (book := xlwt.Workbook()).add_sheet("data", cell_overwrite_ok=True)
    sheet.merge(1, 2, 0, 0)
    for row, column, value, code in CELLS:
        sheet.write(row, column, value, xlwt.easyxf(num_format_str=code or "General"))
    book.save(content := io.BytesIO())
    return content.getvalue()


def packed(files):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


def as_ods(last=""):
    def cell(kind, value, shown, more=""):
        return (
            f'<table:table-cell office:value-type="{kind}" {value} {more}><text:p>{shown}</text:p></table:table-cell>'
        )

    rows = [
        cell("string", "", "id") + cell("string", "", "v"),
        cell("string", "", "a", 'table:number-rows-spanned="2"') + cell("float", 'office:value="81"', "00081"),
        "<table:covered-table-cell/>" + cell("float", 'office:value="-5"', "-5"),
        cell("string", "", "b") + cell("float", 'office:value="123456"', "123456"),
    ]
    names = " ".join(f'xmlns:{n}="urn:oasis:names:tc:opendocument:xmlns:{n}:1.0"' for n in ("office", "table", "text"))
    table = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows) + last
    body = f'<office:spreadsheet><table:table table:name="data">{table}</table:table></office:spreadsheet>'
    content = f"<office:document-content {names}><office:body>{body}</office:body></office:document-content>"
    kind = "application/vnd.oasis.opendocument.spreadsheet"
    return packed({"mimetype": kind, "META-INF/manifest.xml": "<manifest/>", "content.xml": content})


def as_xlsb(cells=CELLS):
    def record(kind, data=b""):
        return bytes([kind] if kind < 128 else [kind & 127 | 128, kind >> 7]) + bytes([len(data)]) + data

    def text(value):
        return pack("<I", len(value)) + value.encode("utf-16-le")

    def relations(**targets):
        kind = "http://schemas.openxmlformats.org/officeDocument/2006/relationships/"
        each = (f'<Relationship Id="{name}" Type="{kind}{name}" Target="{to}"/>' for name, to in targets.items())
        return f"<Relationships>{''.join(each)}</Relationships>"

    codes, rows = [None, ZIP, DAY], b""
    for row, column, value, code in cells:
        kind, data = (6, text(value)) if code is None else (2, pack("<i", value << 2 | 2))
        rows += record(0, pack("<I13x", row)) + record(kind, pack("<II", column, codes.index(code)) + data)
    formats = record(615, pack("<I", 2)) + b"".join(record(44, pack("<H", 163 + n) + text(codes[n])) for n in (1, 2))
    styles = record(617, pack("<I", 3)) + b"".join(record(47, pack("<HH12x", 0, n)) for n in (0, 164, 165))
    merges = record(177, pack("<I", 1)) + record(176, pack("<4I", 1, 2, 0, 0)) + record(178)
    sheet = record(129) + record(148, pack("<4I", 0, 3, 0, 1)) + record(145) + rows + record(146) + merges + record(130)
    book = record(156, bytes(8) + text("worksheet") + text("data")) + record(144) + record(157, bytes(26)) + record(132)
    return packed(
        {
            "_rels/.rels": relations(officeDocument="xl/workbook.bin"),
            "xl/_rels/workbook.bin.rels": relations(worksheet="worksheets/sheet1.bin", styles="styles.bin"),
            "xl/workbook.bin": book,
            "xl/styles.bin": formats + record(616) + styles + record(618),
            "xl/worksheets/sheet1.bin": sheet,
        }
    )


@pytest.mark.parametrize("kind, write", {"xlsx": as_xlsx, "xls": as_xls, "ods": as_ods, "xlsb": as_xlsb}.items())
def test_merged_cells_leading_zeros_and_negative_dates_under_either_name(folder, kind, write):
    for name in (f"a.{kind}", "a.xlsx"):
        read = folder.one(write(), name)
        assert (read.names, read.rows) == (["id", "v"], [("a", "00081"), ("a", "-5"), ("b", "123456")])


def test_a_stray_cell_in_other_formats(folder):
    far = '<table:table-cell table:number-columns-repeated="16000" office:value-type="float" office:value="1"/>'
    ods = as_ods(f'<table:table-row table:number-rows-repeated="1000000">{far}</table:table-row>')
    for content in (ods, as_xlsb([*CELLS, (10**6, 16000, "x", None)])):
        with pytest.raises(Held, match="25,000,000 cells"):
            folder.one(content, "a.ods")


def test_a_header_of_two_rows_and_records_of_two_rows(folder):
    with xlsxwriter.Workbook(folder.root / "a.xlsx") as book:
        sheet = book.add_worksheet()
        for cells, value in {"A1:A2": "id", "B1:C1": "Sales", "A3:A4": "a", "B3:B4": 1}.items():
            sheet.merge_range(cells, value)
        sheet.write_row("B2", ["q1", "q2"])
        sheet.write_row("A5", ["b", 2, 3])
    read = folder.read(expected=["id"])
    assert (read.names, read.rows) == (["id", "q1", "q2"], [("a", "1", None), ("b", "2", "3")])


def test_a_stored_zero_is_no_result_in_a_workbook_that_asks_to_be_calculated(folder):
    with xlsxwriter.Workbook(content := io.BytesIO()) as book:
        sheet = book.add_worksheet()
        sheet.write_column("AB1", ["v", "=1-1", 0])
        sheet.write_formula("AB4", "=1+1", value=2)
    assert list(folder.one(content.getvalue(), "a.xlsx").problems) == ["a.xlsx:2"]
    assert "AB2 holds a formula" in folder.read().problems["a.xlsx:2"]
    with zipfile.ZipFile(content) as archive:
        saved = {name: archive.read(name).replace(b' fullCalcOnLoad="1"', b"") for name in archive.namelist()}
    assert folder.one(packed(saved), "a.xlsx").problems == {}


def test_text_under_a_workbooks_name(folder):
    with pytest.raises(Held, match="Set format to csv"):
        folder.one("a\tb\n1\t2\n".encode("utf-16"), "a.xls")
    assert folder.read(format="csv").rows == [("1", "2")]
    with pytest.raises(Held, match="HTML"):
        folder.one("<html><table>", "a.xls")
