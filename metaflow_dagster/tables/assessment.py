"""How a loaded table stands against today's seeds. `run`, `plan`, `status` and `validate` all go by `assess`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product, takewhile

from metaflow_dagster.errors import Held, command
from metaflow_dagster.ledger.records import Load
from metaflow_dagster.metadata.graph import reach
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.tables.changes import (
    FROM_NOW_ON,
    MIGRATED,
    MIGRATED_BUT_VALUES,
    REBUILD,
    Change,
    Fix,
    worded,
)
from metaflow_dagster.tables.comparison import compare
from metaflow_dagster.tables.definition import Definitions, Json, TableDefinition
from metaflow_dagster.tables.source_changes import is_same_source


@dataclass(frozen=True)
class Assessment:
    """How a table stands against today's seeds."""

    spec: TableSpec
    unapplied: Sequence[Change] = ()  # since the table was last migrated
    outdated: Sequence[Change] = ()  # what its loads were made without, and a reload or a rebuild would bring
    outdated_loads: int = 0
    needs_migration: bool = False

    @property
    def changes(self) -> list[Change]:
        return list(dict.fromkeys([*self.unapplied, *self.outdated]))

    @property
    def breaking(self) -> list[Change]:
        """The changes that hold the table. One that concerns only how rows are read needs a load to be held for."""
        in_its_columns = (change for change in self.unapplied if change.fix in ("full reload", "rebuild"))
        return [change for change in dict.fromkeys([*in_its_columns, *self.outdated]) if change.kind == "breaking"]

    @property
    def fix(self) -> Fix:
        """The least that brings the stored rows in line with all the changes."""
        fixes = {change.fix for change in (*self.breaking, *self.outdated)}
        order: tuple[Fix, ...] = ("rebuild", "full reload", "reload")
        return next((fix for fix in order if fix in fixes), "none")

    def why_held(self) -> str:
        return f"{self.spec.place}: {self.spec.name}: {'; '.join(change.text for change in self.breaking)}."

    def require_loadable(self, reloading: bool = False) -> None:
        """Holds the table if a change is breaking, unless it is being reloaded and that is enough."""
        if self.breaking and not (reloading and self.fix != "rebuild"):
            remedy = command("rebuild" if self.fix == "rebuild" else "reload", self.spec.name)
            raise Held(f"{self.why_held()} Change it back, or run `{remedy}`.")


def assess(definitions: Definitions, table: str) -> Assessment:
    """Compares today's definition with the stored one, and with those under which the table's rows were loaded."""
    catalog, history = definitions.catalog, definitions.history(table)
    spec, stored = catalog.table(table), definitions.stored(table)
    if stored is None:
        return Assessment(spec)
    today, cyclic = definitions.of(table), spec.name in reach(catalog.parents(table), catalog.parents)
    renamed = [
        worded(MIGRATED, f"is renamed from {former}") for former in filter(None, [definitions.former_name(table)])
    ]
    unapplied = renamed + compare(stored, today, spec, cyclic)
    outdated: list[Change] = []
    count = 0
    for alike in history.by_definition(spec.load in ("replace", "consolidate")):
        then = definitions.stored(table, alike[0])
        changes = compare(then, today, spec, cyclic) if then and then.settings != today.settings else []
        changes += _appended_twice(definitions, spec, then, today, alike[-1]) if changes and then else ()
        changes += _looked_up_too_early(definitions, spec, alike[0])
        if found := _left_in_rows(changes, alike):
            outdated, count = outdated + found, count + sum(load.outcome == "loaded" for load in alike)
    current = history.records[-1].definition == today.settings and not unapplied
    return Assessment(spec, unapplied, list(dict.fromkeys(outdated)), count, not current)


def _appended_twice(
    definitions: Definitions, spec: TableSpec, then: TableDefinition, today: TableDefinition, load: Load
) -> Iterator[Change]:
    """Finds an `append` whose new source would give it again the rows that it had from the old one.

    Files that only take another way are known by their content, and a reload with a watermark replaces what it had.
    """
    if spec.load != "append" or spec.watermark or not today.settings:
        return
    text = "its new source may give the rows that it has already"
    if not then.settings:  # format 1 kept no source, but a watermark shows that the load read a database
        yield from [worded(REBUILD, text)] if load.mark and today.settings["source"]["kind"] == "table" else ()
        return
    old, new = then.settings["source"], today.settings["source"]
    if old["kind"] == new["kind"] == "files" or is_same_source(old, new):
        return
    pairs = product(_datasets_behind(definitions, old), _datasets_behind(definitions, new))
    if any(was is None or now is None or is_same_source(was, now) for was, now in pairs):
        yield worded(REBUILD, text)


def _datasets_behind(definitions: Definitions, source: Json) -> Iterator[Json | None]:
    """Follows a source through the seeds' tables to where its rows come in. None for a table that has left them."""
    if "tables" not in source:
        yield source
    for name in source.get("tables", ()):
        settings = definitions.catalog.find(name) and definitions.of(name).settings
        yield from _datasets_behind(definitions, settings["source"]) if settings else [None]


def _looked_up_too_early(definitions: Definitions, spec: TableSpec, load: Load) -> Iterator[Change]:
    """Find the parents that have had other members since this load, which rejected the missing ones or made them -1."""
    for column in (column for column in spec.references if column.on_missing in ("unknown", "reject")):
        records = definitions.history(column.references or "").records
        later = list(takewhile(lambda record: record.id > load.id, reversed(records)))
        then = records[-len(later) - 1].definition if len(later) < len(records) else None
        sources = ["", *(then or {}).get("later", ())]  # that the parent had at the time
        others = (
            record.other_members or (then and record.changed and record.source not in sources) for record in later
        )
        if column.references != spec.name and any(others):
            yield worded(FROM_NOW_ON, f"'{column.name}' was looked up when {column.references} had other members")


def _left_in_rows(changes: list[Change], loads: list[Load]) -> list[Change]:
    """Picks the changes that these loads' rows have missed. Bad rows may fit once a column is wider or gone."""
    found = [change for change in changes if change.fix != "none"]
    if not found and any(load.counts.rejected for load in loads):
        may_fit = (
            change for change in changes if change.text.startswith(("type of", "no longer maps", "lets more rows"))
        )
        return [worded(MIGRATED_BUT_VALUES, f"{change.text}, so rows in quarantine may fit now") for change in may_fit]
    return found
