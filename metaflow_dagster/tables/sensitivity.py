"""Which columns are sensitive, from the seeds and from what the ledger knows of each table."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from metaflow_dagster.conform.sensitivity import Sensitivity
from metaflow_dagster.frames.names import value_field
from metaflow_dagster.ledger.ledger import Ledger
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.specs import ColumnSpec, Selector
from metaflow_dagster.tables.definition import Definitions, stored_column


def sensitivity(catalog: Catalog, ledger: Ledger, reading: Mapping[str, Sequence[str]] | None = None) -> Sensitivity:
    """Builds the `Sensitivity` that tells which columns and source columns are sensitive.

    `reading` gives a source's columns by its label, where they are not those of its last load.
    """
    definitions = Definitions(catalog, ledger.history)

    def seen(table: str) -> Sequence[str] | None:
        if reading and table in reading:
            return reading[table]
        own = catalog.source(table)
        schema = definitions.history(own.name).last_schema(own.source_name)
        return [name for name, *_ in schema] if schema else None

    return Sensitivity(catalog, seen, lambda table: _dropped_columns(definitions, table))


def _dropped_columns(definitions: Definitions, table: str) -> list[ColumnSpec]:
    """Lists the stored columns that have left the seeds, each as it was last declared, or brought by a marked `*`."""
    spec, history = definitions.catalog.table(table), definitions.history(table)
    declared = {value_field(name) for column in spec.columns for name in (column.name, column.renamed_from or "")}
    if not (undeclared := set((history.layout or {}).get("types", ())) - declared):
        return []

    def is_brought(field: str) -> bool:
        return any(rule.takes_source_column(field[1:]) for rule in spec.rules)

    found: dict[str, ColumnSpec] = {}
    last_of_each = {id(load.definition): load for load in history.records}  # records inherit the very same definition
    for load in last_of_each.values():
        if not (load.definition and load.layout):
            continue
        rename, columns = history.renamer(load.id, {}), load.definition["columns"]
        rules = [stored_column("*", rule) for rule in load.definition["rules"]]
        if not (undeclared.intersection(map(rename, columns)) or any(rule.sensitive for rule in rules)):
            continue
        names = {value_field(name): name for name, *_ in load.schema or ()}
        for field in (field for field in load.layout["types"] if rename(field) in undeclared):
            name = names.get(field, field[1:])
            if field in columns:
                found[rename(field)] = stored_column(rename(field)[1:], columns[field])
            elif (
                (rule := next((r for r in rules if r.takes_source_column(name)), None))
                and rule.sensitive
                and not is_brought(field)
            ):
                found[rename(field)] = replace(rule, name=rename(field)[1:], source=((Selector("name", name),),))
    return [column for field, column in found.items() if column.sensitive or not is_brought(field)]
