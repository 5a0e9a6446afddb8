"""Parses checks.csv, and works out which checks apply to each table."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Literal

from metaflow_dagster.errors import suggestion
from metaflow_dagster.metadata.dataset_rows import named_connection, query_of_cell
from metaflow_dagster.metadata.lineage import tables_in_query
from metaflow_dagster.metadata.name_checks import find_table
from metaflow_dagster.metadata.placeholders import fill_sql, placeholder_names
from metaflow_dagster.metadata.problems import Problems, table_hint
from metaflow_dagster.metadata.seed_rows import Row
from metaflow_dagster.metadata.settings import Settings
from metaflow_dagster.metadata.specs import ConnectionSpec, Limit, TableSpec
from metaflow_dagster.metadata.sql import quoted_table
from metaflow_dagster.metadata.views import ViewQueries

_THIS = "this"  # the placeholder for the table that is checked


@dataclass(frozen=True)
class CheckSpec:
    """A row of checks.csv. In the catalog it belongs to one table, and its `sql` is ready to run."""

    table: str
    name: str
    sql: str
    equals: str | None = None  # for a source database, still with its {parameters}, which are bound when it runs
    connection: ConnectionSpec | None = None  # where `equals` runs
    tolerance: Limit | None = None
    severity: Literal["hold", "warn"] = "hold"
    reads: tuple[str, ...] = ()  # the seeds' tables that its queries on the warehouse read
    description: str = ""
    extras: Mapping[str, str] = field(default_factory=dict)
    place: str = field(default="", compare=False)

    @property
    def asks_a_database(self) -> bool:
        """Whether `equals` runs outside the warehouse."""
        return self.connection is not None and self.connection.kind == "database"


def check_specs(rows: Sequence[Row], settings: Settings, problems: Problems) -> tuple[CheckSpec, ...]:
    """Parses the rows of checks.csv, and reads the `.sql` files that they name."""
    return tuple(_check(row, settings, problems) for row in rows)


def _check(row: Row, settings: Settings, problems: Problems) -> CheckSpec:
    values = row.values(problems)
    values.pop("check", None)
    for cell in ("sql", "equals"):
        if cell in values:
            values[cell] = query_of_cell(settings.home, values[cell], row.place, problems)
    if "connection" in values:
        connections = {name.casefold(): each for name, each in settings.all_connections.items()}
        values["connection"] = named_connection(row, connections, problems)
    check = CheckSpec(name=row.cells["check"], extras=row.extras, place=row.place, **values)
    problems.add_all(row.place, _row_problems(check, row))
    return check


def _row_problems(check: CheckSpec, row: Row) -> Iterator[str]:
    for cell in ("connection", "tolerance"):
        if cell in row.cells and "equals" not in row.cells:
            yield f"'{cell}' goes with 'equals', which is empty. Give the query to compare with, or empty the cell."
    connection = check.connection
    if connection and connection.url and connection.kind not in ("database", "warehouse"):
        yield f"'{connection.name}' holds files, and 'equals' is a query. Name a database, or 'warehouse'."


def checks_by_table(
    checks: Sequence[CheckSpec],
    views: ViewQueries,
    tables: Mapping[str, TableSpec],
    wildcards: Sequence[TableSpec],
    settings: Settings,
    problems: Problems,
) -> dict[str, tuple[CheckSpec, ...]]:
    """Returns the checks of each table that has any. A row that names the table overrides a glob's of that name."""
    by_lower_name = {name.casefold(): table for name, table in tables.items()}
    chosen: dict[str, dict[str, CheckSpec]] = {}
    for check in sorted(checks, key=lambda check: check.table.casefold() not in by_lower_name):
        for table in _matching_tables(check, by_lower_name, wildcards, problems):
            first = chosen.setdefault(table.name, {}).setdefault(check.name.casefold(), check)
            overridden = first.table.casefold() == table.name.casefold() != check.table.casefold()
            if first is not check and not overridden:
                message = f"{table.name} already has the check '{check.name}', from {first.place}."
                problems.add(check.place, f"{message} Rename or remove one.")
    position = {check.place: number for number, check in enumerate(checks)}
    return {
        name: tuple(
            _for_table(check, tables[name], by_lower_name, views, settings, problems)
            for check in sorted(own.values(), key=lambda check: position[check.place])
        )
        for name, own in chosen.items()
    }


def _matching_tables(
    check: CheckSpec, tables: Mapping[str, TableSpec], wildcards: Sequence[TableSpec], problems: Problems
) -> list[TableSpec]:
    """Finds the warehouse tables that a row applies to. None is a problem, unless a `schema.*` row may yet find one."""
    pattern = check.table.casefold()
    matches = [tables[pattern]] if pattern in tables else [t for n, t in tables.items() if fnmatchcase(n, pattern)]
    if stored := [table for table in matches if not table.target]:
        return stored
    if matches:
        message = f"{matches[0].name} is written to files, which a query cannot read."
        problems.add(check.place, f"{message} Check its source table, or give its columns rules in columns.csv.")
    elif not any(fnmatchcase(w.name.casefold().removesuffix(".*"), pattern.partition(".")[0]) for w in wildcards):
        hint = table_hint(check.table, (table.name for table in tables.values()), "Add it to tables.csv.")
        problems.add(check.place, f"no table matches '{check.table}'.{hint}")
    return []


def _for_table(
    check: CheckSpec,
    table: TableSpec,
    tables: Mapping[str, TableSpec],
    views: ViewQueries,
    settings: Settings,
    problems: Problems,
) -> CheckSpec:
    """Fills in the table's parameters and the default connection, and finds the tables that the check reads."""
    check = replace(check, table=table.name, connection=_equals_connection(check, table, settings))
    queries, read = {"sql": check.sql, "equals": check.equals or ""}, list[str]()
    for cell, query in queries.items():
        try:
            if cell == "equals" and check.asks_a_database:
                _require_parameters(query, table.parameters)
            elif query.strip():
                queries[cell] = views.in_query(_fill_query(query, table))
                read += tables_in_query(queries[cell], settings)
        except ValueError as error:
            problems.add(check.place, f"{cell}: {error}")
    found = (find_table(name, tables) for name in read)
    reads = tuple(dict.fromkeys(each.name for each in found if each and not each.target))
    return replace(check, sql=queries["sql"], equals=queries["equals"] or None, reads=reads)


def _equals_connection(check: CheckSpec, table: TableSpec, settings: Settings) -> ConnectionSpec | None:
    """Chooses where `equals` runs: the row's connection, else the table's source database, else the warehouse."""
    if check.connection or check.equals is None:
        return check.connection
    own = table.dataset.connection if table.dataset else None
    return own if own and own.kind == "database" else settings.all_connections["warehouse"]


def _fill_query(query: str, table: TableSpec) -> str:
    """Fills in the table's parameters. `{this}` becomes the table's quoted name."""
    _require_parameters(query, {_THIS: table.name, **table.parameters})
    return fill_sql(query, {_THIS: quoted_table(table.name), **table.parameters})


def _require_parameters(query: str, parameters: Mapping[str, str]) -> None:
    """Raises ValueError if the query has a `{name}` that is not among the parameters."""
    for name in sorted(placeholder_names(query) - set(parameters)):
        if name == _THIS:
            raise ValueError("{this} is a table of the warehouse. On another connection, use {schema} and {table}.")
        remedy = suggestion(name, parameters) or f" Set it in tables.csv, or write {{{{{name}}}}} for the braces."
        raise ValueError(f"{{{name}}} is not among the table's parameters.{remedy}")
