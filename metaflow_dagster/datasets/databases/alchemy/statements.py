"""The SELECT for one read, in any dialect."""

from array import array
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler

from metaflow_dagster.datasets.databases.alchemy.flavour import Expression, Flavour, SqlType
from metaflow_dagster.datasets.databases.base import Field, Request, TableName, watermark_position
from metaflow_dagster.datasets.databases.binding import Binder

Columns = Sequence[tuple[str, SqlType]]


class Statements:
    def __init__(self, dialect: sa.Dialect, flavour: Flavour, request: Request) -> None:
        self._dialect, self._flavour, self._request = dialect, flavour, request
        self._count = 0

    def of_table(self, table: TableName, columns: Columns) -> sa.Select[Any]:
        selected = (self._flavour.selection(sa.column(name), sql_type) for name, sql_type in columns)
        labelled = (column.label(f"c{position}") for position, column in enumerate(selected))
        source = sa.table(table.name, schema=table.schema)
        return sa.select(*labelled).select_from(source).where(*self._conditions(columns))

    def of_query(self, query: str, columns: Columns) -> sa.TextClause | sa.Select[Any]:
        """Runs as it was written, unless there is something to filter."""
        if not self._request.where and not self._request.since:
            return self.text(query)
        return self._around(query).where(*self._conditions(columns))

    def shape_of(self, query: str) -> sa.Select[Any]:
        """The query's columns, and none of its rows."""
        return self._around(query).where(sa.text("1 = 0"))

    def text(self, sql: str, template: str = "{}") -> sa.TextClause:
        values: list[sa.BindParameter[Any]] = []

        def bind(value: object) -> str:
            self._count += 1
            values.append(sa.bindparam(f"mfd_{self._count}", self._flavour.bound(value)))
            return f" :{values[-1].key} "

        binder = Binder(self._flavour.syntax, bind, self._quoted, lambda plain: plain.replace(":", r"\:"))
        return sa.text(template.format(binder.bind(sql, self._request.parameters))).bindparams(*values)

    def _around(self, query: str) -> sa.Select[Any]:
        head, body = self._flavour.split_query(query)
        select = _Headed(sa.literal_column("*")).select_from(self.text(body, "({}) src"))
        select.head = self.text(head) if head else None
        return select

    def _conditions(self, columns: Columns) -> list[Expression | sa.TextClause]:
        where, since = self._request.where, self._request.since
        conditions: list[Expression | sa.TextClause] = [self.text(where, "({})")] if where else []
        if since:
            fields = [self._flavour.field(*column) for column in columns]
            position = watermark_position(fields, since[0])
            name, sql_type = columns[position]
            conditions.append(self._flavour.from_mark(sa.column(name), sql_type, _mark(since[1], fields[position])))
        return conditions

    def _quoted(self, name: str) -> str:
        """The preparer doubles a % for some drivers, and so will the text that this becomes part of."""
        preparer = self._dialect.identifier_preparer
        quoted = preparer.quote(name)
        return quoted.replace("%%", "%") if preparer.quote("%").count("%") == 2 else quoted


def _mark(mark: object, field: Field) -> object:
    """As the column holds it: a four-byte 0.7 is a little less than the 0.7 that came of it."""
    if field.single and isinstance(mark, float):
        return array("f", [mark])[0]
    return mark.astimezone(UTC).replace(tzinfo=None) if isinstance(mark, datetime) and mark.tzinfo else mark


class _Headed(sa.Select[Any]):
    """A SELECT that follows some SQL of the user's own."""

    inherit_cache = False
    head: sa.TextClause | None = None


@compiles(_Headed)
def _compile_headed(select: _Headed, compiler: SQLCompiler, **options: Any) -> str:
    head = "" if select.head is None else compiler.process(select.head, **options)
    return head + str(compiler.visit_select(select, **options))  # type: ignore[no-untyped-call]
