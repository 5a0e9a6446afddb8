"""Writes a table as a file, a chunk at a time. What cannot be written so that it reads back is held, never cut."""

import codecs
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any, Literal, cast

import polars as pl

from metaflow_dagster.datasets.formats.csv.fast_path import join_lines
from metaflow_dagster.datasets.formats.value_text import as_file_text, json_objects
from metaflow_dagster.datasets.formula_escaping import escape_formulas
from metaflow_dagster.delimited.dialect import regex_literal
from metaflow_dagster.errors import Held
from metaflow_dagster.frames.dtypes import dtype_of
from metaflow_dagster.frames.names import source_field
from metaflow_dagster.metadata.column_types import ColumnType
from metaflow_dagster.metadata.file_formats import extension, format_of, is_gzip
from metaflow_dagster.metadata.specs import DatasetSpec


def write_file(
    path: Path, name: str, dataset: DatasetSpec, columns: Mapping[str, ColumnType], chunks: Iterable[pl.DataFrame]
) -> None:
    """Writes a table to `path`, in the format of `name`, which the file will have in the end.

    The chunks hold the columns in order, under any names.
    """
    file_format = format_of(name, dataset, name)
    if (write := _WRITERS.get(file_format)) is None:  # a parameter gave the extension, so the seeds did not show it
        raise Held(f"{name}: {file_format} files can be read but not written. Give the target another extension.")
    write(Target(path, name, dataset, columns), (_typed(chunk, columns) for chunk in chunks if chunk.height))


def _typed(chunk: pl.DataFrame, columns: Mapping[str, ColumnType]) -> pl.DataFrame:
    typed = enumerate(zip(chunk, map(dtype_of, columns.values()), strict=True))
    return pl.DataFrame({source_field(place): values.cast(dtype) for place, (values, dtype) in typed})


@dataclass(frozen=True)
class Target:
    """The file to write, as every writer is given it. `name` is the final name of the file at `path`."""

    path: Path
    name: str
    dataset: DatasetSpec
    columns: Mapping[str, ColumnType]

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Opens the file, with gzip if its name asks for that. Equal content gives equal bytes."""
        with self.path.open("wb") as file:
            if not is_gzip(self.name):
                yield file
                return
            from isal import igzip

            with igzip.IGzipFile("", "wb", fileobj=file, mtime=0) as packed:  # type: ignore[no-untyped-call]
                yield cast(IO[bytes], packed)

    def zoned(self, chunk: pl.DataFrame) -> pl.DataFrame:
        """Marks timestamps as UTC where the dataset would take a bare one for local time."""
        if self.dataset.timezone == "UTC":
            return chunk
        return chunk.with_columns(pl.col(pl.Datetime).dt.replace_time_zone("UTC"))


# CSV

_DELIMITERS = {".tsv": "\t", ".tab": "\t", ".psv": "|"}


def write_csv(target: Target, chunks: Iterable[pl.DataFrame]) -> None:
    encoding = codecs.lookup(target.dataset.encoding or "utf-8").name
    encoder = codecs.getincrementalencoder(encoding)()
    keeps_formulas = target.dataset.formulas == "keep"
    with target.open() as file:
        for texts in _csv_texts(target, chunks):
            data = join_lines(_csv_lines(texts if keeps_formulas else _with_formulas_escaped(texts), target))
            try:
                file.write(data if encoding == "utf-8" else encoder.encode(data.decode()))
            except UnicodeEncodeError as fault:
                raise Held(
                    f"{target.name}: {encoding} has no character U+{ord(fault.object[fault.start]):04X}. "
                    "Set encoding to utf-8 in datasets.csv."
                ) from None


def _csv_texts(target: Target, chunks: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Yields the header, and then each chunk, as frames of text."""
    if target.dataset.header:
        yield pl.DataFrame({str(place): [name] for place, name in enumerate(target.columns)})
    for chunk in chunks:
        yield pl.DataFrame([_csv_text(values, target) for values in target.zoned(chunk)])


def _with_formulas_escaped(texts: pl.DataFrame) -> pl.DataFrame:
    return pl.DataFrame([escape_formulas(column) for column in texts])


def _csv_text(values: pl.Series, target: Target) -> pl.Series:
    if target.dataset.decimal == "," and values.dtype.is_numeric():
        return as_file_text(values).str.replace(".", ",", literal=True)
    return as_file_text(values).alias(values.name)


def _csv_lines(texts: pl.DataFrame, target: Target) -> pl.Series:
    """Joins each row's texts into a line, with quotes only in the columns that need some."""
    dataset = target.dataset
    delimiter = _DELIMITERS.get(extension(target.name), ",") if dataset.delimiter is None else dataset.delimiter
    if not delimiter and texts.width > 1:
        raise Held(f"{target.name}: {texts.width} columns need a separator. Set delimiter in datasets.csv.")
    # With no delimiter declared every likely one is quoted, so that a reader cannot take another.
    others = ",;|\t" if dataset.quote and dataset.delimiter is None else ""
    special = rf"[{regex_literal(delimiter + dataset.quote + others)}\r\n]"
    needy = texts.select(pl.all().str.contains(special).any()).row(0)
    fields = [
        _quoted(field, name, special, target) if needs else pl.col(field)
        for field, name, needs in zip(texts.columns, target.columns, needy, strict=True)
    ]
    return texts.select(pl.concat_str([field.fill_null("") for field in fields], separator=delimiter)).to_series()


def _quoted(field: str, name: str, special: str, target: Target) -> pl.Expr:
    quote, text = target.dataset.quote, pl.col(field)
    if not quote:
        raise Held(f"{target.name}: a value of '{name}' holds the separator or a line end. Set quote in datasets.csv.")
    quoted = pl.lit(quote) + text.str.replace_many([quote], [quote * 2]) + pl.lit(quote)
    return pl.when(text.str.contains(special)).then(quoted).otherwise(text)


# JSON and JSON Lines, always in UTF-8. Decimals are numbers with all their digits.


def write_jsonl(target: Target, chunks: Iterable[pl.DataFrame]) -> None:
    with target.open() as file:
        for chunk in chunks:
            file.write(join_lines(_json_lines(chunk, target)))


def write_json(target: Target, chunks: Iterable[pl.DataFrame]) -> None:
    with target.open() as file:
        file.write(b"[")
        for place, chunk in enumerate(chunks):
            file.write(b",\n" if place else b"\n")
            file.write(join_lines(_json_lines(chunk, target) + ",")[:-2])
        file.write(b"\n]\n")


def _json_lines(chunk: pl.DataFrame, target: Target) -> pl.Series:
    return json_objects(list(target.columns), target.zoned(chunk).get_columns())


# Parquet


def write_parquet(target: Target, chunks: Iterable[pl.DataFrame]) -> None:
    """Writes a Parquet file. Several chunks wait on disk first.

    Polars cannot add to a file, and it would pull the chunks from another thread.
    """
    compression: Literal["gzip", "zstd"] = "gzip" if is_gzip(target.name) else "zstd"
    named = (pl.DataFrame(dict(zip(target.columns, target.zoned(chunk), strict=True))) for chunk in chunks)
    first = list(islice(named, 2))
    with target.path.open("wb") as file:
        if len(first) < 2:
            (first[0] if first else _empty_frame(target)).write_parquet(file, compression=compression)
            return
        with TemporaryDirectory(prefix="mfd-", ignore_cleanup_errors=True) as folder:
            paths = [_spilled(chunk, Path(folder, str(place))) for place, chunk in enumerate(chain(first, named))]
            pl.scan_ipc(paths, glob=False).sink_parquet(file, compression=compression)


def _empty_frame(target: Target) -> pl.DataFrame:
    return target.zoned(pl.DataFrame(schema={name: dtype_of(each) for name, each in target.columns.items()}))


def _spilled(chunk: pl.DataFrame, path: Path) -> Path:
    chunk.write_ipc(path, compression="lz4")
    return path


# Excel

MAX_ROWS = 1_048_576
MAX_COLUMNS = 16_384
MAX_CHARACTERS = 32_767
_DIGITS = 15
_FIRST_TRUE_DAY = datetime(1900, 3, 1)  # Excel believes in a 29 February 1900
_FORMATS = {"date": "yyyy-mm-dd", "timestamp": "yyyy-mm-dd hh:mm:ss", "time": "hh:mm:ss"}
_USE_ANOTHER_FORMAT = "Write the table as CSV or Parquet."

CellWriter = Callable[[int, int, Any], object]


class _Double(float):
    """XlsxWriter formats a number with 16 digits, and a double may need 17."""

    def __format__(self, _: str) -> str:
        return float.__repr__(self)


def write_xlsx(target: Target, chunks: Iterable[pl.DataFrame]) -> None:
    """Writes a workbook of one sheet. A value that Excel's own types would change is written as text."""
    import xlsxwriter  # type: ignore[import-untyped]

    if is_gzip(target.name) or len(target.columns) > MAX_COLUMNS:
        raise Held(
            f"{target.name}: a workbook cannot be gzipped or have over {MAX_COLUMNS:,} columns. {_USE_ANOTHER_FORMAT}"
        )
    with TemporaryDirectory(prefix="mfd-", ignore_cleanup_errors=True) as folder, target.path.open("wb") as file:
        options = {"constant_memory": True, "tmpdir": folder, "use_zip64": True}
        with xlsxwriter.Workbook(file, options) as book:
            try:
                sheet = book.add_worksheet(target.dataset.sheet)
            except xlsxwriter.exceptions.InvalidWorksheetName as fault:
                raise Held(f"{target.name}: {fault} Change sheet in datasets.csv.") from None
            writers = [_cell_writer(book, sheet, each.kind) for each in target.columns.values()]
            sheet.set_column(0, len(writers) - 1, 20)
            for row, cells in enumerate(_sheet_rows(target, chunks)):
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


def _sheet_rows(target: Target, chunks: Iterable[pl.DataFrame]) -> Iterator[tuple[Any, ...]]:
    count = int(target.dataset.header)
    if count:
        yield tuple(target.columns)
    for chunk in chunks:
        count += chunk.height
        if count > MAX_ROWS:
            raise Held(f"{target.name}: a sheet holds at most {MAX_ROWS:,} rows. {_USE_ANOTHER_FORMAT}")
        for piece in target.zoned(chunk).iter_slices(10_000):
            columns = [_cells(values, name, target) for values, name in zip(piece, target.columns, strict=True)]
            yield from zip(*columns, strict=True)


def _cells(values: pl.Series, name: str, target: Target) -> list[Any]:
    """Gives a column's values for XlsxWriter: each in its own type if Excel holds it exactly, and else as text."""
    texts = as_file_text(values)
    if values.dtype in (pl.String, pl.Binary):
        _check_lengths(texts, name, target)
        return texts.to_list()
    fits = _excel_holds(values, texts)
    natives = pl.select(pl.when(fits).then(values)).to_series()
    return [text if native is None else native for native, text in zip(natives.to_list(), texts.to_list(), strict=True)]


def _check_lengths(texts: pl.Series, name: str, target: Target) -> None:
    """Holds a text that is too long for a cell. Excel counts in UTF-16, where an emoji is two characters."""
    long = texts.filter(texts.str.len_bytes() > MAX_CHARACTERS)
    if any(len(text.encode("utf-16-le")) > 2 * MAX_CHARACTERS for text in long):
        raise Held(
            f"{target.name}: a value of '{name}' is longer than a cell's {MAX_CHARACTERS:,} characters. "
            f"{_USE_ANOTHER_FORMAT}"
        )


def _excel_holds(values: pl.Series, texts: pl.Series) -> pl.Series:
    """Tells for each value whether Excel has one that is exactly the same."""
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


_WRITERS = {"csv": write_csv, "parquet": write_parquet, "json": write_json, "jsonl": write_jsonl, "xlsx": write_xlsx}
