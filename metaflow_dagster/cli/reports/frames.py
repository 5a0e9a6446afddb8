"""A query's rows as a table, JSON or CSV."""

import sys

import polars as pl

from metaflow_dagster.cli.json_text import to_json
from metaflow_dagster.cli.reports.wording import cell, counted
from metaflow_dagster.cli.terminal import say, table, write

MOST_ROWS_ON_A_TERMINAL = 200
_SLICE = 20_000


def show_frame(frame: pl.DataFrame) -> None:
    shown = frame.head(MOST_ROWS_ON_A_TERMINAL) if sys.stdout.isatty() else frame
    rows = [[cell(value) for value in row] for row in _with_times_as_text(shown, " ").iter_rows()]
    table(frame.columns, rows, right=[n for n, dtype in enumerate(frame.dtypes) if dtype.is_numeric()])
    if shown.height < frame.height:
        say(f"The first {shown.height} of {counted(frame.height, 'row')}. --csv and --json print them all.")
    elif sys.stdout.isatty():
        say(f"{counted(frame.height, 'row')}.")


def write_json(frame: pl.DataFrame) -> None:
    """An array of objects, one on each line."""
    write("[")
    for n, part in enumerate(frame.iter_slices(_SLICE)):
        rows = _with_times_as_text(part, "T").iter_rows()
        lines = (to_json(dict(zip(frame.columns, row, strict=True)), indent=None) for row in rows)
        write(("," if n else "") + "\n" + ",\n".join(lines))
    write("\n]\n")


def write_csv(frame: pl.DataFrame) -> None:
    write(pl.DataFrame(schema=dict.fromkeys(frame.columns, pl.String)).write_csv())
    for part in frame.iter_slices(_SLICE):
        write(pl.DataFrame(map(_flat, _with_times_as_text(part, " "))).write_csv(include_header=False))


def _with_times_as_text(frame: pl.DataFrame, separator: str) -> pl.DataFrame:
    """Python's own times have neither nanoseconds nor years past 9999. Names become positions, never patterns."""
    return pl.DataFrame([_time_text(column.alias(f"c{n}"), separator) for n, column in enumerate(frame)])


def _time_text(column: pl.Series, separator: str) -> pl.Series:
    if isinstance(column.dtype, pl.Datetime):
        return column.dt.to_string(f"%Y-%m-%d{separator}%H:%M:%S%.f{'%:z' if column.dtype.time_zone else ''}")
    if column.dtype == pl.Time:
        return column.dt.to_string("%H:%M:%S%.f")
    return column.dt.to_string("iso") if column.dtype.is_temporal() else column


def _flat(column: pl.Series) -> pl.Series:
    if column.dtype == pl.Binary:
        return column.bin.encode("hex")
    if column.dtype.is_nested():
        return pl.Series(column.name, [None if item is None else cell(item) for item in column.to_list()], pl.String)
    return column
