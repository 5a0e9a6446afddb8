"""What each kind of source database offers, and the values that it takes and gives."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import polars as pl

from metaflow_dagster.errors import Held, suggestion
from metaflow_dagster.frames.reading import SourceColumn
from metaflow_dagster.metadata.column_types import MAX_PRECISION, TEXT, ColumnType

CONNECT_SECONDS = 15


@dataclass(frozen=True)
class ForeignKey:
    columns: tuple[str, ...]
    parent_schema: str
    parent: str
    parent_columns: tuple[str, ...]


@dataclass(frozen=True)
class SourceTable:
    schema: str
    name: str
    columns: tuple[SourceColumn, ...]  # without a type where only the values tell it
    primary_key: tuple[str, ...] = ()
    foreign_keys: tuple[ForeignKey, ...] = ()
    is_view: bool = False


class TableName(NamedTuple):
    schema: str
    name: str


@dataclass(frozen=True)
class Field:
    """One column of a result, as the database declares it."""

    name: str
    type: ColumnType | None = None  # None: the values tell
    zoned: bool = False  # its times are instants; any that come without a zone are in UTC
    numeric: bool = False  # exact numbers of no declared size
    single: bool = False  # four-byte floats that come as eight


@dataclass(frozen=True)
class Request:
    source: TableName | str  # a table, or the text of a query
    parameters: Mapping[str, str] = field(default_factory=dict)
    where: str | None = None
    since: tuple[str, object] | None = None


class Rows(NamedTuple):
    fields: Sequence[Field]
    batches: Iterator[Sequence[pl.Series]]  # one series per field


class Source(Protocol):
    """One database, safe to share between threads. Its methods raise the driver's own errors."""

    default_schema: str

    def schemas(self) -> Sequence[str]:
        """All but the system's own."""

    def names(self, schema: str) -> Sequence[str]:
        """Tables and views."""

    def primary_keys(self, schema: str, names: Sequence[str]) -> Mapping[str, tuple[str, ...]]: ...

    def describe(self, schema: str) -> list[SourceTable]: ...

    def rows(self, request: Request) -> AbstractContextManager[Rows]: ...

    def close(self) -> None: ...


def decimal_type(precision: int, scale: int) -> ColumnType:
    """A scale may be negative, or above the precision. Numbers too long for a decimal are kept as text."""
    precision, scale = max(precision - min(scale, 0), scale), max(scale, 0)
    return ColumnType("decimal", precision=precision, scale=scale) if precision <= MAX_PRECISION else TEXT


def watermark_position(fields: Sequence[Field], name: str) -> int:
    for same in (str, str.casefold):
        found = [position for position, each in enumerate(fields) if same(each.name.strip()) == same(name)]
        if len(found) == 1:
            return found[0]
    remedy = suggestion(name, (each.name for each in fields)) or " Name one column of the source in tables.csv."
    raise Held(f"the watermark '{name}' is not exactly one of its columns.{remedy}")
