"""Scans the sheets of an OpenDocument spreadsheet, whose cells hold their displayed text beside their value."""

import re
from xml.etree.ElementTree import Element, iterparse
from zipfile import ZipFile

from metaflow_dagster.datasets.formats.workbook.cells import SheetScan

_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_OFFICE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}"
_PADDED = re.compile(r"0[-0-9 ]*[0-9]")


def scan_ods(archive: ZipFile, place: str) -> dict[str, SheetScan]:
    """Scans every sheet, by name, since calamine loads them all when it opens the file."""
    scans: dict[str, SheetScan] = {}
    sheet, row = "", 0
    with archive.open("content.xml") as xml:
        for event, element in iterparse(xml, ("start", "end")):
            if event == "start" and element.tag == f"{_TABLE}table":
                sheet, row = element.get(f"{_TABLE}name", ""), 0
                scans[sheet] = SheetScan(merges=[])
            elif event == "end" and element.tag == f"{_TABLE}table-row":
                rows = range(row, row := row + _count(element, "rows-repeated"))
                _note_row(element, rows, scans[sheet], sheet, place)
                element.clear()
    return scans


def _note_row(element: Element, rows: range, scan: SheetScan, sheet: str, place: str) -> None:
    """Notes the cells of a row, which stands for all of `rows`."""
    column = 0
    for cell in element:
        columns = range(column, column := column + _count(cell, "columns-repeated"))
        kind = cell.get(f"{_OFFICE}value-type")
        if kind is None and cell.get(f"{_TABLE}formula") is None:
            continue
        scan.rows, scan.columns = max(scan.rows, rows.stop), max(scan.columns, columns.stop)
        scan.check_size(sheet, place)
        if (height := _count(cell, "rows-spanned")) > 1 and scan.merges is not None:
            scan.merges.append(((rows.start, columns.start), (rows.start + height - 1, columns.start)))
        if kind is None and not len(cell):
            scan.uncalculated.update(dict.fromkeys(rows, columns.start))
        elif kind == "float" and _PADDED.fullmatch(shown := "".join(cell.itertext()).strip()):
            digits = re.sub("[- ]", "", shown)
            for row in rows if float(digits) == float(cell.attrib[f"{_OFFICE}value"]) else ():
                scan.padded[row].update(dict.fromkeys(columns, digits))


def _count(element: Element, what: str) -> int:
    return int(element.get(f"{_TABLE}number-{what}", 1))
