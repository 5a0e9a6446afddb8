"""Writes the query of a view of views.csv into each query that reads the view.

The reader then names the view's tables itself. So it loads after them, takes their sensitive marks, notices an edit
of the view, and does not need the view to have been made.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from metaflow_dagster.metadata.lineage import names_read, warehouse_dialect
from metaflow_dagster.metadata.placeholders import fill_sql, literal, placeholder_names
from metaflow_dagster.metadata.settings import Settings
from metaflow_dagster.metadata.specs import DatasetSpec, TableSpec
from metaflow_dagster.metadata.sql import double_quoted, parse, tables_read, without_semicolon
from metaflow_dagster.metadata.view_rows import ViewSpec

if TYPE_CHECKING:
    from sqlglot import exp

Edit = tuple[int, int, str]  # a slice of a text, and what takes its place


class ViewQueries:
    def __init__(self, views: Sequence[ViewSpec], settings: Settings) -> None:
        self._views, self._settings = {view.name.casefold(): view.sql for view in views}, settings
        self._dialect, self._default_schema = warehouse_dialect(settings)

    def in_table(self, table: TableSpec) -> TableSpec:
        """Gives the table with the views written into its `warehouse` datasets."""
        if not self._views:
            return table
        later = (replace(s, dataset=self._in_dataset(s.dataset, table.parameters)) for s in table.later_sources)
        return replace(table, dataset=self._in_dataset(table.dataset, table.parameters), later_sources=tuple(later))

    def _in_dataset(self, dataset: DatasetSpec | None, parameters: Mapping[str, str]) -> DatasetSpec | None:
        """A query that cannot be parsed is left as it is, and reported where its tables are looked for."""
        if dataset is None or dataset.connection.kind != "warehouse":
            return dataset
        with suppress(ValueError):
            names = names_read(dataset, parameters, self._settings)
            if any(name.casefold() in self._views for name in names):
                query = dataset.query or "select * from " + ".".join(map(double_quoted, names[0].split(".", 1)))
                of_the_run = {name: f"_run_{name}_run_" for name in placeholder_names(query) - set(parameters)}
                query = literal(self.in_query(fill_sql(query, {**of_the_run, **parameters})))
                for name, stand_in in of_the_run.items():
                    query = query.replace(stand_in, f"{{{name}}}")
                return replace(dataset, query=query)
        return dataset

    def in_query(self, query: str) -> str:
        """Raises ValueError if the query is not valid SQL. All but the views' names stays as it was written."""
        read = tables_read(query, self._dialect) if self._views else ()
        views = {(schema, name): sql for schema, name in read if (sql := self._sql(schema, name))}
        if not views:
            return query
        query = _edited(query, self._edits(query, views))
        if self._dialect == "tsql" and any(parse(sql, "tsql").args.get("with_") for sql in views.values()):
            return parse(query, "tsql").sql("tsql")  # moves each WITH to the top, where alone SQL Server allows one
        return query

    def _edits(self, query: str, views: Mapping[tuple[str, str], str]) -> Iterator[Edit]:
        from sqlglot import exp

        parsed = parse(query, self._dialect)
        for table in parsed.find_all(exp.Table):
            if sql := views.get((table.db, table.name)):
                start, end = _span(table.this)
                yield _span(table.parts[0])[0], end, f"(\n{sql}\n)" + f" as {query[start:end]}" * (not table.alias)
        for column in parsed.find_all(exp.Column):
            if column.db and self._sql(column.db, column.table):  # a subquery has no schema
                yield _span(column.parts[0])[0], _span(column.args["table"])[0], ""

    def _sql(self, schema: str, name: str) -> str | None:
        """Gives a view's query, with a schema before each table so that no WITH around it can hide one."""
        from sqlglot import exp

        if (sql := self._views.get(f"{schema or self._default_schema}.{name}".casefold())) is None:
            return None
        try:
            read = tables_read(sql, self._dialect)
        except ValueError:  # reported with the view
            return None
        sql = without_semicolon(sql, self._dialect)
        tables = (table for table in parse(sql, self._dialect).find_all(exp.Table) if not table.db)
        starts = (_span(table.this)[0] for table in tables if ("", table.name) in read)
        return _edited(sql, ((start, start, f"{self._default_schema}.") for start in starts))


def _span(name: "exp.Expr") -> tuple[int, int]:
    return name.meta["start"], name.meta["end"] + 1


def _edited(text: str, edits: Iterator[Edit]) -> str:
    for start, end, new in sorted(edits, reverse=True):
        text = text[:start] + new + text[end:]
    return text
