"""`SourceDatabase`, which each kind of database implements, and the values that it takes and gives."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import polars as pl

from metaflow_dagster.errors import Held, suggestion
from metaflow_dagster.frames.reading import SourceColumn
from metaflow_dagster.metadata.column_types import MAX_PRECISION, TEXT, ColumnType

CONNECT_SECONDS = 15
# Text such as 9 or INV-99. A number with leading zeros, or one that starts with a date, keeps its length.
_COUNTER = re.compile(r"\D*(?!(?:19|20)\d{6})[1-9]\d*")


@dataclass(frozen=True)
class ForeignKey:
    columns: tuple[str, ...]
    parent_schema: str
    parent: str
    parent_columns: tuple[str, ...]


@dataclass(frozen=True)
class SourceTable:
    """A table or view as the database's catalog describes it."""

    schema: str
    name: str
    columns: tuple[SourceColumn, ...]  # without a type where only the values tell it
    primary_key: tuple[str, ...] = ()
    foreign_keys: tuple[ForeignKey, ...] = ()
    is_view: bool = False
    # By column: the steps of `normalize` that make equal the texts which the database takes as equal.
    normalize: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    not_null: tuple[str, ...] = ()


class TableName(NamedTuple):
    schema: str
    name: str


@dataclass(frozen=True)
class ResultColumn:
    """One column of a result, as the database declares it."""

    name: str
    type: ColumnType | None = None  # None: the values tell
    zoned: bool = False  # its times are instants; any that come without a zone are in UTC
    numeric: bool = False  # exact numbers of no declared size
    single: bool = False  # four-byte floats that come as eight
    padded: bool = False  # text that the driver fills with spaces past its declared length


@dataclass(frozen=True)
class ReadRequest:
    """Which rows and columns to read from a table or a query."""

    source: TableName | str  # a table, or the text of a query
    parameters: Mapping[str, str] = field(default_factory=dict)
    where: str | None = None
    since: tuple[str, object] | None = None  # the watermark's column, and the value to start at: None in a first read
    columns: Sequence[str] | None = None  # None: all of them
    null_values: Sequence[str] = ()

    def positions(self, fields: Sequence[ResultColumn]) -> Sequence[int]:
        """Gives where the columns to read lie among all of the source's."""
        if self.columns is None:
            return range(len(fields))
        return [_position(fields, name, "column", "columns.csv") for name in self.columns]


class ResultSet(NamedTuple):
    """The answer to a `ReadRequest`."""

    fields: Sequence[ResultColumn]
    batches: Iterator[Sequence[pl.Series]]  # one series per field
    uncommitted_from: int | None = None  # the lowest watermark that an open transaction may yet commit, if known
    open_writes: bool = False  # a transaction is known to have written rows that it has not committed


class SourceDatabase(Protocol):
    """One database, safe to share between threads. Its methods raise the driver's own errors."""

    default_schema: str

    def schemas(self) -> Sequence[str]:
        """Lists the schemas, without the system's own."""

    def names(self, schema: str) -> Sequence[str]:
        """Lists the tables and views of a schema."""

    def synonym(self, schema: str, name: str) -> TableName | None:
        """Finds the synonym of that name, if there is one. `schema` is empty where the path gave none."""

    def primary_keys(self, schema: str, names: Sequence[str]) -> Mapping[str, tuple[str, ...]]:
        """Gives the primary keys of at least these tables, by table."""

    def describe(self, schema: str) -> list[SourceTable]:
        """Describes every table and view of a schema."""

    def rows(self, request: ReadRequest) -> AbstractContextManager[ResultSet]:
        """Runs a read. Its batches can be fetched until the block is left."""

    def close(self) -> None: ...


def decimal_type(precision: int, scale: int) -> ColumnType:
    """Gives the type for a database's decimal, whose scale may be negative or above its precision.

    It is text if that takes more digits than a decimal can have.
    """
    precision, scale = max(precision - min(scale, 0), scale), max(scale, 0)
    return ColumnType("decimal", precision=precision, scale=scale) if precision <= MAX_PRECISION else TEXT


def normalizing_steps(ignores_spaces: bool, ignores_case: bool) -> tuple[str, ...]:
    """Gives the `normalize` of a column whose database ignores trailing spaces, or case, when it compares."""
    return ("trim",) * ignores_spaces + ("upper",) * ignores_case


def watermark_position(fields: Sequence[ResultColumn], name: str) -> int:
    return _position(fields, name, "watermark", "tables.csv")


def longer_than(mark: object) -> str | None:
    """Gives a LIKE pattern for texts longer than a watermark that is a counter: 10 follows 9, but sorts before it."""
    return "_" * (len(mark) + 1) + "%" if isinstance(mark, str) and _COUNTER.fullmatch(mark) else None


def _position(fields: Sequence[ResultColumn], name: str, role: str, seed: str) -> int:
    """Finds the one column of this name: as it is spelt, or else in any case."""
    for same in (str, str.casefold):
        found = [position for position, each in enumerate(fields) if same(each.name.strip()) == same(name)]
        if len(found) == 1:
            return found[0]
    remedy = suggestion(name, (each.name for each in fields)) or f" Name one column of the source in {seed}."
    raise Held(f"the {role} '{name}' is not exactly one of its columns.{remedy}")
