"""An `expression`, a `where` or a `deletes` condition, bound to one reading and evaluated on its chunks."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache

import duckdb
import polars as pl

from metaflow_dagster.conform.conversion import Conversion
from metaflow_dagster.conform.converter import ROW, convert
from metaflow_dagster.conform.epochs import with_epochs_zoned
from metaflow_dagster.conform.quick_numbers import from_accounts, with_point
from metaflow_dagster.conform.sources import Sources
from metaflow_dagster.conform.sql_coercions import refuse_lossy_coercions
from metaflow_dagster.conform.sql_engine import CHUNK, SqlFault, session
from metaflow_dagster.conform.sql_rewrite import NOT_A_NUMBER, Input, column_names, lenient, rewrite
from metaflow_dagster.errors import Held
from metaflow_dagster.frames.dtypes import dtype_of, type_of
from metaflow_dagster.frames.names import RECORD, source_field
from metaflow_dagster.metadata.column_types import TEXT, TIMESTAMP, UUID, ColumnType

_FAULTS = (duckdb.DataError, duckdb.ProgrammingError, duckdb.NotSupportedError, pl.exceptions.ComputeError)
_CAST_HINT = " Text files give text, so cast."
_AS_TEXT = ("interval", "time with time zone", "enum", "bit", "bignum", "uhugeint", "null", "variant")
# Polars would make 24:00 NULL, a coarse infinite timestamp a day in 1969, and 39 digits a decimal of 38.
_CARRIED = {
    **dict.fromkeys(("time", "time_ns"), "CAST(replace(CAST({} AS VARCHAR), '24:00:00', 'x') AS TIME_NS)"),
    **dict.fromkeys(("timestamp_s", "timestamp_ms"), "CAST({} AS TIMESTAMP)"),
    "hugeint": "CAST({} AS DECIMAL(38, 0))",
}
_NESTED_BEYOND_POLARS = re.compile(r"\b(?:DATE|TIME|INTERVAL|U?HUGEINT|BIGNUM|BIT)")


@dataclass(frozen=True)
class Evaluated:
    values: pl.Series  # NULL where it failed
    failed: pl.Series | None = None  # the rows, counted from 0


@dataclass(frozen=True)
class Formula:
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

    def giving(self, target: ColumnType) -> "Formula":
        """The formula as it feeds a column of this type. A time that is counted from 1970 is no local time."""
        shifts = self.timezone != "UTC" and self.type == target == TIMESTAMP
        return replace(self, sql=with_epochs_zoned(self.sql)) if shifts else self

    def evaluate(self, chunk: pl.DataFrame) -> Evaluated:
        chunk, unfit = self._as_declared(chunk)
        inputs = chunk.select(RECORD, *self.inputs)
        values = self._query(self.sql, inputs)
        if values is not None and not unfit:
            return Evaluated(values)
        outcomes = self._row_by_row(inputs)
        return Evaluated(outcomes.struct.field("v"), pl.concat([outcomes.is_null().arg_true(), *unfit]))

    def _as_declared(self, chunk: pl.DataFrame) -> tuple[pl.DataFrame, list[pl.Series]]:
        """A typed column comes as text where some of its values may not fit. Also gives the rows of those."""
        unfit = []
        for at, declared in self.types.items():
            if chunk[source_field(at)].dtype == pl.String != dtype_of(declared):
                converted = convert(chunk[source_field(at)], Conversion(declared))
                chunk = chunk.with_columns(converted.values.alias(source_field(at)))
                unfit += [] if converted.unfit is None else [converted.unfit[ROW]]
        return chunk, unfit

    def _row_by_row(self, inputs: pl.DataFrame) -> pl.Series:
        """TRY slows down every batch in which a row fails, so the likely ones are put together first."""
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
        """None if it fails: DuckDB's message has no row, and may show a sensitive value."""
        with session(inputs, self.timezone) as cursor, suppress(*_FAULTS):
            return pl.DataFrame(cursor.sql(f"SELECT {sql} AS v FROM {CHUNK}")).to_series()
        return None


def names_in(sql: str, title: str, place: str) -> tuple[str, ...]:
    try:
        return column_names(sql)
    except SqlFault as fault:
        raise Held(f"{place}: {title}, `{sql}`, cannot be used. {fault} Correct it in the seeds.") from None


def bind_formula(sql: str, title: str, sources: Sources, found: Mapping[str, int], base: Conversion) -> Formula:
    """`found` gives the position of each of `names_in(sql)`, in their order."""
    inputs = [_input(at, sources, base) for at in found.values()]
    rewritten = rewrite(sql, tuple(name for name, _ in inputs))
    fields = {expression.meta.output_name(): expression for _, expressions in inputs for expression in expressions}
    types = {at: sources.columns[at].type or TEXT for at in found.values()}
    schema = dict.fromkeys(fields, TEXT) | {source_field(at): declared for at, declared in types.items()}
    try:
        rewritten, result = _typed(rewritten, tuple(schema.items()))
    except duckdb.Error as error:
        reason = str(error).splitlines()[0].partition("Error: ")[2].rstrip(".!")
        hint = _CAST_HINT if "VARCHAR" in reason else ""
        raise Held(f"{sources.place}: {title}, `{sql}`, cannot be evaluated: {reason}.{hint}") from None
    except SqlFault as fault:
        raise Held(f"{sources.place}: {title}, `{sql}`, cannot be used. {fault}") from None
    return Formula(title, sources.place, rewritten, types, tuple(fields.values()), base.timezone, result)


def _input(at: int, sources: Sources, base: Conversion) -> tuple[Input, list[pl.Expr]]:
    column, field = sources.columns[at], source_field(at)
    if (column.type or TEXT).kind != "text":
        return Input(field), [pl.col(field)]
    if base.decimal is None:
        return Input(field, field), [pl.col(field)]
    conversion, text = Conversion(TEXT, decimal=base.decimal, canonical=column.canonical), pl.col(field)
    plain = with_point(text, conversion)
    number = pl.coalesce(plain, from_accounts(pl.when(plain.is_null()).then(text), conversion), NOT_A_NUMBER + text)
    return Input(field, f"n{at}", base.decimal, column.canonical), [text, number.alias(f"n{at}")]


@lru_cache(maxsize=1024)
def _typed(sql: str, fields: tuple[tuple[str, ColumnType], ...]) -> tuple[str, ColumnType]:
    """The SQL and its type; a value that no column type matches becomes text. WHERE refuses aggregates."""
    empty = pl.DataFrame(schema={RECORD: pl.Int64, **{name: dtype_of(kind) for name, kind in fields}})
    with session(empty, "UTC") as cursor:
        relation = cursor.sql(f"SELECT {sql} AS v FROM {CHUNK} WHERE ({sql}) IS NULL")
        refuse_lossy_coercions(cursor, sql)
        kind = relation.types[0]
        if kind.id in _AS_TEXT:
            return f"CAST({sql} AS VARCHAR)", TEXT
        if carried := _CARRIED.get(kind.id):
            sql = carried.format(sql)
        elif _NESTED_BEYOND_POLARS.search(str(kind)) and kind.id in ("list", "array", "struct", "tuple", "map"):
            return f"CAST(to_json({sql}) AS VARCHAR)", TEXT
        return sql, UUID if kind.id == "uuid" else type_of(pl.DataFrame(relation).dtypes[0])
