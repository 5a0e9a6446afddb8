"""The rows of views.csv, and the tables that each view reads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from metaflow_dagster.metadata.dataset_rows import query_of_cell
from metaflow_dagster.metadata.lineage import warehouse_dialect
from metaflow_dagster.metadata.name_checks import VIEW_SUFFIX, view_name_faults
from metaflow_dagster.metadata.problems import Problems
from metaflow_dagster.metadata.seed_rows import Row
from metaflow_dagster.metadata.settings import Settings
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.metadata.sql import tables_read
from metaflow_dagster.metadata.table_hints import table_hint


@dataclass(frozen=True)
class ViewSpec:
    name: str
    sql: str
    reads: tuple[str, ...] = ()  # the seeds' tables; set in the catalog
    description: str = ""
    place: str = field(default="", compare=False)


def view_specs(rows: Sequence[Row], settings: Settings, problems: Problems) -> tuple[ViewSpec, ...]:
    """Reads the rows, and the `.sql` files that they name."""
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
    """Checks each view's name, and finds its tables. One that waits for a wildcard to find a table is left out."""
    by_lower_name = {name.casefold(): table for name, table in tables.items() if not table.target}
    open_schemas = {wildcard.name.casefold().removesuffix(".*") for wildcard in wildcards}
    first: dict[str, ViewSpec] = {}
    resolved = []
    for view in views:
        if (other := first.setdefault(view.name.casefold(), view)) is not view:
            problems.add(view.place, f"the view '{view.name}' is already declared at {other.place}. Remove one.")
        for fault in view_name_faults(view.name, by_lower_name):
            problems.add(view.place, fault)
        reads = {name: _table(name, by_lower_name) for name in _names_read(view, settings, problems)}
        for name in (name for name, table in reads.items() if not table):
            if name.partition(".")[0].casefold() not in open_schemas:
                hint = table_hint(name, tables, "A view may read only the seeds' tables, and their _current views.")
                problems.add(view.place, f"{view.name} reads the unknown table '{name}'.{hint}")
        if all(reads.values()):
            resolved.append(replace(view, reads=tuple(dict.fromkeys(t.name for t in reads.values() if t))))
    return tuple(resolved)


def _table(name: str, tables: Mapping[str, TableSpec]) -> TableSpec | None:
    return tables.get(name.casefold()) or tables.get(name.casefold().removesuffix(VIEW_SUFFIX))


def _names_read(view: ViewSpec, settings: Settings, problems: Problems) -> list[str]:
    dialect, default_schema = warehouse_dialect(settings)
    if not view.sql.strip():
        return []
    try:
        names = [f"{schema or default_schema}.{name}" for schema, name in tables_read(view.sql, dialect)]
    except ValueError as error:
        problems.add(view.place, f"sql: {error}")
        return []
    if not names:
        problems.add(view.place, f"{view.name} reads no table, so no load would create it. Make it a table.")
    return names
