"""`mfd validate --against`: compares the seeds with another home's, as if that had been loaded. Opens no warehouse."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from metaflow_dagster.errors import MetadataError, Problem
from metaflow_dagster.ledger.history import History
from metaflow_dagster.ledger.records import Load
from metaflow_dagster.metadata.catalog import Catalog, FoundTable, build_catalog
from metaflow_dagster.metadata.seed_files import FOLDER
from metaflow_dagster.metadata.seeds import Seeds, read_seeds
from metaflow_dagster.metadata.variables import Variables
from metaflow_dagster.tables.assessment import assess
from metaflow_dagster.tables.changes import Change
from metaflow_dagster.tables.definition import Definitions, TableDefinition


@dataclass(frozen=True)
class Comparison:
    """The result of `mfd validate --against`."""

    changes: Mapping[str, tuple[Change, ...]]  # by table, for those that differ

    @property
    def ok(self) -> bool:
        return not any(change.kind == "breaking" for changes in self.changes.values() for change in changes)


def compare_homes(old: Path, new: Path) -> Comparison:
    """Lists the changes from one home's seeds to another's.

    Both homes take their variables from the new one, since a checkout has no `.env`.
    """
    old = old.parent if old.name == FOLDER else old
    variables = Variables(new, lenient=True)
    try:
        before = _offline_catalog(read_seeds(old, variables))
    except MetadataError as error:
        raise MetadataError(Problem(str(old / each.place), each.message) for each in error.problems) from None
    return compare_catalogs(before, _offline_catalog(read_seeds(new, variables)))


def _offline_catalog(seeds: Seeds) -> Catalog:
    """Builds the catalog without opening a source.

    Each wildcard gets the tables that columns.csv names, and one dummy that stands for all others.
    """
    named = {row.cells["table"] for row in seeds.columns.rows if not set(row.cells["table"]) & set("*?[")}

    def found(*others: str) -> dict[str, list[FoundTable]]:
        return {
            wildcard.name: [FoundTable(name) for name in (*sorted(_names_in(wildcard.name[:-1], named)), *others)]
            for wildcard in seeds.wildcards
        }

    try:
        return build_catalog(seeds, found("any_other"))
    except MetadataError:  # each table of the wildcard needs rows of its own in columns.csv
        return build_catalog(seeds, found())


def _names_in(schema: str, tables: Iterable[str]) -> set[str]:
    return {name[len(schema) :].casefold() for name in tables if name.casefold().startswith(schema.casefold())}


def compare_catalogs(old: Catalog, new: Catalog) -> Comparison:
    """Classifies the changes as a run would, if every table of `old` had been loaded."""
    unloaded = Definitions(old, lambda _: History())
    histories = {name.casefold(): _as_if_loaded(unloaded.of(name)) for name in old.tables}
    definitions = Definitions(new, lambda name: histories.get(name.casefold(), History()))
    changes = {
        name: tuple(assess(definitions, name).changes)
        if definitions.history(name).records
        else (Change("migrated", "is new"),)
        for name in new.tables
    }
    kept = {name.casefold() for spec in new.tables.values() for name in (spec.name, spec.renamed_from) if name}
    left = Change("cosmetic", "has left the seeds, and stays in the warehouse until `mfd drop`")
    changes |= {name: (left,) for name in old.tables if name.casefold() not in kept}
    return Comparison({name: found for name, found in changes.items() if found})


def _as_if_loaded(table: TableDefinition) -> History:
    """Makes up a ledger history with one load, which stores this definition."""
    load = Load(1, table.name, "", "loaded", datetime.min, datetime.min)
    load.definition, load.layout = table.settings, table.layout.stored()
    return History([load])
