"""SQLite, which does not enforce declared types, and keeps times as text."""

import re
from collections.abc import Mapping
from datetime import UTC, date, datetime, time
from decimal import Decimal
from pathlib import Path
from typing import Any
from urllib.parse import quote

import sqlalchemy as sa

from metaflow_dagster.datasets.databases.alchemy.flavour import Expression, Flavour, SqlType
from metaflow_dagster.datasets.databases.base import CONNECT_SECONDS, normalizing_steps
from metaflow_dagster.datasets.databases.sql_parameters import SqlSyntax
from metaflow_dagster.errors import Unavailable

# In the order that they are tried. SQLAlchemy's reflection would take UUID, MONEY or STRING for a number.
_DECLARED: tuple[tuple[str, type[SqlType]], ...] = (
    ("INT(?!ERVAL)", sa.BigInteger),
    ("CHAR|CLOB|TEXT|JSON", sa.Text),
    ("BLOB|BINARY", sa.LargeBinary),
    ("REAL|FLOA|DOUB", sa.Float),
    ("BOOL|^BIT$", sa.Boolean),
    ("DATETIME|TIMESTAMP", sa.DateTime),
    ("^DATE$", sa.Date),
    ("^TIME$", sa.Time),
)
_DECIMAL = re.compile(r"(?:NUMERIC|DECIMAL|NUMBER) *\( *([1-9]\d*) *(?:, *(\d+) *)?\)")
# A view says BLOB of a column that has no declared type at all.
_KEY_COLLATIONS = sa.text(
    "SELECT part.name, upper(part.coll) FROM pragma_index_list(:name, :schema) AS listed, "
    "pragma_index_xinfo(listed.name, :schema) AS part WHERE listed.origin = 'pk' AND part.key"
)
_NOT_NULL = sa.text('SELECT name FROM pragma_table_xinfo(:name, :schema) WHERE "notnull"')
_COLUMNS = sa.text(
    """SELECT name, CASE WHEN type <> 'BLOB' THEN type
        WHEN EXISTS (SELECT 1 FROM sqlite_master m WHERE m.name = :name AND m.type = 'table') THEN type ELSE '' END
    FROM pragma_table_xinfo(:name, :schema) WHERE hidden <> 1"""
)


class Sqlite(Flavour):
    """The flavour for SQLite. It opens the file read-only, and goes by the type names that a table declares."""

    syntax = SqlSyntax(brackets=True)

    def engine(self, url: sa.URL, options: Mapping[str, object]) -> sa.Engine:
        if not (url.database or "").startswith("file:"):
            url = _read_only(url)
        engine = sa.create_engine(url, connect_args={"timeout": CONNECT_SECONDS, **options}, max_overflow=-1)
        sa.event.listen(engine, "connect", _add_functions)
        return engine

    def normalizing(self, connection: sa.Connection, schema: str, name: str) -> dict[str, tuple[str, ...]]:
        """Goes by the collations of the primary key's index, since SQLite tells no others."""
        collations = connection.execute(_KEY_COLLATIONS, {"name": name, "schema": schema})
        return {column: normalizing_steps(each == "RTRIM", each == "NOCASE") for column, each in collations}

    def not_null(self, connection: sa.Connection, schema: str, name: str) -> tuple[str, ...]:
        return tuple(connection.scalars(_NOT_NULL, {"name": name, "schema": schema}))

    def table_types(self, connection: sa.Connection, schema: str, name: str) -> list[tuple[str, SqlType]]:
        rows = connection.execute(_COLUMNS, {"name": name, "schema": schema}).all()
        if not rows:
            raise Unavailable("it is no longer there.")
        return [(column, _sql_type(declared.upper())) for column, declared in rows]

    def query_types(self, connection: sa.Connection, query: sa.ClauseElement) -> list[tuple[str, SqlType]]:
        """Makes a temporary view of the query, which keeps the declared types of the columns that it passes on."""
        sql = query.compile(connection, compile_kwargs={"literal_binds": True})
        connection.exec_driver_sql(f"CREATE TEMP VIEW _mfd_shape AS {sql}")
        try:
            columns = self.table_types(connection, "temp", "_mfd_shape")
        finally:
            connection.exec_driver_sql("DROP VIEW temp._mfd_shape")
        names = {name for name, _ in columns}  # the view has numbered those that repeat
        return [(base if (base := re.sub(r":\d+$", "", name)) in names else name, type_) for name, type_ in columns]

    def from_watermark(self, column: Expression, sql_type: SqlType, mark: object) -> Expression:
        timed = isinstance(mark, date) or isinstance(sql_type, sa.Date | sa.DateTime)
        if timed and (moment := _sortable_time(mark)) is not None:
            return sa.func.coalesce(sa.func.mfd_moment(column) >= moment, sa.true())
        return super().from_watermark(column, sql_type, self.bound(mark))

    def bound(self, value: object) -> object:
        if isinstance(value, Decimal):
            return int(value) if value == int(value) else float(value)
        return str(value) if isinstance(value, time) else value


def _read_only(url: sa.URL) -> sa.URL:
    path = Path(url.database or "").absolute()
    if not path.is_file():
        raise Unavailable(f"there is no file {path}. Correct the url in settings.toml.")
    address = "file:///" + quote(
        path.as_posix().removeprefix("/"), safe="/:"
    )  # as_uri() would make a share's server a host
    return url.set(database=address).update_query_dict({"mode": "ro", "uri": "true"})


def _sql_type(declared: str) -> SqlType:
    if size := _DECIMAL.fullmatch(declared):
        return sa.Numeric(int(size[1]), int(size[2] or 0))
    return next((sql_type() for pattern, sql_type in _DECLARED if re.search(pattern, declared)), sa.types.NullType())


def _add_functions(connection: Any, _: object) -> None:
    connection.create_function("mfd_moment", 1, _sortable_time, deterministic=True)


def _sortable_time(value: object) -> str | None:
    """Rewrites any ISO 8601 time as text that sorts in time order. SQLite's own functions stop at milliseconds."""
    try:
        moment = datetime.fromisoformat(str(value))
        return (moment.astimezone(UTC) if moment.tzinfo else moment).replace(tzinfo=None).isoformat(" ", "microseconds")
    except (ValueError, OverflowError):
        return None
