"""Opens a workbook and chooses its sheet."""

import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from io import BytesIO
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile, ZipFile

import polars as pl
from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from metaflow_dagster.datasets.formats.content import Content
from metaflow_dagster.datasets.formats.rows import without_footers
from metaflow_dagster.datasets.formats.shelf import Shelf, ShelvedPart
from metaflow_dagster.datasets.formats.xlsx.package import survey
from metaflow_dagster.datasets.formats.xlsx.sheet import Sheet
from metaflow_dagster.delimited.headers import count_expected
from metaflow_dagster.delimited.layout import no_header
from metaflow_dagster.errors import Held, suggestion
from metaflow_dagster.frames.names import source_field
from metaflow_dagster.frames.reading import SourceColumn
from metaflow_dagster.metadata.specs import DatasetSpec

_DAMAGE = (CalamineError, BadZipFile, ParseError, KeyError, EOFError, zlib.error, pl.exceptions.ComputeError)


def open_xlsx(content: Content, dataset: DatasetSpec, expected: Collection[str], shelf: Shelf) -> ShelvedPart:
    data = b"".join(content.blocks())
    with _readable(content), ZipFile(BytesIO(data)) as archive:
        content.check_expansion(sum(member.file_size for member in archive.infolist()))
        with CalamineWorkbook.from_filelike(BytesIO(data)) as book:
            names = _candidates(book, dataset, content.place)
            sheets = (_load(book, archive, name, dataset, expected, content.place) for name in names)
            sheet = _choose(sheets, expected, content.place)
            if sheet is None and dataset.header:
                raise no_header(content.place)
            places = shelf.put(without_footers(sheet.frames(content), dataset.skip_footer) if sheet else ())
    columns = tuple(SourceColumn(name, canonical=True) for name in (sheet.names if sheet else ()))
    return ShelvedPart(
        [content], columns, shelf, places, {field: field for field in map(source_field, range(len(columns)))}
    )


@contextmanager
def _readable(content: Content) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as fault:
        raise Held(
            f"{content.place}: this cannot be read as an xlsx workbook ({fault}). It may be damaged, in an older "
            "format, or locked with a password. Save it again as xlsx."
        ) from None


def _candidates(book: CalamineWorkbook, dataset: DatasetSpec, place: str) -> list[str]:
    sheets = [sheet for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    if dataset.sheet is None:
        return [sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible]
    names = [sheet.name for sheet in sheets]
    if found := [name for name in names if name.strip().casefold() == dataset.sheet.strip().casefold()]:
        return found
    raise Held(
        f"{place}: there is no sheet '{dataset.sheet}', only {_listed(names)}.{suggestion(dataset.sheet, names)} "
        "Set sheet in datasets.csv."
    )


def _load(
    book: CalamineWorkbook, archive: ZipFile, name: str, dataset: DatasetSpec, expected: Collection[str], place: str
) -> Sheet:
    uncalculated = survey(archive, name, place)
    sheet = Sheet(book.get_sheet_by_name(name, load_merged_cells=False), uncalculated, dataset)
    sheet.find_header(expected, place)
    return sheet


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
