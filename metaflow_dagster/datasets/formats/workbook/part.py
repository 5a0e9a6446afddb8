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

from metaflow_dagster.datasets.formats.content import Content
from metaflow_dagster.datasets.formats.shelf import Shelf, ShelvedPart
from metaflow_dagster.datasets.formats.workbook.ods import survey_ods
from metaflow_dagster.datasets.formats.workbook.sheet import Sheet
from metaflow_dagster.datasets.formats.workbook.survey import Survey
from metaflow_dagster.datasets.formats.workbook.xls import survey_xls
from metaflow_dagster.datasets.formats.workbook.xlsb import survey_xlsb
from metaflow_dagster.datasets.formats.workbook.xlsx import survey_xlsx, workbook_path
from metaflow_dagster.delimited.headers import count_expected
from metaflow_dagster.delimited.layout import no_header_error
from metaflow_dagster.errors import Held, NeedsOption, suggestion
from metaflow_dagster.frames.names import source_field
from metaflow_dagster.frames.reading import SourceColumn
from metaflow_dagster.metadata.specs import DatasetSpec

Surveyor = Callable[[str], Survey]  # takes a sheet's name

_XLS = b"\xd0\xcf\x11\xe0"
_MARKUP = re.compile(rb"(?:\xef\xbb\xbf)?\s*(?:<|MIME-Version)")
_DAMAGE = (
    CalamineError, BadZipFile, ParseError, EOFError, zlib.error, struct.error, pl.exceptions.ComputeError,
    LookupError, StopIteration, ValueError, OverflowError,
)  # fmt: skip


def open_workbook(content: Content, dataset: DatasetSpec, expected: Collection[str], shelf: Shelf) -> ShelvedPart:
    """The content tells which kind of workbook it is, whatever the file's name says."""
    data = b"".join(content.blocks())
    _check_kind(data, content.place)
    with _readable(content.place):
        surveyor = _surveyor(data, content)
        with CalamineWorkbook.from_filelike(BytesIO(data)) as book:
            names = _candidates(book, dataset, content.place)
            sheets = (_load(book, surveyor, name, dataset, expected, content.place) for name in names)
            sheet = _choose(sheets, expected, content.place)
            if sheet is None and dataset.header:
                raise no_header_error(content.place)
            places = shelf.put(sheet.frames(content) if sheet else ())
    columns = tuple(SourceColumn(name, canonical=True) for name in (sheet.names if sheet else ()))
    fields = {field: field for field in map(source_field, range(len(columns)))}
    head, respelt = (sheet.head, sheet.respelt) if sheet else (None, set())
    return ShelvedPart([content], columns, shelf, places, fields, head, respelt, separator="\t")


def filled_sheets(content: Content) -> list[str]:
    """The names of a workbook's visible sheets, without the empty ones if there are several."""
    data = b"".join(content.blocks())
    _check_kind(data, content.place)
    with _readable(content.place):
        surveyor = _surveyor(data, content)
        with CalamineWorkbook.from_filelike(BytesIO(data)) as book:
            names = _visible(book)
            return [name for name in names if len(names) == 1 or _cells(book, surveyor, name, content.place)[0].start]


def _check_kind(data: bytes, place: str) -> None:
    """Web applications often give a workbook's name to a page or to delimited text."""
    if _MARKUP.match(data):
        raise Held(f"{place}: this cannot be read as a workbook: it is HTML or XML. Open it, and save it as xlsx.")
    if not data.startswith((_XLS, b"PK")) and b"\n" in data[:10_000] and (b"\0" not in data or data[0] >= 0xFE):
        message = f"{place}: this cannot be read as a workbook: it is text. Set format to csv in datasets.csv."
        raise NeedsOption(message, {"format": "csv"})


def _surveyor(data: bytes, content: Content) -> Surveyor:
    """The survey for this kind of workbook. Refuses one that unpacks to too much."""
    if data.startswith(_XLS):
        return partial(survey_xls, data)
    archive = ZipFile(BytesIO(data))
    content.check_expansion(sum(member.file_size for member in archive.infolist()))
    if "content.xml" in archive.namelist():
        return survey_ods(archive, content.place).__getitem__
    if workbook_path(archive).endswith(".bin"):
        return partial(survey_xlsb, archive)
    return partial(survey_xlsx, archive, place=content.place)


@contextmanager
def _readable(place: str) -> Iterator[None]:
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
    book: CalamineWorkbook, surveyor: Surveyor, name: str, dataset: DatasetSpec, expected: Collection[str], place: str
) -> Sheet:
    cells, survey = _cells(book, surveyor, name, place)
    sheet = Sheet(cells, survey, cells.merged_cell_ranges if survey.merges is None else survey.merges, dataset)
    sheet.find_header(expected, place)
    return sheet


def _cells(book: CalamineWorkbook, surveyor: Surveyor, name: str, place: str) -> tuple[CalamineSheet, Survey]:
    """Loads a sheet, once its survey shows that it is not too large."""
    survey = surveyor(name)
    survey.check_size(name, place)
    return book.get_sheet_by_name(name, load_merged_cells=survey.merges is None), survey


def _choose(sheets: Iterator[Sheet], expected: Collection[str], place: str) -> Sheet | None:
    """The only sheet with content, or else the only one whose header has most of the expected names."""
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
