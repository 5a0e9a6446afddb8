"""An `expression`, a `where` or a `deletes` condition, bound to one reading and evaluated on its chunks."""

from collections.abc import Mapping
from dataclasses import dataclass

import duckdb
import polars as pl

from metaflow_dagster.conform.conversion import Conversion
from metaflow_dagster.conform.quick_numbers import with_point
from metaflow_dagster.conform.sources import Sources
from metaflow_dagster.conform.sql_engine import CHUNK, SqlFault, session
from metaflow_dagster.conform.sql_rewrite import Input, column_names, rewrite
from metaflow_dagster.errors import Held
from metaflow_dagster.frames.dtypes import dtype_of, type_of
from metaflow_dagster.frames.names import RECORD, source_field
from metaflow_dagster.metadata.column_types import TEXT, UUID, ColumnType

_ROW_FAULTS = (duckdb.DataError, duckdb.InvalidInputException, pl.exceptions.ComputeError)
_CAST_HINT = " Text files give text, so cast."


@dataclass(frozen=True)
class Evaluated:
    values: pl.Series  # NULL where it failed
    failed: pl.Series | None = None  # the rows, counted from 0


@dataclass(frozen=True)
class Formula:
    title: str  # as a message names it
    place: str
    sql: str
    positions: tuple[int, ...]  # of the source columns that it reads
    inputs: tuple[pl.Expr, ...]
    timezone: str
    type: ColumnType

    def evaluate(self, chunk: pl.DataFrame) -> Evaluated:
        with session(chunk.select(RECORD, *self.inputs), self.timezone) as cursor:
            try:
                return Evaluated(pl.DataFrame(cursor.sql(f"SELECT {self.sql} AS v FROM {CHUNK}")).to_series())
            except _ROW_FAULTS:
                pass  # DuckDB's message has no row, and may show a sensitive value
        return self._row_by_row(chunk)

    def _row_by_row(self, chunk: pl.DataFrame) -> Evaluated:
        query = f"SELECT TRY(struct_pack(v := {self.sql})) AS outcome FROM {CHUNK}"
        with session(chunk.select(RECORD, *self.inputs), self.timezone) as cursor:
            try:
                outcomes = pl.DataFrame(cursor.sql(query)).to_series()
                return Evaluated(outcomes.struct.field("v"), outcomes.is_null().arg_true())
            except (duckdb.Error, pl.exceptions.ComputeError):
                pass
        raise Held(
            f"{self.place}: {self.title} fails on a value that cannot be located, as happens with functions such as "
            "error() and random(). Take them out of it to see the row."
        )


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
    positions = tuple(dict.fromkeys(found.values()))
    schema = {source_field(at): dtype_of(sources.columns[at].type or TEXT) for at in positions}
    empty = pl.DataFrame(schema={RECORD: pl.Int64, **schema}).select(RECORD, *fields.values())
    try:
        rewritten, result = _typed(rewritten, empty, base.timezone)
    except duckdb.Error as error:
        reason = str(error).splitlines()[0].partition("Error: ")[2].rstrip(".")
        hint = _CAST_HINT if "VARCHAR" in reason else ""
        raise Held(f"{sources.place}: {title}, `{sql}`, cannot be evaluated: {reason}.{hint}") from None
    return Formula(title, sources.place, rewritten, positions, tuple(fields.values()), base.timezone, result)


def _input(at: int, sources: Sources, base: Conversion) -> tuple[Input, list[pl.Expr]]:
    column, field = sources.columns[at], source_field(at)
    if (column.type or TEXT).kind != "text":
        return Input(field), [pl.col(field)]
    if base.decimal is None:
        return Input(field, field), [pl.col(field)]
    plain = with_point(pl.col(field), Conversion(TEXT, decimal=base.decimal, canonical=column.canonical))
    number = pl.coalesce(plain, "not a number: " + pl.col(field)).alias(f"n{at}")
    return Input(field, f"n{at}"), [pl.col(field), number]


def _typed(sql: str, empty: pl.DataFrame, timezone: str) -> tuple[str, ColumnType]:
    """The SQL and its type; a value that no column type matches becomes text. WHERE refuses aggregates."""
    with session(empty, timezone) as cursor:
        relation = cursor.sql(f"SELECT {sql} AS v FROM {CHUNK} WHERE ({sql}) IS NULL")
        kind = relation.types[0].id
        if kind in ("interval", "time with time zone", "enum", "bit", "bignum", "uhugeint", "null", "variant"):
            return f"CAST({sql} AS VARCHAR)", TEXT
        return sql, UUID if kind == "uuid" else type_of(pl.DataFrame(relation).dtypes[0])
