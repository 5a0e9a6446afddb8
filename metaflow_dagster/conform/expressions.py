"""Binds the SQL of an `expression`, `where`, `deletes` or `check` to a delivery, and evaluates it on the chunks."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache

import duckdb
import polars as pl

from metaflow_dagster.conform.conversion import Conversion
from metaflow_dagster.conform.converter import ROW, convert
from metaflow_dagster.conform.source_columns import SourceColumns
from metaflow_dagster.conform.sql_casts import refuse_lossy_implicit_casts
from metaflow_dagster.conform.sql_engine import CHUNK, SqlError, session
from metaflow_dagster.conform.sql_rewrite import (
    NOT_A_NUMBER,
    SqlInput,
    column_names,
    lenient,
    rewrite,
    with_epochs_zoned,
)
from metaflow_dagster.conform.vectorized import accounting_number_text, plain_number_text
from metaflow_dagster.errors import Held
from metaflow_dagster.frames.dtypes import dtype_of, type_of
from metaflow_dagster.frames.names import RECORD, source_field
from metaflow_dagster.metadata.column_types import TEXT, TIMESTAMP, UUID, ColumnType

_FAULTS = (duckdb.DataError, duckdb.ProgrammingError, duckdb.NotSupportedError, pl.exceptions.ComputeError)
_CAST_HINT = " Text files give text, so cast."
_AS_TEXT = ("interval", "time with time zone", "enum", "bit", "bignum", "uhugeint", "null", "variant")
# Polars would make 24:00 NULL, a coarse infinite timestamp a day in 1969, and 39 digits a decimal of 38.
_CASTS_FOR_POLARS = {
    **dict.fromkeys(("time", "time_ns"), "CAST(replace(CAST({} AS VARCHAR), '24:00:00', 'x') AS TIME_NS)"),
    **dict.fromkeys(("timestamp_s", "timestamp_ms"), "CAST({} AS TIMESTAMP)"),
    "hugeint": "CAST({} AS DECIMAL(38, 0))",
}
_NESTED_BEYOND_POLARS = re.compile(r"\b(?:DATE|TIME|INTERVAL|U?HUGEINT|BIGNUM|BIT)")


@dataclass(frozen=True)
class Evaluated:
    """The values of an expression on one chunk, and the rows on which it failed."""

    values: pl.Series  # NULL where it failed
    failed: pl.Series | None = None  # the rows, counted from 0


@dataclass(frozen=True)
class BoundExpression:
    """An expression whose columns have been found in one reading, and whose type is known."""

    title: str  # as a message names it
    place: str
    sql: str
    types: Mapping[int, ColumnType]  # of the source columns that it reads, by position
    inputs: tuple[pl.Expr, ...]
    timezone: str
    type: ColumnType

    @property
    def positions(self) -> tuple[int, ...]:
        return tuple(self.types)

    def for_type(self, target: ColumnType) -> "BoundExpression":
        """Adapts the expression to a column of this type. A time counted from 1970 is no local time."""
        shifts = self.timezone != "UTC" and self.type == target == TIMESTAMP
        return replace(self, sql=with_epochs_zoned(self.sql)) if shifts else self

    def evaluate(self, chunk: pl.DataFrame) -> Evaluated:
        """Evaluates the expression on a chunk. If that fails, it finds the rows that are to blame."""
        chunk, failures = self._with_declared_types(chunk)
        inputs = chunk.select(RECORD, *self.inputs)
        values = self._query(self.sql, inputs)
        if values is not None and not failures:
            return Evaluated(values)
        outcomes = self._try_each_row(inputs)
        return Evaluated(outcomes.struct.field("v"), pl.concat([outcomes.is_null().arg_true(), *failures]))

    def _with_declared_types(self, chunk: pl.DataFrame) -> tuple[pl.DataFrame, list[pl.Series]]:
        """Converts the typed columns that came as text. Also gives the rows whose values do not fit."""
        failures = []
        for at, declared in self.types.items():
            if chunk[source_field(at)].dtype == pl.String != dtype_of(declared):
                converted = convert(chunk[source_field(at)], Conversion(declared))
                chunk = chunk.with_columns(converted.values.alias(source_field(at)))
                failures += [] if converted.failures is None else [converted.failures[ROW]]
        return chunk, failures

    def _try_each_row(self, inputs: pl.DataFrame) -> pl.Series:
        """Evaluates under TRY, which gives a struct with the value `v` for each row, or NULL where the row fails.

        TRY slows down every batch in which a row fails, so the rows that are likely to fail are put together first.
        """
        suspects = self._query(f"({lenient(self.sql)}) IS NULL", inputs)
        if suspects is not None:
            inputs = inputs[suspects.arg_sort()]
        outcomes = self._query(f"TRY(struct_pack(v := {self.sql}))", inputs)
        if outcomes is None:
            raise Held(
                f"{self.place}: {self.title} fails on a value that cannot be located, as happens with functions "
                "such as error() and random(). Take them out of it to see the row."
            )
        return outcomes.gather(inputs[RECORD].arg_sort())

    def _query(self, sql: str, inputs: pl.DataFrame) -> pl.Series | None:
        """Runs the SQL. Gives None if it fails, since DuckDB's message names no row and may show a sensitive value."""
        with session(inputs, self.timezone) as cursor, suppress(*_FAULTS):
            return pl.DataFrame(cursor.sql(f"SELECT {sql} AS v FROM {CHUNK}")).to_series()
        return None


def names_in(sql: str, title: str, place: str) -> tuple[str, ...]:
    """Lists the columns that the SQL reads. Raises Held if it cannot be used."""
    try:
        return column_names(sql)
    except SqlError as fault:
        raise Held(f"{place}: {title}, `{sql}`, cannot be used. {fault} Correct it in the seeds.") from None


def bind_expression(
    sql: str, title: str, sources: SourceColumns, found: Mapping[str, int], base: Conversion
) -> BoundExpression:
    """Rewrites the SQL for a reading and finds its type. Raises Held if it cannot be evaluated.

    `found` gives the source position of each of `names_in(sql)`, in their order. `base` says how the source writes
    numbers and times.
    """
    inputs = [_sql_input(at, sources, base) for at in found.values()]
    rewritten = rewrite(sql, tuple(name for name, _ in inputs))
    fields = {expression.meta.output_name(): expression for _, expressions in inputs for expression in expressions}
    types = {at: sources.columns[at].type or TEXT for at in found.values()}
    schema = dict.fromkeys(fields, TEXT) | {source_field(at): declared for at, declared in types.items()}
    try:
        rewritten, result = _with_result_type(rewritten, tuple(schema.items()))
    except duckdb.Error as error:
        reason = str(error).splitlines()[0].partition("Error: ")[2].rstrip(".!")
        hint = _CAST_HINT if "VARCHAR" in reason else ""
        raise Held(f"{sources.place}: {title}, `{sql}`, cannot be evaluated: {reason}.{hint}") from None
    except SqlError as fault:
        raise Held(f"{sources.place}: {title}, `{sql}`, cannot be used. {fault}") from None
    return BoundExpression(title, sources.place, rewritten, types, tuple(fields.values()), base.timezone, result)


def _sql_input(at: int, sources: SourceColumns, base: Conversion) -> tuple[SqlInput, list[pl.Expr]]:
    """Gives a source column as SQL sees it, and the fields that it needs.

    Text under a declared `decimal` gets a second field, with its numbers in plain form.
    """
    column, field = sources.columns[at], source_field(at)
    if (column.type or TEXT).kind != "text":
        return SqlInput(field), [pl.col(field)]
    if base.decimal is None:
        return SqlInput(field, field), [pl.col(field)]
    conversion, text = Conversion(TEXT, decimal=base.decimal, canonical=column.canonical), pl.col(field)
    plain = plain_number_text(text, conversion)
    number = pl.coalesce(
        plain, accounting_number_text(pl.when(plain.is_null()).then(text), conversion), NOT_A_NUMBER + text
    )
    return SqlInput(field, f"n{at}", base.decimal, column.canonical), [text, number.alias(f"n{at}")]


@lru_cache(maxsize=1024)
def _with_result_type(sql: str, fields: tuple[tuple[str, ColumnType], ...]) -> tuple[str, ColumnType]:
    """Gives the SQL, cast where Polars could not take its result, and the column type of that result.

    A result that matches no column type becomes text. The WHERE is there to refuse aggregates.
    """
    empty = pl.DataFrame(schema={RECORD: pl.Int64, **{name: dtype_of(kind) for name, kind in fields}})
    with session(empty, "UTC") as cursor:
        relation = cursor.sql(f"SELECT {sql} AS v FROM {CHUNK} WHERE ({sql}) IS NULL")
        refuse_lossy_implicit_casts(cursor, sql)
        kind = relation.types[0]
        if kind.id in _AS_TEXT:
            return f"CAST({sql} AS VARCHAR)", TEXT
        if carried := _CASTS_FOR_POLARS.get(kind.id):
            sql = carried.format(sql)
        elif _NESTED_BEYOND_POLARS.search(str(kind)) and kind.id in ("list", "array", "struct", "tuple", "map"):
            return f"CAST(to_json({sql}) AS VARCHAR)", TEXT
        return sql, UUID if kind.id == "uuid" else type_of(pl.DataFrame(relation).dtypes[0])
