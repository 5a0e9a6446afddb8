"""What must be known of a workbook's XML before a sheet is loaded.

The library holds a sheet as one rectangle, which a single stray cell can make larger than any memory, and it gives a
formula that was never calculated as an empty cell.
"""

from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import IO
from xml.etree import ElementTree
from zipfile import ZipFile

import polars as pl

from metaflow_dagster.delimited.limits import MAX_RECORD_BYTES, too_long
from metaflow_dagster.errors import Held

MAX_CELLS = 25_000_000
_TAG = r"<(?:\w+:)?"
_CELL = rf"""{_TAG}c\s(?:[^>]*\s)?r=["'][A-Z]+\d+["'](?:[^>]*[^>/])?>"""  # that is not empty
_FORMULA = rf"{_TAG}f(?:\s[^>]*)?(?:/>|>[^<]*</(?:\w+:)?f>)"
_UNCALCULATED = rf"{_CELL}\s*{_FORMULA}\s*(?:{_TAG}v\s*/>|{_TAG}v></(?:\w+:)?v>)?\s*</(?:\w+:)?c>"
_REFERENCE = r"""\sr=["']([A-Z]+\d+)"""


def survey(archive: ZipFile, sheet: str, place: str) -> dict[int, str]:
    """Refuses a sheet that is too large. For each row with a formula that has no value, names such a cell."""
    uncalculated: dict[int, str] = {}
    last_row = last_column = 0
    with archive.open(_member(archive, sheet)) as xml:
        for block in _blocks(xml, place):
            rows, columns = _extent(block)
            last_row, last_column = max(last_row, rows), max(last_column, columns)
            uncalculated |= _uncalculated(block)
    if last_row * last_column > MAX_CELLS:
        raise Held(
            f"{place}: the sheet '{sheet}' reaches row {last_row:,} and column {last_column:,}, and the limit is "
            f"{MAX_CELLS:,} cells. Delete stray cells far from the table, or deliver it as CSV."
        )
    return uncalculated


def _member(archive: ZipFile, sheet: str) -> str:
    book = _target(archive, "", "_rels/.rels", "Type", "/officeDocument")
    sheets = ElementTree.fromstring(archive.read(book)).iterfind(".//{*}sheet")
    attributes = next(each.attrib for each in sheets if each.get("name") == sheet)
    relation = next(value for name, value in attributes.items() if name.endswith("}id"))
    path = PurePosixPath(book)
    return _target(archive, str(path.parent), str(path.parent / "_rels" / f"{path.name}.rels"), "Id", relation)


def _target(archive: ZipFile, folder: str, relations: str, attribute: str, value: str) -> str:
    members = {name.casefold().replace("\\", "/"): name for name in archive.namelist()}
    found = ElementTree.fromstring(archive.read(members[relations.casefold()]))
    match = str.endswith if attribute == "Type" else str.__eq__
    target = next(each.attrib["Target"] for each in found if match(each.attrib[attribute], value))
    return members[str(PurePosixPath(folder, target)).lstrip("/").casefold()]


def _blocks(xml: IO[bytes], place: str) -> Iterator[pl.Series]:
    """Whole rows, in a few pieces so that Polars can look at them side by side."""
    rest = b""
    while block := xml.read(2**23):
        whole, end, rest = (rest + block).rpartition(b"row>")
        if len(rest) > 4 * MAX_RECORD_BYTES:
            raise too_long(place)
        half = whole.find(b"row>", len(whole) // 2) + 1
        yield pl.Series("xml", [whole[:half], whole[half:] + end]).cast(pl.String)


def _extent(xml: pl.Series) -> tuple[int, int]:
    """The last row and column with content. Most sheets are so narrow that a bound will do."""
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


def _uncalculated(xml: pl.Series) -> dict[int, str]:
    if not xml.str.contains(r"[<:]f[\s>/]").any():
        return {}
    cells = xml.str.extract_all(_UNCALCULATED).explode().drop_nulls()
    references = cells.filter(~cells.str.contains(r"""^[^>]*\st=["']str["']""")).str.extract(_REFERENCE)
    return dict(zip(references.str.extract(r"(\d+)").cast(pl.Int64), references, strict=True))
