"""Parses views.csv, finds the tables that each view reads, and inlines the views into the queries that use them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from metaflow_dagster.metadata.dataset_rows import query_of_cell
from metaflow_dagster.metadata.lineage import tables_in_query, tables_read_by, warehouse_dialect
from metaflow_dagster.metadata.name_checks import find_table, view_name_problems
from metaflow_dagster.metadata.placeholders import escape_braces, fill_sql, placeholder_names
from metaflow_dagster.metadata.problems import Problems, table_hint
from metaflow_dagster.metadata.seed_rows import Row
from metaflow_dagster.metadata.settings import Settings
from metaflow_dagster.metadata.specs import DatasetSpec, TableSpec
from metaflow_dagster.metadata.sql import parse, quoted_table, tables_read, without_semicolon

if TYPE_CHECKING:
    from sqlglot import exp

Edit = tuple[int, int, str]  # a slice of a text, and what takes its place


@dataclass(frozen=True)
class ViewSpec:
    """A row of views.csv."""

    name: str
    sql: str
    reads: tuple[str, ...] = ()  # the seeds' tables; set in the catalog
    description: str = ""
    place: str = field(default="", compare=False)


def view_specs(rows: Sequence[Row], settings: Settings, problems: Problems) -> tuple[ViewSpec, ...]:
    """Parses the rows of views.csv, and reads the `.sql` files that they name."""
    return tuple(
        ViewSpec(
            values["view"],
            query_of_cell(settings.home, values["sql"], row.place, problems),
            description=values.get("description", ""),
            place=row.place,
        )
        for row in rows
        if {"view", "sql"} <= (values := row.values(problems)).keys()
    )


def resolved_views(
    views: Sequence[ViewSpec],
    tables: Mapping[str, TableSpec],
    wildcards: Sequence[TableSpec],
    settings: Settings,
    problems: Problems,
) -> tuple[ViewSpec, ...]:
    """Validates the views, and sets their `reads`. One whose table a `schema.*` row has yet to find is left out."""
    by_lower_name = {name.casefold(): table for name, table in tables.items() if not table.target}
    open_schemas = {wildcard.name.casefold().removesuffix(".*") for wildcard in wildcards}
    first: dict[str, ViewSpec] = {}
    resolved = []
    for view in views:
        if (other := first.setdefault(view.name.casefold(), view)) is not view:
            problems.add(view.place, f"the view '{view.name}' is already declared at {other.place}. Remove one.")
        problems.add_all(view.place, view_name_problems(view.name, by_lower_name))
        reads = {name: find_table(name, by_lower_name) for name in _names_read(view, settings, problems)}
        for name in (name for name, table in reads.items() if not table):
            if name.partition(".")[0].casefold() not in open_schemas:
                hint = table_hint(name, tables, "A view may read only the seeds' tables, and their _current views.")
                problems.add(view.place, f"{view.name} reads the unknown table '{name}'.{hint}")
        if all(reads.values()):
            resolved.append(replace(view, reads=tuple(dict.fromkeys(t.name for t in reads.values() if t))))
    return tuple(resolved)


def _names_read(view: ViewSpec, settings: Settings, problems: Problems) -> list[str]:
    if not view.sql.strip():
        return []
    try:
        names = tables_in_query(view.sql, settings)
    except ValueError as error:
        problems.add(view.place, f"sql: {error}")
        return []
    if not names:
        problems.add(view.place, f"{view.name} reads no table, so no load would create it. Make it a table.")
    return names


class ViewQueries:
    """Inlines views: replaces a view's name with its query, in each query that reads it.

    The reader then names the view's tables itself. So it loads after them, inherits their sensitive columns, notices an
    edit of the view, and does not need the view to exist.
    """

    def __init__(self, views: Sequence[ViewSpec], settings: Settings) -> None:
        self._views, self._settings = {view.name.casefold(): view.sql for view in views}, settings
        self._dialect, self._default_schema = warehouse_dialect(settings)

    def in_table(self, table: TableSpec) -> TableSpec:
        """Returns the table with the views inlined into its `warehouse` datasets."""
        if not self._views:
            return table
        later = (replace(s, dataset=self._in_dataset(s.dataset, table.parameters)) for s in table.later_sources)
        return replace(table, dataset=self._in_dataset(table.dataset, table.parameters), later_sources=tuple(later))

    def _in_dataset(self, dataset: DatasetSpec | None, parameters: Mapping[str, str]) -> DatasetSpec | None:
        """Inlines the views into one dataset. An invalid query is left as it is, for `source_tables` to report."""
        if dataset is None or dataset.connection.kind != "warehouse":
            return dataset
        with suppress(ValueError):
            names = tables_read_by(dataset, parameters, self._settings)
            if any(name.casefold() in self._views for name in names):
                query = dataset.query or f"select * from {quoted_table(names[0])}"
                run_parameters = {name: f"_run_{name}_run_" for name in placeholder_names(query) - set(parameters)}
                query = escape_braces(self.in_query(fill_sql(query, {**run_parameters, **parameters})))
                for name, marker in run_parameters.items():
                    query = query.replace(marker, f"{{{name}}}")
                return replace(dataset, query=query)
        return dataset

    def in_query(self, query: str) -> str:
        """Inlines the views into a query, and leaves the rest as written. Raises ValueError if it is not valid SQL."""
        read = tables_read(query, self._dialect) if self._views else ()
        views = {(schema, name): sql for schema, name in read if (sql := self._sql(schema, name))}
        if not views:
            return query
        query = _edited(query, self._edits(query, views))
        if self._dialect == "tsql" and any(parse(sql, "tsql").args.get("with_") for sql in views.values()):
            return parse(query, "tsql").sql("tsql")  # moves each WITH to the top, where alone SQL Server allows one
        return query

    def _edits(self, query: str, views: Mapping[tuple[str, str], str]) -> Iterator[Edit]:
        """Yields the edits that turn each view's name into a subquery."""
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
    """Returns where an identifier starts and ends in the query's text."""
    return name.meta["start"], name.meta["end"] + 1


def _edited(text: str, edits: Iterator[Edit]) -> str:
    for start, end, new in sorted(edits, reverse=True):
        text = text[:start] + new + text[end:]
    return text
