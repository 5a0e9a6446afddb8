"""Sends frames to the server with COPY: into a table, or as a temporary relation to join."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from hashlib import sha256
from typing import Any

import polars as pl
import psycopg
import sqlalchemy as sa

from metaflow_dagster.errors import Held
from metaflow_dagster.frames.dtypes import type_of
from metaflow_dagster.frames.prefetch import prefetched
from metaflow_dagster.warehouse.names import numbered
from metaflow_dagster.warehouse.postgres.connection import driver_connection, quoted, run
from metaflow_dagster.warehouse.postgres.types import native_name
from metaflow_dagster.warehouse.sql.clauses import NativeType
from metaflow_dagster.warehouse.sql.session import Session

_FEW_ROWS = 200  # up to here, psycopg's own conversion of each value costs less than setting up a bulk one
_FEW_BYTES = 2**20
_SLICE_CELLS = 500_000  # the server reads one slice while the next is encoded


def copy_in(session: Session, table: str, rows: pl.DataFrame, native_types: Sequence[str]) -> None:
    """Copies the rows into `table`, whose name is quoted. All but a few rows go in the binary format."""
    _refuse_nul(rows)
    target = f"{table} ({', '.join(map(quoted, rows.columns))})"
    with driver_connection(session).cursor() as cursor:
        few = rows.height <= _FEW_ROWS and rows.estimated_size() <= _FEW_BYTES
        if few or not _copy_binary(cursor, target, numbered(rows), native_types):
            with cursor.copy(f"COPY {target} FROM STDIN") as copy:
                for row in numbered(rows).iter_rows():
                    copy.write_row(row)


def _copy_binary(cursor: psycopg.Cursor[Any], target: str, rows: pl.DataFrame, native_types: Sequence[str]) -> bool:
    """Copies the rows in the binary format. Sends nothing and gives False if only the server can convert a column."""
    from metaflow_dagster.warehouse.postgres import binary_format  # PyArrow is slow to import

    if not all(map(binary_format.can_encode, rows.get_columns(), native_types)):
        return False
    with cursor.copy(f"COPY {target} FROM STDIN (FORMAT binary)") as copy:
        copy.write(binary_format.HEADER)
        slices = rows.iter_slices(_SLICE_CELLS // rows.width)
        for encoded in prefetched(binary_format.encode(part, native_types) for part in slices):
            copy.write(encoded)
        copy.write(binary_format.TRAILER)
    return True


def _refuse_nul(rows: pl.DataFrame) -> None:
    if pl.String not in rows.dtypes:
        return
    found = numbered(rows).select(pl.col(pl.String).str.contains("\0", literal=True).any())
    for field, has_nul in found.row(0, named=True).items():
        if has_nul:
            raise Held(
                f"A value of {rows.columns[int(field[1:])]!r} has a NUL character, which PostgreSQL cannot store in "
                "text. Remove it in the source, or with an expression in columns.csv."
            )


class Staging:
    """Makes a frame available to join: a few rows as array parameters, and more as a temporary table.

    The tables are used again within a transaction, since each holds locks until its end.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._in_use = 0

    @contextmanager
    def staged(self, rows: pl.DataFrame) -> Iterator[sa.FromClause]:
        natives = [native_name(type_of(dtype)) for dtype in rows.dtypes]
        _refuse_nul(rows)
        self._in_use += 1
        try:
            yield _arrays(rows, natives) if rows.height <= _FEW_ROWS else self._table(numbered(rows), natives)
        finally:
            self._in_use -= 1

    def _table(self, rows: pl.DataFrame, natives: Sequence[str]) -> sa.FromClause:
        columns = ", ".join(f"{name} {native}" for name, native in zip(rows.columns, natives, strict=True))
        name = f"_mfd_staged_{self._in_use}_{sha256(columns.encode()).hexdigest()[:16]}"
        table = f"pg_temp.{name}"
        run(self._session, f"CREATE TABLE IF NOT EXISTS {table} ({columns}) ON COMMIT DROP; TRUNCATE {table}")
        full_names = run(self._session, "SELECT format_type(unnest(%s::regtype[]), -1)", [natives])
        copy_in(self._session, table, rows, [native for (native,) in full_names])
        run(self._session, f"SET LOCAL default_statistics_target = 5; ANALYZE {table}; RESET default_statistics_target")
        return sa.table(name, *map(sa.column, rows.columns), schema="pg_temp")


def _arrays(rows: pl.DataFrame, natives: Sequence[str]) -> sa.FromClause:
    arrays = (
        sa.cast(sa.type_coerce(values.to_list(), sa.types.NullType()), NativeType(f"{native}[]"))
        for values, native in zip(rows.get_columns(), natives, strict=True)
    )
    return sa.func.unnest(*arrays).table_valued(*numbered(rows).columns).render_derived(name="_mfd_staged")
