"""Builds the SELECT for one read, in any SQLAlchemy dialect."""

from array import array
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler

from metaflow_dagster.datasets.databases.alchemy.clauses import is_select
from metaflow_dagster.datasets.databases.alchemy.flavour import Columns, Expression, Flavour, SqlType
from metaflow_dagster.datasets.databases.base import ReadRequest, ResultColumn, longer_than, watermark_position
from metaflow_dagster.datasets.databases.sql_parameters import ParameterBinder


class Statements:
    """The statements of one `ReadRequest`."""

    def __init__(self, dialect: sa.Dialect, flavour: Flavour, request: ReadRequest) -> None:
        self._dialect, self._flavour, self._request = dialect, flavour, request
        self._count = 0

    @property
    def narrowed(self) -> bool:
        """Whether some rows or columns are left out, in this read or in the later ones of its watermark."""
        return bool(self._request.where or self._request.since or self._request.columns)

    def wanted(self, columns: Columns) -> Columns:
        """Picks those of the source's columns that the request asks for."""
        return [columns[n] for n in self._request.positions(self._fields(columns))]

    def inexact(self, columns: Columns) -> list[str]:
        """Names the columns that the driver would not give exactly if they were selected as they are."""
        plain: list[tuple[sa.ColumnClause[Any], SqlType]] = [(sa.column(name), sql_type) for name, sql_type in columns]
        return [column.name for column, sql_type in plain if self._flavour.selection(column, sql_type) is not column]

    def can_wrap(self, columns: Columns) -> bool:
        """Whether the query can be a subquery, from which each column is selected by its name."""
        names = {name.casefold() for name, _ in columns if name}
        return len(names) == len(columns) and is_select(str(self._request.source), self._flavour.syntax)

    def rows(self, columns: Columns) -> sa.TextClause | sa.Select[Any]:
        """Gives the statement that fetches the rows. A query runs as it was written, unless it must be wrapped."""
        source = self._request.source
        if isinstance(source, str) and not self._request.columns and not self.inexact(columns):
            if not self.narrowed:
                return self.text(source)
            return self.select(sa.literal_column("*")).where(*self._conditions(columns))
        selected = (self._flavour.selection(sa.column(name), sql_type) for name, sql_type in self.wanted(columns))
        labelled = (column.label(f"c{position}") for position, column in enumerate(selected))
        return self.select(*labelled).where(*self._conditions(columns))

    def without_rows(self) -> sa.Select[Any]:
        """Gives a SELECT of the source's columns and none of its rows."""
        return self.select(sa.literal_column("*")).where(sa.text("1 = 0"))

    def select(self, *columns: Expression) -> sa.Select[Any]:
        """Gives a SELECT from the table, or from the query as a subquery."""
        source = self._request.source
        if not isinstance(source, str):
            return sa.select(*columns).select_from(sa.table(source.name, schema=source.schema or None))
        head, body, tail = self._flavour.split_query(source)
        select = _Enclosed(*columns).select_from(self.text(body, "({}) src"))
        select.head, select.tail = self.text(head) if head else None, self.text(tail, " {}") if tail else None
        return select

    def watermark(self, columns: Columns) -> int:
        """Gives the position of the watermark's column."""
        assert self._request.since
        return watermark_position(self._fields(columns), self._request.since[0])

    def text(self, sql: str, template: str = "{}") -> sa.TextClause:
        """Binds the parameters in the user's SQL, and puts it in the template."""
        values: list[sa.BindParameter[Any]] = []

        def bind(value: object) -> str:
            self._count += 1
            values.append(sa.bindparam(f"mfd_{self._count}", self._flavour.bound(value)))
            return f" :{values[-1].key} "

        binder = ParameterBinder(self._flavour.syntax, bind, self._quoted, lambda plain: plain.replace(":", r"\:"))
        return sa.text(template.format(binder.bind(sql, self._request.parameters))).bindparams(*values)

    def _fields(self, columns: Columns) -> list[ResultColumn]:
        return [self._flavour.result_column(*column) for column in columns]

    def _conditions(self, columns: Columns) -> list[Expression | sa.TextClause]:
        where, since = self._request.where, self._request.since
        conditions: list[Expression | sa.TextClause] = [self.text(where, "({})")] if where else []
        if since and since[1] is not None:
            conditions.append(self._from_watermark(*columns[self.watermark(columns)], since[1]))
        return conditions

    def _from_watermark(self, name: str, sql_type: SqlType, mark: object) -> Expression:
        column: Expression = sa.column(name)
        conditions = [
            self._flavour.from_watermark(
                column, sql_type, _as_stored(mark, self._flavour.result_column(name, sql_type))
            )
        ]
        if longer := longer_than(mark):
            conditions.append(column.like(longer))
        if isinstance(mark, str) and self._request.null_values:
            conditions.append(column.in_(self._request.null_values))
        return sa.or_(*conditions)

    def _quoted(self, name: str) -> str:
        """Quotes a name. The preparer doubles a % for some drivers, which `sa.text` would then do a second time."""
        preparer = self._dialect.identifier_preparer
        quoted = preparer.quote(name)
        return quoted.replace("%%", "%") if preparer.quote("%").count("%") == 2 else quoted


def _as_stored(mark: object, field: ResultColumn) -> object:
    """Gives a watermark as the column holds it: a four-byte 0.7 is a little less than the 0.7 that came of it."""
    if field.single and isinstance(mark, float):
        return array("f", [mark])[0]
    return mark.astimezone(UTC).replace(tzinfo=None) if isinstance(mark, datetime) and mark.tzinfo else mark


class _Enclosed(sa.Select[Any]):
    """A SELECT between two pieces of the user's own SQL."""

    inherit_cache = False
    head: sa.TextClause | None = None
    tail: sa.TextClause | None = None


@compiles(_Enclosed)
def _compile_enclosed(select: _Enclosed, compiler: SQLCompiler, **options: Any) -> str:
    head = "" if select.head is None else compiler.process(select.head, **options)
    body = str(compiler.visit_select(select, **options))  # type: ignore[no-untyped-call]
    return head + body + ("" if select.tail is None else compiler.process(select.tail, **options))
