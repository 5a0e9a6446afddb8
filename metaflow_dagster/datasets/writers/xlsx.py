"""A workbook of one sheet. A value that Excel's own types would change is written as text."""

from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from tempfile import TemporaryDirectory
from typing import Any

import polars as pl

from metaflow_dagster.datasets.formats.names import is_gzip
from metaflow_dagster.datasets.formats.spelling import as_text
from metaflow_dagster.datasets.writers.base import Target
from metaflow_dagster.errors import Held

MAX_ROWS = 1_048_576
MAX_COLUMNS = 16_384
MAX_CHARACTERS = 32_767
_DIGITS = 15
_FIRST_TRUE_DAY = datetime(1900, 3, 1)  # Excel believes in a 29 February 1900
_FORMATS = {"date": "yyyy-mm-dd", "timestamp": "yyyy-mm-dd hh:mm:ss", "time": "hh:mm:ss"}
_REMEDY = "Write the table as CSV or Parquet."

CellWriter = Callable[[int, int, Any], object]


class _Double(float):
    """XlsxWriter formats a number with 16 digits, and a double may need 17."""

    def __format__(self, _: str) -> str:
        return float.__repr__(self)


def write_xlsx(target: Target, chunks: Iterable[pl.DataFrame]) -> None:
    import xlsxwriter  # type: ignore[import-untyped]

    if is_gzip(target.name) or len(target.columns) > MAX_COLUMNS:
        raise Held(f"{target.name}: a workbook cannot be gzipped or have over {MAX_COLUMNS:,} columns. {_REMEDY}")
    with TemporaryDirectory(prefix="mfd-", ignore_cleanup_errors=True) as folder, target.path.open("wb") as file:
        options = {"constant_memory": True, "tmpdir": folder, "use_zip64": True}
        with xlsxwriter.Workbook(file, options) as book:
            try:
                sheet = book.add_worksheet(target.dataset.sheet)
            except xlsxwriter.exceptions.InvalidWorksheetName as fault:
                raise Held(f"{target.name}: {fault} Change sheet in datasets.csv.") from None
            writers = [_cell_writer(book, sheet, each.kind) for each in target.columns.values()]
            sheet.set_column(0, len(writers) - 1, 20)
            for row, cells in enumerate(_rows(target, chunks)):
                for column, cell in enumerate(cells):
                    if cell is not None:
                        (sheet.write_string if type(cell) is str else writers[column])(row, column, cell)


def _cell_writer(book: Any, sheet: Any, kind: str) -> CellWriter:
    if kind in _FORMATS:
        style = book.add_format({"num_format": _FORMATS[kind]})
        return lambda row, column, cell: sheet.write_datetime(row, column, cell, style)
    if kind == "boolean":
        return lambda row, column, cell: sheet.write_boolean(row, column, cell)
    return lambda row, column, cell: sheet.write_number(row, column, _Double(cell) if kind == "double" else cell)


def _rows(target: Target, chunks: Iterable[pl.DataFrame]) -> Iterator[tuple[Any, ...]]:
    count = int(target.dataset.header)
    if count:
        yield tuple(target.columns)
    for chunk in chunks:
        count += chunk.height
        if count > MAX_ROWS:
            raise Held(f"{target.name}: a sheet holds at most {MAX_ROWS:,} rows. {_REMEDY}")
        for piece in target.zoned(chunk).iter_slices(10_000):
            columns = [_cells(values, name, target) for values, name in zip(piece, target.columns, strict=True)]
            yield from zip(*columns, strict=True)


def _cells(values: pl.Series, name: str, target: Target) -> list[Any]:
    texts = as_text(values)
    if values.dtype in (pl.String, pl.Binary):
        _check_lengths(texts, name, target)
        return texts.to_list()
    fits = _fits(values, texts)
    natives = pl.select(pl.when(fits).then(values)).to_series()
    return [text if native is None else native for native, text in zip(natives.to_list(), texts.to_list(), strict=True)]


def _check_lengths(texts: pl.Series, name: str, target: Target) -> None:
    """Excel counts in UTF-16, where an emoji is two."""
    long = texts.filter(texts.str.len_bytes() > MAX_CHARACTERS)
    if any(len(text.encode("utf-16-le")) > 2 * MAX_CHARACTERS for text in long):
        raise Held(
            f"{target.name}: a value of '{name}' is longer than a cell's {MAX_CHARACTERS:,} characters. {_REMEDY}"
        )


def _fits(values: pl.Series, texts: pl.Series) -> pl.Series:
    """Whether Excel has a value that is exactly this one."""
    dtype = values.dtype
    if dtype.is_float():
        return values.is_finite()
    if dtype.is_numeric():
        return texts.str.replace_all(r"[-.]", "").str.strip_chars("0").str.len_bytes() <= _DIGITS
    if dtype == pl.Boolean or (isinstance(dtype, pl.Datetime) and dtype.time_zone):
        return values.is_not_null() & (dtype == pl.Boolean)
    whole = ~texts.str.contains(r"\.\d{4}")
    return (
        whole
        if dtype == pl.Time
        else whole & (values.cast(pl.Datetime("us")) >= _FIRST_TRUE_DAY) & (values.dt.year() <= 9999)
    )
