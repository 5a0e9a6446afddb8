"""Scans a sheet of an xlsx workbook, with regular expressions over its XML."""

from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import IO
from xml.etree import ElementTree
from zipfile import ZipFile

import polars as pl

from metaflow_dagster.datasets.formats.workbook.cells import (
    MAX_CELLS,
    SheetScan,
    format_code,
    is_date_format,
    padded_digits,
)
from metaflow_dagster.delimited.limits import MAX_RECORD_BYTES, too_long_error

_TAG = r"<(?:\w+:)?"
_CELL = rf"""{_TAG}c\s(?:[^>]*\s)?r=["'][A-Z]+\d+["'](?:[^>]*[^>/])?>"""  # that is not empty
_FORMULA = rf"{_TAG}f(?:\s[^>]*)?(?:/>|>[^<]*</(?:\w+:)?f>)"
_NO_VALUE = rf"(?:{_TAG}v\s*/>|{_TAG}v></(?:\w+:)?v>)?"
_ZERO = rf"{_TAG}v>0</(?:\w+:)?v>"
_REFERENCE = r"""\sr=["']([A-Z]+\d+)"""
_NOT_A_NUMBER = r"""^[^>]*\st=["'](?:s|str|inlineStr|b|e|d)["']"""


def scan_xlsx(archive: ZipFile, sheet: str, place: str) -> SheetScan:
    path = workbook_path(archive)
    book = ElementTree.fromstring(archive.read(path))
    attributes = next(each.attrib for each in book.iterfind(".//{*}sheet") if each.get("name") == sheet)
    relation = next(value for name, value in attributes.items() if name.endswith("}id"))
    # A program that cannot calculate stores 0 for each formula, and asks Excel to calculate on opening.
    zero_is_none = any(each.get("fullCalcOnLoad") in ("1", "true") for each in book.iterfind("{*}calcPr"))
    scan, codes = SheetScan(), _format_codes(archive, path)
    with archive.open(related(archive, path, "Id", relation)[0]) as xml:
        for block in _blocks(xml, place):
            rows, columns = _extent(block)
            scan.rows, scan.columns = max(scan.rows, rows), max(scan.columns, columns)
            scan.uncalculated.update(_uncalculated(block, zero_is_none))
            for row, column, value, style in _formatted_numbers(block, codes):
                scan.note_number(row, column, value, codes[style])
    return scan


def workbook_path(archive: ZipFile) -> str:
    return related(archive, "", "Type", "/officeDocument")[0]


def related(archive: ZipFile, source: str, attribute: str, value: str) -> list[str]:
    """Lists the files in the zip to which `source` has a relation of this Id, or of a Type with this ending."""
    members = {name.casefold().replace("\\", "/"): name for name in archive.namelist()}
    path = PurePosixPath(source.replace("\\", "/"))
    relations = ElementTree.fromstring(archive.read(members[str(path.parent / f"_rels/{path.name}.rels").casefold()]))
    match = str.endswith if attribute == "Type" else str.__eq__
    targets = (each.attrib["Target"].replace("\\", "/") for each in relations if match(each.attrib[attribute], value))
    names = (str(path.parent / target).lstrip("/").casefold() for target in targets)
    return [members[name] for name in names if name in members]


def _format_codes(archive: ZipFile, workbook: str) -> list[str]:
    """Gives the number format of each cell style."""
    for path in related(archive, workbook, "Type", "/styles"):
        styles = ElementTree.fromstring(archive.read(path))
        formats = styles.iterfind("{*}numFmts/{*}numFmt")
        custom = {int(each.attrib["numFmtId"]): each.get("formatCode", "") for each in formats}
        return [format_code(int(each.get("numFmtId") or 0), custom) for each in styles.iterfind("{*}cellXfs/{*}xf")]
    return []


def _blocks(xml: IO[bytes], place: str) -> Iterator[pl.Series]:
    """Yields the XML in blocks of whole rows, each in two halves so that Polars can search them side by side."""
    rest = b""
    while block := xml.read(2**23):
        whole, end, rest = (rest + block).rpartition(b"row>")
        if len(rest) > 4 * MAX_RECORD_BYTES:
            raise too_long_error(place)
        half = whole.find(b"row>", len(whole) // 2) + 1
        yield pl.Series("xml", [whole[:half], whole[half:] + end]).cast(pl.String)


def _extent(xml: pl.Series) -> tuple[int, int]:
    """Gives the last row and column with content. Most sheets are so narrow that an upper bound will do."""
    last = xml.str.extract_all(rf"""{_TAG}row\s(?:[^>]*\s)?r=["']\d+""").explode().str.extract(r"(\d+)$")
    rows = last.cast(pl.Int64).max()
    if isinstance(rows, int) and rows * 26 <= MAX_CELLS and not xml.str.contains(r"""r=["'][A-Z]{2}""").any():
        return rows, 26
    cells = xml.str.extract_all(_CELL).explode().str.extract(_REFERENCE).drop_nulls()
    letters = cells.str.strip_chars_end("0123456789").unique()
    rows = cells.str.extract(r"(\d+)").cast(pl.Int64).max()
    return rows if isinstance(rows, int) else 0, max(map(_column_number, letters), default=0)


def _column_number(letters: str) -> int:
    return sum((ord(letter) - ord("A") + 1) * 26**place for place, letter in enumerate(reversed(letters)))


def _uncalculated(xml: pl.Series, zero_is_none: bool) -> Iterator[tuple[int, int]]:
    """Yields the row and column of each formula that has no value. Empty text is a value."""
    if not xml.str.contains(r"[<:]f[\s>/]").any():
        return iter(())
    value = f"(?:{_ZERO}|{_NO_VALUE})" if zero_is_none else _NO_VALUE
    cells = xml.str.extract_all(rf"{_CELL}\s*{_FORMULA}\s*{value}\s*</(?:\w+:)?c>").explode().drop_nulls()
    return _positions(cells.filter(~cells.str.contains(_NOT_A_NUMBER))).iter_rows()


def _formatted_numbers(xml: pl.Series, codes: list[str]) -> Iterator[tuple[int, int, float, int]]:
    """Yields the row, column, value and style of each number that is padded with zeros or is a negative date."""
    padded = [style for style, code in enumerate(codes) if padded_digits(code) > 1]
    dates = [style for style, code in enumerate(codes) if is_date_format(code)]
    for styles, sign in ((padded, ""), (dates, "-")):
        if styles and (not sign or xml.str.contains("v>-", literal=True).any()):
            tag = rf"""{_TAG}c\s(?:[^>]*\s)?s=["'](?:{"|".join(map(str, styles))})["'](?:[^>]*[^>/])?>"""
            cells = xml.str.extract_all(rf"{tag}\s*(?:{_FORMULA}\s*)?{_TAG}v>{sign}[0-9][^<]*").explode().drop_nulls()
            cells = cells.filter(~cells.str.contains(_NOT_A_NUMBER) & cells.str.contains(_REFERENCE))
            value = cells.str.extract("([^>]*)$").cast(pl.Float64, strict=False).alias("value")
            style = cells.str.extract(r"""\ss=["'](\d+)""").cast(pl.Int64).alias("style")
            yield from _positions(cells).with_columns(value, style).drop_nulls().iter_rows()


def _positions(cells: pl.Series) -> pl.DataFrame:
    """Gives each cell's row and column, from 0."""
    references = cells.str.extract(_REFERENCE)
    letters = references.str.strip_chars_end("0123456789")
    columns = {each: _column_number(each) - 1 for each in letters.unique()}
    rows = references.str.extract(r"(\d+)").cast(pl.Int64) - 1
    return pl.DataFrame({"row": rows, "column": letters.replace_strict(columns, return_dtype=pl.Int64)})
