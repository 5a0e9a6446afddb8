"""Describes the warehouse's tables as dbt sources, with their freshness and tests."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import ceil
from pathlib import Path
from typing import Any

import yaml
from sqlglot import exp

from metaflow_dagster.home.descriptions import grain
from metaflow_dagster.home.exports.files import GENERATED_NOTICE, Exported, write_export
from metaflow_dagster.ledger.format import LOADS
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.name_checks import VIEW_SUFFIX, has_current_view
from metaflow_dagster.metadata.specs import ColumnSpec, TableSpec
from metaflow_dagster.metadata.sql import double_quoted

Yaml = dict[str, Any]


def export_dbt(catalog: Catalog, select: Sequence[str], path: Path, prefix: str) -> Exported:
    """Writes the selected tables and those that they refer to. `prefix` is that of their asset keys in Dagster."""
    chosen = [table.name for table in catalog.select(select)]
    names = dict.fromkeys([*chosen, *(parent for name in chosen for parent in catalog.parents(name))])
    tables = [table for table in map(catalog.table, names) if not table.target]
    sources = _Sources(catalog, [table.name for table in tables], prefix)
    by_schema: dict[str, list[Yaml]] = defaultdict(list)
    for name, entry in (*(each for table in tables for each in sources.of_table(table)), *sources.of_views()):
        schema, _, own = name.partition(".")
        by_schema[schema].append({"name": own, **entry})
    quoting = {"schema": True, "identifier": True}
    listed = [{"name": schema, "quoting": dict(quoting), "tables": each} for schema, each in by_schema.items()]
    text = yaml.safe_dump({"version": 2, "sources": listed}, sort_keys=False, allow_unicode=True, width=120)
    write_export(path, f"# {GENERATED_NOTICE}\n{text}")
    without_max_age = sum(table.max_age is None for table in tables)
    note = f"{without_max_age} of the tables have no max_age in tables.csv, so dbt cannot tell whether they are fresh."
    return Exported(path, tuple(table.name for table in tables), (note,) if without_max_age else ())


class _Sources:
    """Builds the YAML entries of tables and views."""

    def __init__(self, catalog: Catalog, tables: Sequence[str], prefix: str) -> None:
        self._catalog, self._tables, self._prefix = catalog, set(tables), prefix

    def of_table(self, table: TableSpec) -> Iterator[tuple[str, Yaml]]:
        """Yields the entry of the table, and that of the view of its current rows."""
        entry = {
            "description": _escape_jinja(table.description or grain(table)),
            "config": {**self._asset(table.name), **_freshness(table)},
            "columns": [
                _without_empty({**_column(c), "data_tests": list(self._tests(table, c))}) for c in table.columns
            ],
        }
        if table.load == "merge" and len(table.business_key) > 1:
            key = ", ".join(double_quoted(column.name) for column in table.business_key)
            entry["data_tests"] = [self._unique(table, {"arguments": {"column_name": _escape_jinja(f"({key})")}})]
        yield table.name, _without_empty(entry)
        if has_current_view(table):
            description = _escape_jinja(f"The live, current rows of {table.name}.")
            columns = list(map(_column, table.columns))
            yield (
                table.name + VIEW_SUFFIX,
                {"description": description, "config": self._asset(table.name), "columns": columns},
            )

    def of_views(self) -> Iterator[tuple[str, Yaml]]:
        """Yields the entries of views.csv. A view is no Dagster asset, so it takes the key of its first table."""
        for view in (view for view in self._catalog.views if self._tables.issuperset(view.reads)):
            yield (
                view.name,
                _without_empty({"description": _escape_jinja(view.description), "config": self._asset(view.reads[0])}),
            )

    def _asset(self, table: str) -> Yaml:
        """Names the table's asset for dagster-dbt, so that dbt's models lie downstream of it."""
        return {"meta": {"dagster": {"asset_key": [*filter(None, [self._prefix]), *table.split(".", 1)]}}}

    def _tests(self, table: TableSpec, column: ColumnSpec) -> Iterator[str | Yaml]:
        if column.key == "surrogate":
            yield "not_null"
            yield self._unique(table) if column.hashed else "unique"
        elif table.load == "merge" and table.business_key == (column,):
            yield self._unique(table)
        if column.references in self._tables:
            parent = self._catalog.table(column.references)
            key = parent.surrogate_key or parent.business_key[0]
            to = "source({!r}, {!r})".format(*parent.name.split(".", 1))
            yield {"relationships": {"arguments": {"to": to, "field": _escape_jinja(double_quoted(key.name))}}}

    def _unique(self, table: TableSpec, test: Yaml | None = None) -> str | Yaml:
        """Tests that members are unique. In a versioned table, each has one latest version."""
        is_current = double_quoted(self._catalog.settings.audit_columns["is_current"])
        test = {**(test or {}), **({"config": {"where": is_current}} if table.versioned else {})}
        return {"unique": test} if test else "unique"


def _column(column: ColumnSpec) -> Yaml:
    described = {"description": _escape_jinja(column.description), "data_type": str(column.type or "")}
    return _without_empty({"name": column.name, "quote": True, **described})


def _freshness(table: TableSpec) -> Yaml:
    """Writes the freshness check for `max_age`. It asks the ledger, since a delivery may change no row."""
    if table.max_age is None:
        return {}
    name = exp.Literal.string(table.name.casefold()).sql()
    return {
        "loaded_at_query": _escape_jinja(
            f"select max(loaded_at) from {LOADS} where outcome = 'loaded' and table_name = {name}"
        ),
        "freshness": {"error_after": {"count": ceil(table.max_age.total_seconds() / 60), "period": "minute"}},
    }


def _escape_jinja(text: str) -> str:
    """Keeps dbt from running text as a Jinja template."""
    return re.sub(r"\{(?=[{%#])", '{{ "{" }}', text)


def _without_empty(entry: Yaml) -> Yaml:
    return {name: value for name, value in entry.items() if value}
