"""Prints a query's rows as a table, JSON or CSV."""

from collections.abc import Iterable

import polars as pl

from metaflow_dagster.cli.json_text import to_json
from metaflow_dagster.cli.reports.wording import cell, counted
from metaflow_dagster.cli.terminal import one_line, say, table, width, write
from metaflow_dagster.datasets.formula_escaping import escape_formulas
from metaflow_dagster.home.time_text import time_text

MAX_TERMINAL_ROWS = 200
_MIN_COLUMN_WIDTH = 20  # characters
_ROWS_PER_WRITE = 20_000


def show_frame(frame: pl.DataFrame) -> None:
    """Prints the rows as a table or, if the terminal is too narrow, with one value on each line."""
    shown = frame.head(MAX_TERMINAL_ROWS) if width() else frame
    rows = [[cell(value) for value in row] for row in _with_times_as_text(shown, " ").iter_rows()]
    if rows and _too_wide(frame.columns, rows):
        _show_records(frame.columns, rows)
    else:
        table(frame.columns, rows, right=[n for n, dtype in enumerate(frame.dtypes) if dtype.is_numeric()])
    if shown.height < frame.height:
        say(f"The first {shown.height} of {counted(frame.height, 'row')}. --csv and --json print them all.")
    elif width():
        say(f"{counted(frame.height, 'row')}.")


def _too_wide(names: list[str], rows: list[list[str]]) -> bool:
    """Whether a terminal would have to break even short values."""
    needed = (min(max(map(len, column)), _MIN_COLUMN_WIDTH) + 2 for column in zip(names, *rows, strict=True))
    return (screen := width()) is not None and sum(needed) > screen


def _show_records(names: list[str], rows: list[list[str]]) -> None:
    indent = max(map(len, names))
    for row in rows:
        say("".join(one_line(f"{name:<{indent}}  {value}") + "\n" for name, value in zip(names, row, strict=True)))


def write_json(frame: pl.DataFrame) -> None:
    """Prints an array of objects, one on each line."""
    write("[")
    for n, part in enumerate(frame.iter_slices(_ROWS_PER_WRITE)):
        rows = _with_times_as_text(part, "T").iter_rows()
        lines = (to_json(dict(zip(frame.columns, row, strict=True)), indent=None) for row in rows)
        write(("," if n else "") + "\n" + ",\n".join(lines))
    write("\n]\n")


def write_csv(frame: pl.DataFrame, raw: bool = False) -> None:
    """Prints CSV. Unless `raw`, text that a spreadsheet would run as a formula gets an apostrophe before it."""

    def write_rows(columns: Iterable[pl.Series]) -> None:
        write(pl.DataFrame(list(columns if raw else map(escape_formulas, columns))).write_csv(include_header=False))

    write_rows(pl.Series(f"c{n}", [name]) for n, name in enumerate(frame.columns))
    for part in frame.iter_slices(_ROWS_PER_WRITE):
        write_rows(map(_csv_column, _with_times_as_text(part, " ")))


def _with_times_as_text(frame: pl.DataFrame, separator: str) -> pl.DataFrame:
    """Formats the dates and times. Columns are renamed by position, so that Polars takes no name for a regex."""
    return pl.DataFrame([time_text(column.alias(f"c{n}"), separator) for n, column in enumerate(frame)])


def _csv_column(column: pl.Series) -> pl.Series:
    """Turns binary and nested values, which CSV cannot hold, into text."""
    if column.dtype == pl.Binary:
        return column.bin.encode("hex")
    if column.dtype.is_nested():
        return pl.Series(column.name, [None if item is None else cell(item) for item in column.to_list()], pl.String)
    return column
