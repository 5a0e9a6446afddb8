"""Builds the SELECT for PostgreSQL and DuckDB, which share its syntax, and reads their Arrow results."""

from collections.abc import Generator, Sequence
from datetime import UTC, datetime

import polars as pl
from polars._plr import PyArrowCStreamReader

from metaflow_dagster.datasets.databases.base import ReadRequest, ResultColumn, longer_than, watermark_position
from metaflow_dagster.datasets.databases.sql_parameters import ParameterBinder
from metaflow_dagster.metadata.sql import double_quoted


def unfiltered(request: ReadRequest, binder: ParameterBinder) -> str:
    """Gives the SQL for the whole table or query."""
    if isinstance(request.source, str):
        return binder.bind(request.source, request.parameters)
    return f"SELECT * FROM {'.'.join(map(double_quoted, request.source))}"


def filtered(request: ReadRequest, binder: ParameterBinder) -> str:
    """Gives the SQL for the rows that meet `where`."""
    sql = unfiltered(request, binder)
    if not request.where:
        return sql
    inner = f"SELECT * FROM ({sql}) AS source" if isinstance(request.source, str) else sql
    return f"{inner} WHERE ({binder.bind(request.where, request.parameters)})"


def statement(
    request: ReadRequest, binder: ParameterBinder, fields: Sequence[ResultColumn], selections: Sequence[str]
) -> str:
    """Gives the SQL for a read, with `where`, the watermark and the wanted columns.

    Columns go by position, since names may repeat. Each of the `selections` is SQL with {} for its column.
    """
    names = [f"c{position}" for position in range(len(fields))]
    columns = ", ".join(f"{selections[n].format(names[n])} AS r{at}" for at, n in enumerate(request.positions(fields)))
    sql = f"SELECT {columns} FROM ({filtered(request, binder)}) AS t({', '.join(names)})"
    if request.since is None:
        return sql
    position, mark = watermark_position(fields, request.since[0]), request.since[1]
    if mark is None:
        return sql
    column = f"t.c{position}"
    conditions = [f"{column} >= {binder.value(_comparable(mark, fields[position]))}", f"{column} IS NULL"]
    if longer := longer_than(mark):
        conditions.append(f"{column}::text LIKE {binder.value(longer)}")
    if isinstance(mark, str):
        conditions += [f"{column}::text = {binder.value(text)}" for text in request.null_values]
    return f"{sql} WHERE {' OR '.join(conditions)}"


def _comparable(mark: object, field: ResultColumn) -> object:
    """Gives a watermark in a form that ignores the session's time zone, and that a real reads at its own precision."""
    if isinstance(mark, datetime):
        mark = mark.astimezone(UTC) if mark.tzinfo else mark
        return mark.replace(tzinfo=UTC if field.zoned else None)
    return repr(mark) if isinstance(mark, float) else mark


def batches(stream: object) -> Generator[Sequence[pl.Series], None, None]:
    """Yields the batches of an Arrow stream.

    Polars' public reader will not do: it reads ahead on a thread that would outlive the statement after an error.
    """
    reader = PyArrowCStreamReader(stream)
    try:
        while (batch := reader.next_batch(None)) is not None:
            yield pl.DataFrame._from_pydf(batch).get_columns()
    finally:
        del reader  # a traceback would keep the stream open
