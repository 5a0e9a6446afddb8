"""Validates the `check` cells of columns.csv: each may name only columns that its table will have."""

from metaflow_dagster.conform.expressions import names_in
from metaflow_dagster.conform.rules import unknown_column
from metaflow_dagster.errors import Held
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.problems import Problems
from metaflow_dagster.metadata.specs import TableSpec


def require_known_columns(catalog: Catalog) -> None:
    """Raises `MetadataError` if a `check` names an unknown column. A run does not call this: it holds that table."""
    problems = Problems()
    for spec in filter(_declares_every_column, catalog.tables.values()):
        names = [column.name for column in spec.columns if column.key != "surrogate"]
        known = set(map(str.casefold, names))
        for column in (column for column in spec.columns if column.check):
            title = f"the check of '{column.name}'"
            try:
                unknown = [n for n in names_in(column.check or "", title, column.place) if n.casefold() not in known]
                messages = [unknown_column(title, name, spec.name, names) for name in unknown]
            except Held as error:
                messages = [str(error).removeprefix(f"{column.place}: ")]
            problems.add_all(column.place, messages)
    problems.raise_any()


def _declares_every_column(spec: TableSpec) -> bool:
    """Whether the seeds name all the table's columns, so that no delivery can add one."""
    takes_its_key = spec.load == "merge" and not spec.business_key
    return not (spec.rules or spec.on_drift == "add" or takes_its_key)
