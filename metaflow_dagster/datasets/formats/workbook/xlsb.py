"""Scans a sheet of a binary workbook. The numbers and layouts of its records are those of Microsoft's [MS-XLSB]."""

from collections.abc import Iterator
from struct import pack, unpack, unpack_from
from zipfile import ZipFile

from metaflow_dagster.datasets.formats.workbook.cells import SheetScan, format_code
from metaflow_dagster.datasets.formats.workbook.xlsx import related, workbook_path

_ROW, _SHORT_NUMBER, _NUMBER, _NUMBER_FORMULA = 0, 2, 5, 9
_FILLED_CELLS = range(2, 12)
_NUMBER_FORMAT, _STYLE, _SHEET, _CELL_STYLES = 44, 47, 156, 617


def scan_xlsb(archive: ZipFile, sheet: str) -> SheetScan:
    book = workbook_path(archive)
    sheets = (_texts(record, 8) for kind, record in _records(archive.read(book)) if kind == _SHEET)
    relation = {next(texts): relation for texts in sheets if (relation := next(texts))}[sheet]
    scan, codes, row = SheetScan(), _format_codes(archive, book), 0
    for kind, record in _records(archive.read(related(archive, book, "Id", relation)[0])):
        if kind == _ROW:
            (row,) = unpack_from("<I", record)
        elif kind in _FILLED_CELLS:
            column, style = unpack_from("<II", record)
            scan.rows, scan.columns = max(scan.rows, row + 1), max(scan.columns, column + 1)
            if kind in (_SHORT_NUMBER, _NUMBER, _NUMBER_FORMULA):
                value = _short_number(record) if kind == _SHORT_NUMBER else unpack_from("<d", record, 8)[0]
                scan.note_number(row, column, value, codes.get(style & 0xFFFFFF, ""))
    return scan


def _format_codes(archive: ZipFile, book: str) -> dict[int, str]:
    """Gives the number format of each cell style."""
    custom: dict[int, str] = {}
    numbers: list[int] = []
    for path in related(archive, book, "Type", "/styles"):
        for kind, record in _records(archive.read(path)):
            if kind == _NUMBER_FORMAT:
                custom[unpack_from("<H", record)[0]] = next(_texts(record, 2))
            elif kind == _CELL_STYLES:
                numbers.clear()  # those were the named styles, which come first
            elif kind == _STYLE:
                numbers.append(unpack_from("<H", record, 2)[0])
    return {style: format_code(number, custom) for style, number in enumerate(numbers)}


def _records(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Yields each record's kind and content."""
    at = 0
    while at < len(data):
        kind, at = _varint(data, at)
        size, at = _varint(data, at)
        yield kind, data[at : at + size]
        at += size


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """Reads a number of seven bits a byte, lowest first. Gives it and the offset after it."""
    number = 0
    for shift in (0, 7, 14, 21):
        number, at = number | (data[at] & 0x7F) << shift, at + 1
        if data[at - 1] < 0x80:
            break
    return number, at


def _texts(record: bytes, at: int) -> Iterator[str]:
    """Yields the texts that follow each other from an offset on. Each starts with its length, which is -1 for none."""
    while True:
        size = 2 * max(0, unpack_from("<i", record, at)[0])
        yield record[at + 4 : at + 4 + size].decode("utf-16-le")
        at += 4 + size


def _short_number(record: bytes) -> float:
    """Decodes an RK number: 30 bits of an integer or a double, one that says which, and one for a division by 100."""
    (bits,) = unpack_from("<i", record, 8)
    value = float(bits >> 2) if bits & 2 else float(unpack("<d", pack("<ii", 0, bits & ~3))[0])
    return value / 100 if bits & 1 else value
