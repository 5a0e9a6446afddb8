"""Opens a workbook and chooses its sheet."""

import re
import struct
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from io import BytesIO
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile, ZipFile

import polars as pl
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from metaflow_dagster.datasets.formats.content import FileContent
from metaflow_dagster.datasets.formats.spooling import DeliverySpool, SpooledReader
from metaflow_dagster.datasets.formats.workbook.cells import SheetScan
from metaflow_dagster.datasets.formats.workbook.ods import scan_ods
from metaflow_dagster.datasets.formats.workbook.sheet import Sheet
from metaflow_dagster.datasets.formats.workbook.xls import scan_xls
from metaflow_dagster.datasets.formats.workbook.xlsb import scan_xlsb
from metaflow_dagster.datasets.formats.workbook.xlsx import scan_xlsx, workbook_path
from metaflow_dagster.delimited.headers import count_expected
from metaflow_dagster.delimited.layout import no_header_error
from metaflow_dagster.errors import Held, NeedsOption, suggestion
from metaflow_dagster.frames.names import source_field
from metaflow_dagster.frames.reading import SourceColumn
from metaflow_dagster.metadata.specs import DatasetSpec

Scanner = Callable[[str], SheetScan]  # takes a sheet's name

_XLS = b"\xd0\xcf\x11\xe0"
_MARKUP = re.compile(rb"(?:\xef\xbb\xbf)?\s*(?:<|MIME-Version)")
_DAMAGE = (
    CalamineError, BadZipFile, ParseError, EOFError, zlib.error, struct.error, pl.exceptions.ComputeError,
    LookupError, StopIteration, ValueError, OverflowError,
)  # fmt: skip


def open_workbook(
    content: FileContent, dataset: DatasetSpec, expected: Collection[str], spool: DeliverySpool
) -> SpooledReader:
    """Reads a workbook's table into the spool. The content tells the kind of workbook, whatever the name says."""
    data = b"".join(content.blocks())
    _check_kind(data, content.place)
    with _holding_if_damaged(content.place):
        scanner = _scanner(data, content)
        with CalamineWorkbook.from_filelike(BytesIO(data)) as book:
            names = _candidates(book, dataset, content.place)
            sheets = (_load(book, scanner, name, dataset, expected, content.place) for name in names)
            sheet = _choose(sheets, expected, content.place)
            if sheet is None and dataset.header:
                raise no_header_error(content.place)
            places = spool.put(sheet.frames(content) if sheet else ())
    columns = tuple(SourceColumn(name, canonical=True) for name in (sheet.names if sheet else ()))
    fields = {field: field for field in map(source_field, range(len(columns)))}
    head, respelt = (sheet.head, sheet.respelt) if sheet else (None, set())
    return SpooledReader([content], columns, spool, places, fields, head, respelt, separator="\t")


def filled_sheets(content: FileContent) -> list[str]:
    """Names a workbook's visible sheets, without the empty ones if there are several."""
    data = b"".join(content.blocks())
    _check_kind(data, content.place)
    with _holding_if_damaged(content.place):
        scanner = _scanner(data, content)
        with CalamineWorkbook.from_filelike(BytesIO(data)) as book:
            names = _visible(book)
            return [name for name in names if len(names) == 1 or _cells(book, scanner, name, content.place)[0].start]


def _check_kind(data: bytes, place: str) -> None:
    """Holds a web page or delimited text that has a workbook's name, as exports of web applications often do."""
    if _MARKUP.match(data):
        raise Held(f"{place}: this cannot be read as a workbook: it is HTML or XML. Open it, and save it as xlsx.")
    if not data.startswith((_XLS, b"PK")) and b"\n" in data[:10_000] and (b"\0" not in data or data[0] >= 0xFE):
        message = f"{place}: this cannot be read as a workbook: it is text. Set format to csv in datasets.csv."
        raise NeedsOption(message, {"format": "csv"})


def _scanner(data: bytes, content: FileContent) -> Scanner:
    """Gives the scanner for this kind of workbook. Refuses one that unpacks to too much."""
    if data.startswith(_XLS):
        return partial(scan_xls, data)
    archive = ZipFile(BytesIO(data))
    content.check_expansion(sum(member.file_size for member in archive.infolist()))
    if "content.xml" in archive.namelist():
        return scan_ods(archive, content.place).__getitem__
    if workbook_path(archive).endswith(".bin"):
        return partial(scan_xlsb, archive)
    return partial(scan_xlsx, archive, place=content.place)


@contextmanager
def _holding_if_damaged(place: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as fault:
        raise Held(
            f"{place}: this cannot be read as a workbook ({fault}). It may be damaged, or locked with a password. "
            "Open it, and save it again as xlsx."
        ) from None


def _visible(book: CalamineWorkbook) -> list[str]:
    sheets = (sheet for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet)
    return [sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible]


def _candidates(book: CalamineWorkbook, dataset: DatasetSpec, place: str) -> list[str]:
    """Names the sheets on which the table may be: the one that `sheet` names, or else all the visible ones."""
    if dataset.sheet is None:
        return _visible(book)
    names = [sheet.name for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    if found := [name for name in names if name.strip().casefold() == dataset.sheet.strip().casefold()]:
        return found
    raise Held(
        f"{place}: there is no sheet '{dataset.sheet}', only {_listed(names)}.{suggestion(dataset.sheet, names)} "
        "Set sheet in datasets.csv."
    )


def _load(
    book: CalamineWorkbook, scanner: Scanner, name: str, dataset: DatasetSpec, expected: Collection[str], place: str
) -> Sheet:
    cells, scan = _cells(book, scanner, name, place)
    sheet = Sheet(cells, scan, cells.merged_cell_ranges if scan.merges is None else scan.merges, dataset)
    sheet.find_header(expected, place)
    return sheet


def _cells(book: CalamineWorkbook, scanner: Scanner, name: str, place: str) -> tuple[CalamineSheet, SheetScan]:
    """Loads a sheet, once its scan shows that it is not too large."""
    scan = scanner(name)
    scan.check_size(name, place)
    return book.get_sheet_by_name(name, load_merged_cells=scan.merges is None), scan


def _choose(sheets: Iterator[Sheet], expected: Collection[str], place: str) -> Sheet | None:
    """Picks the only sheet with content, or else the only one whose header has most of the expected names."""
    filled: list[str] = []
    chosen, fitting = None, 0
    for sheet in sheets:
        fits = 2 * count_expected(sheet.names, expected) > len(expected)
        if sheet.names:
            chosen = sheet if fits or not filled else chosen
            filled.append(sheet.cells.name)
            fitting += fits
    if len(filled) > 1 and fitting != 1:
        raise Held(f"{place}: the table could be on any of the sheets {_listed(filled)}. Set sheet in datasets.csv.")
    return chosen


def _listed(names: list[str]) -> str:
    return ", ".join(f"'{name}'" for name in names)
