"""Builds the clauses that choose rows. In them the stored table is `t`, and a frame is `f`."""

from collections.abc import Collection, Sequence
from typing import cast

import polars as pl

from metaflow_dagster.metadata.column_types import ColumnType
from metaflow_dagster.warehouse.base import Columns, Condition, Where
from metaflow_dagster.warehouse.duck.catalog import StoredTable
from metaflow_dagster.warehouse.duck.inputs import Inputs, literal, qualified, quoted
from metaflow_dagster.warehouse.duck.types import sql_type

_LONGEST_LIST = 32
_MANY_KEYS = 2000


def select(table: StoredTable, inputs: Inputs, columns: Columns, where: Where, keys: pl.DataFrame | None = None) -> str:
    """Builds a SELECT of the columns as c0, c1 and so on.

    With many keys it finds the rows' ids first, which spares DuckDB from reading the other columns of all the rest.
    """
    rows = from_where(table, inputs, where, keys)
    wide_lookup = keys is not None and keys.height > _MANY_KEYS and len(columns) > 2 * keys.width
    if wide_lookup and all(column.name.casefold() != "rowid" for column in table.columns):
        rows = f"FROM {qualified(table.name)} t WHERE t.rowid IN (SELECT t.rowid {rows})"
    values = (f"{_read_as(table, *column)} AS c{place}" for place, column in enumerate(columns.items()))
    return f"SELECT {', '.join(values)} {rows}"


def _read_as(table: StoredTable, name: str, kind: ColumnType) -> str:
    value, wanted = f"t.{quoted(name)}", sql_type(kind)
    if kind.kind == "time":  # Polars would take 24:00 for NULL
        fault = literal(f"'{name}' of {table.name} holds 24:00, which cannot be read. Correct it there.")
        return f"CASE WHEN hour({value}::TIME) = 24 THEN error({fault}) ELSE {value}::TIME END"
    return value if table.native_types.get(name) == wanted.upper() else f"{value}::{wanted}"


def from_where(table: StoredTable, inputs: Inputs, where: Where, keys: pl.DataFrame | None = None) -> str:
    """Builds the FROM and WHERE clauses for the rows that meet `where` and match a row of `keys`."""
    conditions = [_condition(table, condition, inputs) for condition in where]
    if keys is not None:
        conditions.append(_has_key_in(table, keys, inputs))
    return f"FROM {qualified(table.name)} t" + (f" WHERE {' AND '.join(conditions)}" if conditions else "")


def join_condition(table: StoredTable, frame: pl.DataFrame, on: Sequence[str]) -> str:
    """Builds the condition that joins the table to the frame `on` these columns. NULL matches NULL."""
    return " AND ".join(_match(table, frame.get_column(name), frame.get_column_index(name)) for name in on)


def frame_value(frame: pl.DataFrame, name: str) -> str:
    """Gives the SQL for one of the frame's columns."""
    return _value(frame.get_column(name), frame.get_column_index(name))


def _value(values: pl.Series, position: int) -> str:
    if values.dtype == pl.Null:
        return "NULL"
    return f"f.c{position}::TIME" if values.dtype == pl.Time else f"f.c{position}"


def _has_key_in(table: StoredTable, keys: pl.DataFrame, inputs: Inputs) -> str:
    if keys.is_empty():
        return "false"
    return f"EXISTS (SELECT 1 FROM {inputs.frame(keys)} f WHERE {join_condition(table, keys, keys.columns)})"


def _match(table: StoredTable, values: pl.Series, position: int) -> str:
    """Compares a stored column with a frame's. Without NULLs it uses `=`, which lets DuckDB filter while it scans."""
    subject, stored = f"t.{quoted(values.name)}", table.column(values.name)
    if values.dtype == pl.String and not (stored and stored.type and stored.type.kind == "text"):
        subject += "::VARCHAR"
    return f"{subject} {'IS NOT DISTINCT FROM' if values.has_nulls() else '='} {_value(values, position)}"


def _condition(table: StoredTable, condition: Condition, inputs: Inputs) -> str:
    subject = f"t.{quoted(condition.column)}"
    match condition.operator, condition.value:
        case "=", None:
            return f"{subject} IS NULL"
        case "!=", value:
            return f"{subject} IS DISTINCT FROM {inputs.value(value)}"
        case "in", values:
            return _is_in(table, condition.column, list(cast(Collection[object], values)), inputs)
        case operator, value:
            return f"{subject} {operator} {inputs.value(value)}"


def _is_in(table: StoredTable, column: str, values: list[object], inputs: Inputs) -> str:
    if not values or len(values) > _LONGEST_LIST or None in values:
        return _has_key_in(table, pl.Series(column, values).to_frame(), inputs)
    return f"t.{quoted(column)} IN ({', '.join(map(inputs.value, values))})"
