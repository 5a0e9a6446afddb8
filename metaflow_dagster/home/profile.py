"""`mfd profile`: each column's share of NULLs, distinct count and range, computed in the warehouse."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from metaflow_dagster.errors import UsageError
from metaflow_dagster.home.time_text import time_text
from metaflow_dagster.metadata.column_types import BOOLEAN
from metaflow_dagster.metadata.engines import Engine
from metaflow_dagster.metadata.secrets import MASK
from metaflow_dagster.metadata.settings import Settings
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.metadata.sql import double_quoted, quoted_table
from metaflow_dagster.warehouse.base import StoredColumn, Warehouse

_COLUMNS_PER_QUERY = 25  # each distinct count takes memory of its own
_MEASURES = 4


@dataclass(frozen=True)
class ColumnProfile:
    """One column's line in `mfd profile`."""

    column: str
    type: str
    rows: int
    nulls: int
    null_share: float
    distinct: int  # NULL is not counted
    low: object  # None if the column has no value, or its type no order
    high: object


def profile(
    warehouse: Warehouse, settings: Settings, spec: TableSpec, is_sensitive: Callable[[str], bool]
) -> tuple[ColumnProfile, ...]:
    """Profiles a table over all its rows, old versions and deleted members too. The audit columns are left out."""
    if spec.target:
        raise UsageError(f"{spec.name} is written to files, and only a warehouse table can be profiled.")
    if (stored := warehouse.describe(spec.name)) is None:
        raise UsageError(f"{spec.name} is not in the warehouse yet. Load it with `mfd run`.")
    table = next((name for name in warehouse.tables() if name.casefold() == spec.name.casefold()), spec.name)
    left_out = {name.casefold() for name in settings.audit_columns.values()}
    columns = [column for column in stored if column.name.casefold() not in left_out]
    groups = (columns[start : start + _COLUMNS_PER_QUERY] for start in range(0, len(columns), _COLUMNS_PER_QUERY))
    return tuple(
        result
        for group in groups
        for result in _profile_columns(warehouse, settings.engine, table, is_sensitive, group)
    )


def _profile_columns(
    warehouse: Warehouse,
    engine: Engine,
    table: str,
    is_sensitive: Callable[[str], bool],
    columns: Sequence[StoredColumn],
) -> Iterator[ColumnProfile]:
    """Profiles these columns with one query."""
    measures = ["count(*)", *(measure for column in columns for measure in _aggregates(column, engine.text_type))]
    select = ", ".join(f"{measure} as m{n}" for n, measure in enumerate(measures))
    answer = pl.concat(warehouse.query(f"select {select} from {quoted_table(table)}"))
    rows, *values = (_value(column) for column in answer)
    for n, column in enumerate(columns):
        filled, distinct, low, high = values[n * _MEASURES : (n + 1) * _MEASURES]
        if filled and column.type == BOOLEAN:
            low, high = bool(low), bool(high)
        if filled and is_sensitive(column.name):
            low = high = MASK
        share = (rows - filled) / rows if rows else 0.0
        yield ColumnProfile(column.name, str(column.type or "other"), rows, rows - filled, share, distinct, low, high)


def _aggregates(column: StoredColumn, text_type: str) -> tuple[str, ...]:
    """Returns the SQL for a column's count, distinct count, minimum and maximum.

    It suits every warehouse: the servers have no min() of a boolean, a UUID or bytes.
    """
    name, kind = double_quoted(column.name), column.type.kind if column.type else None
    text = f"cast({name} as {text_type})"
    value = {None: text, "uuid": f"lower({text})", "boolean": f"cast({name} as int)"}.get(kind, name)
    ends = ("cast(null as int)",) * 2 if kind in (None, "binary") else (f"min({value})", f"max({value})")
    return (f"count({name})", f"count(distinct {value})", *ends)


def _value(column: pl.Series) -> Any:
    """Returns a result column's one value. A date outside Python's years 1 to 9999 is given as text."""
    if isinstance(column.dtype, pl.Date | pl.Datetime):
        text = time_text(column).item()
        return column.item() if text and re.match(r"(?!0000)\d{4}-", text) else text
    return column.item()
