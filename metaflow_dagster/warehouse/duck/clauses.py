"""The parts of statements that choose rows. The stored table is `t`, and a frame is `f`."""

from collections.abc import Collection, Sequence
from typing import cast

import polars as pl

from metaflow_dagster.metadata.column_types import ColumnType
from metaflow_dagster.warehouse.base import Columns, Condition, Where
from metaflow_dagster.warehouse.duck.catalog import StoredTable
from metaflow_dagster.warehouse.duck.inputs import Inputs
from metaflow_dagster.warehouse.duck.quoting import literal, qualified, quoted
from metaflow_dagster.warehouse.duck.types import spelling

_LONGEST_LIST = 32
_MANY_KEYS = 2000


def select(table: StoredTable, inputs: Inputs, columns: Columns, where: Where, keys: pl.DataFrame | None = None) -> str:
    """With many keys, finding the rows' ids first spares DuckDB from reading the other columns of all the rest."""
    rows = chosen_rows(table, inputs, where, keys)
    wide_lookup = keys is not None and keys.height > _MANY_KEYS and len(columns) > 2 * keys.width
    if wide_lookup and all(column.name.casefold() != "rowid" for column in table.columns):
        rows = f"FROM {qualified(table.name)} t WHERE t.rowid IN (SELECT t.rowid {rows})"
    values = (f"{_read_as(table, *column)} AS c{place}" for place, column in enumerate(columns.items()))
    return f"SELECT {', '.join(values)} {rows}"


def _read_as(table: StoredTable, name: str, kind: ColumnType) -> str:
    value, wanted = f"t.{quoted(name)}", spelling(kind)
    if kind.kind == "time":  # Polars would take 24:00 for NULL
        fault = literal(f"'{name}' of {table.name} holds 24:00, which cannot be read. Correct it there.")
        return f"CASE WHEN hour({value}::TIME) = 24 THEN error({fault}) ELSE {value}::TIME END"
    return value if table.spellings.get(name) == wanted.upper() else f"{value}::{wanted}"


def chosen_rows(table: StoredTable, inputs: Inputs, where: Where, keys: pl.DataFrame | None = None) -> str:
    """The FROM and WHERE clauses."""
    tests = [_test(table, condition, inputs) for condition in where]
    if keys is not None:
        tests.append(_among(table, keys, inputs))
    return f"FROM {qualified(table.name)} t" + (f" WHERE {' AND '.join(tests)}" if tests else "")


def matching(table: StoredTable, frame: pl.DataFrame, on: Sequence[str]) -> str:
    return " AND ".join(_match(table, frame.get_column(name), frame.get_column_index(name)) for name in on)


def frame_value(frame: pl.DataFrame, name: str) -> str:
    return _value(frame.get_column(name), frame.get_column_index(name))


def _value(values: pl.Series, position: int) -> str:
    if values.dtype == pl.Null:
        return "NULL"
    return f"f.c{position}::TIME" if values.dtype == pl.Time else f"f.c{position}"


def _among(table: StoredTable, keys: pl.DataFrame, inputs: Inputs) -> str:
    if keys.is_empty():
        return "false"
    return f"EXISTS (SELECT 1 FROM {inputs.frame(keys)} f WHERE {matching(table, keys, keys.columns)})"


def _match(table: StoredTable, values: pl.Series, position: int) -> str:
    """Plain equality lets DuckDB filter while it scans, so it is used unless there is a NULL to match."""
    subject, stored = f"t.{quoted(values.name)}", table.column(values.name)
    if values.dtype == pl.String and not (stored and stored.type and stored.type.kind == "text"):
        subject += "::VARCHAR"
    return f"{subject} {'IS NOT DISTINCT FROM' if values.has_nulls() else '='} {_value(values, position)}"


def _test(table: StoredTable, condition: Condition, inputs: Inputs) -> str:
    subject = f"t.{quoted(condition.column)}"
    match condition.operator, condition.value:
        case "=", None:
            return f"{subject} IS NULL"
        case "!=", value:
            return f"{subject} IS DISTINCT FROM {inputs.value(value)}"
        case "in", values:
            return _listed(table, condition.column, list(cast(Collection[object], values)), inputs)
        case operator, value:
            return f"{subject} {operator} {inputs.value(value)}"


def _listed(table: StoredTable, column: str, values: list[object], inputs: Inputs) -> str:
    if not values or len(values) > _LONGEST_LIST or None in values:
        return _among(table, pl.Series(column, values).to_frame(), inputs)
    return f"t.{quoted(column)} IN ({', '.join(map(inputs.value, values))})"
