"""Applies the quality rules of columns.csv (`required`, `allowed` and `check`) to chunks of converted rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import polars as pl

from metaflow_dagster.conform.bad_rows import COLUMN, KEYED, REASON, Reasons, shown_value
from metaflow_dagster.conform.binding import BoundColumn, BoundField
from metaflow_dagster.conform.column_names import listed
from metaflow_dagster.conform.conversion import Conversion
from metaflow_dagster.conform.converter import ROW, WHY, convert
from metaflow_dagster.conform.expressions import BoundExpression, bind_expression, names_in
from metaflow_dagster.conform.source_columns import SourceColumns
from metaflow_dagster.errors import Held, suggestion
from metaflow_dagster.frames.names import DELETE, RECORD, source_field
from metaflow_dagster.frames.reading import SourceColumn, SpooledReading
from metaflow_dagster.frames.spool import Spool
from metaflow_dagster.frames.text import as_text
from metaflow_dagster.metadata.column_types import BOOLEAN, TEXT
from metaflow_dagster.metadata.specs import TableSpec


@dataclass(frozen=True)
class Breach:
    """The rows of a chunk that break one rule."""

    columns: tuple[str, ...]  # those that the rule reads
    rows: pl.DataFrame  # RECORD, COLUMN, REASON and KEYED


@dataclass(frozen=True)
class _Check:
    """One `check`, with the column that declares it and the columns that it reads."""

    column: BoundColumn
    inputs: tuple[BoundColumn, ...]
    expression: BoundExpression


class ColumnRules:
    """A table's rules, bound to one delivery. Making them raises `Held` if one cannot be applied.

    A rule on a reference sees the parent's business key as the row gives it. The delete rows of a change feed need
    only their key, and break no rule.
    """

    def __init__(self, table: TableSpec, columns: Sequence[BoundColumn], reasons: Reasons) -> None:
        self._table, self._columns, self._reasons = table, columns, reasons
        self._required = [column for column in columns if column.spec.required]
        self._allowed = [(column, self._allowed_values(column)) for column in columns if column.spec.allowed]
        self._checks = [self._check(column) for column in columns if column.spec.check and self._is_given(column)]
        self._all_checks = self._combined() if len(self._checks) > 1 else None

    def breaches(self, rows: pl.DataFrame) -> list[Breach]:
        """Finds the rows that break each rule. A chunk that breaks none costs one pass in Polars and one in SQL."""
        if not (self._required or self._allowed or self._checks):
            return []
        rows = rows.filter(~pl.col(DELETE)) if DELETE in rows.columns else rows
        found = (*self._missing(rows), *self._not_allowed(rows), *self._failing_checks(rows))
        return [breach for breach in found if breach.rows.height]

    def _is_given(self, column: BoundColumn) -> bool:
        """Tells whether the rows have this column's values. In a merge, an absent column keeps its stored ones."""
        return self._table.load != "merge" or not all(field.absent for field in column.fields)

    def _missing(self, rows: pl.DataFrame) -> Iterator[Breach]:
        for column in self._required:
            if all(rows[field.name].has_nulls() for field in column.fields):
                name = column.spec.name
                empty = rows.filter(pl.col(field.name).is_null() for field in column.fields)
                reason = f"'{name}' is empty, and it is required. Give it a value, or change `required` in columns.csv."
                yield _breach(empty, column, [column], pl.lit(reason), keyed=not column.spec.key)

    def _not_allowed(self, rows: pl.DataFrame) -> Iterator[Breach]:
        tests = (~pl.col(column.fields[0].name).is_in(values.implode()) for column, values in self._allowed)
        for (column, _), others in zip(self._allowed, rows.select(tests), strict=True):
            if others.any():
                remedy = f"Correct the value, or add it to `allowed` in columns.csv: {listed(column.spec.allowed)}."
                reason = pl.concat_str(self._described(column, rows), pl.lit(f", which is not allowed. {remedy}"))
                yield _breach(rows.filter(others), column, [column], reason)

    def _failing_checks(self, rows: pl.DataFrame) -> Iterator[Breach]:
        """Runs all the checks as one first, and then each by itself on the rows that did not pass."""
        if self._all_checks:
            passed = self._all_checks.evaluate(self._as_chunk(rows, self._all_checks)).values
            rows = rows.filter(~passed.fill_null(False))
        for check in self._checks if rows.height else ():
            evaluated = check.expression.evaluate(self._as_chunk(rows, check.expression))
            if (failing := rows.filter(~evaluated.values)).height:
                yield self._check_breach(check, failing, "is false")
            if evaluated.failed is not None:
                yield self._check_breach(check, rows[evaluated.failed], "cannot be computed")

    def _check_breach(self, check: _Check, rows: pl.DataFrame, verdict: str) -> Breach:
        pieces = [pl.lit(f"The check `{check.column.spec.check}` {verdict}")]
        for count, column in enumerate(check.inputs):
            pieces += [pl.lit(" and " if count else " where "), self._described(column, rows)]
        reason = pl.concat_str(*pieces, pl.lit(". Correct the row, or the check in columns.csv."))
        return _breach(rows, check.column, check.inputs, reason)

    def _described(self, column: BoundColumn, rows: pl.DataFrame) -> pl.Expr:
        """Gives the words `'name' is 'value'` for each row."""
        field = column.fields[0]
        value = shown_value(as_text(pl.col(field.name), rows.schema[field.name]), self._reasons.masks(field))
        return pl.concat_str(pl.lit(f"'{column.spec.name}' is "), value)

    def _as_chunk(self, rows: pl.DataFrame, expression: BoundExpression) -> pl.DataFrame:
        """Renames the converted columns to the fields that a bound expression reads."""
        fields = (rows[self._columns[at].fields[0].name].alias(source_field(at)) for at in expression.positions)
        return pl.DataFrame([rows[RECORD], *fields])

    def _allowed_values(self, column: BoundColumn) -> pl.Series:
        """Converts the list to the column's type. If the delivery chose that type, values that do not fit drop out."""
        spec, field = column.spec, _only_field(column, column.spec.place, "`allowed`")
        converted = convert(pl.Series(spec.allowed), replace(field.conversion, decimal=None, canonical=True))
        declared = any(each.name == spec.name and each.type for each in self._table.columns)
        if declared and converted.failures is not None:
            row, why = converted.failures.select(ROW, WHY).row(0)
            raise Held(f"{spec.place}: `allowed` of '{spec.name}' has '{spec.allowed[row]}', {why}")
        return converted.values.drop_nulls()

    def _check(self, column: BoundColumn) -> _Check:
        """Binds a column's `check`. It must give true or false, and read only columns of its own source."""
        spec = column.spec
        expression = self._bind_sql(spec.check or "", f"the check of '{spec.name}'", spec.place)
        if expression.type != BOOLEAN:
            raise Held(
                f"{spec.place}: the check of '{spec.name}', `{spec.check}`, gives {expression.type}, "
                "not true or false. Make it a comparison."
            )
        inputs = tuple(self._columns[at] for at in expression.positions)
        for other in (each.spec for each in inputs if not each.spec.key and each.spec.from_source != spec.from_source):
            raise Held(
                f"{spec.place}: the check of '{spec.name}' names '{other.name}', which another source delivers. "
                "Compare two sources in checks.csv."
            )
        return _Check(column, inputs, expression)

    def _combined(self) -> BoundExpression:
        """Binds one expression that is true where a row passes every check."""
        sql = " AND ".join(f"coalesce({check.column.spec.check}\n, true)" for check in self._checks)
        return self._bind_sql(sql, "one of the checks", self._checks[0].column.spec.place)

    def _bind_sql(self, sql: str, title: str, place: str) -> BoundExpression:
        """Binds SQL to the table's converted columns, in the way that an expression is bound to a source's."""
        positions = {column.spec.name.casefold(): at for at, column in enumerate(self._columns)}
        found = {}
        for name in names_in(sql, title, place):
            if name.casefold() not in positions:
                known = [column.spec.name for column in self._columns]
                raise Held(f"{place}: {unknown_column(title, name, self._table.name, known)}")
            found[name] = positions[name.casefold()]
            _only_field(self._columns[found[name]], place, title)
        typed = tuple(SourceColumn(column.spec.name, column.fields[0].conversion.type) for column in self._columns)
        return bind_expression(
            sql, title, SourceColumns(SpooledReading(place, typed, Spool())), found, Conversion(TEXT)
        )


def unknown_column(title: str, name: str, table: str, known: Sequence[str]) -> str:
    """Words the message for a rule that names a column which the table does not load."""
    hint = suggestion(name, known) or " Use the table's own column names."
    return f"{title} names '{name}', which {table} does not load.{hint}"


def _only_field(column: BoundColumn, place: str, rule: str) -> BoundField:
    """Gives a column's one field. Raises Held for a reference whose parent's key has several parts."""
    if len(column.fields) > 1:
        raise Held(
            f"{place}: {rule} needs one value of '{column.spec.name}', and the key of {column.spec.references} has "
            f"{len(column.fields)} parts. Put the rule on that table's columns, or in checks.csv."
        )
    return column.fields[0]


def _breach(
    rows: pl.DataFrame, column: BoundColumn, inputs: Sequence[BoundColumn], reason: pl.Expr, keyed: bool = True
) -> Breach:
    told = rows.with_columns(pl.lit(column.spec.name).alias(COLUMN), reason.alias(REASON), pl.lit(keyed).alias(KEYED))
    return Breach(tuple(each.spec.name for each in inputs), told[[RECORD, COLUMN, REASON, KEYED]])
