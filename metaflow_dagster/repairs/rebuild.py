"""Builds tables again from their sources, under today's seeds, all in one transaction."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import polars as pl

from metaflow_dagster.errors import Refused, command
from metaflow_dagster.frames.names import value_field
from metaflow_dagster.ledger.blobs import Blobs
from metaflow_dagster.ledger.history import History
from metaflow_dagster.ledger.records import Load
from metaflow_dagster.loading.batches import run_batches
from metaflow_dagster.loading.load import writer_for
from metaflow_dagster.loading.loader import Loader
from metaflow_dagster.loading.publishing import with_copies_published
from metaflow_dagster.loading.results import RunResult, TableResult
from metaflow_dagster.merge.fields import KEY
from metaflow_dagster.metadata.graph import reach
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.repairs.reload import (
    OtherMembers,
    all_or_nothing,
    checked,
    keep_holds,
    replayed,
    step_or_refuse,
)
from metaflow_dagster.sources.base import Rebuild, ReloadState, Source
from metaflow_dagster.sources.origins import origin_files
from metaflow_dagster.tables.adoption import not_from_loads
from metaflow_dagster.tables.assessment import assess
from metaflow_dagster.tables.children import reconnect_children
from metaflow_dagster.tables.definition import Definitions, TableDefinition
from metaflow_dagster.tables.field_table import FieldTable
from metaflow_dagster.tables.keys import keys_for_rebuild
from metaflow_dagster.tables.layout import FILE
from metaflow_dagster.tables.migration import migrate, migrate_relatives
from metaflow_dagster.tables.renaming import drop_table

_MOST_NAMED = 5


def rebuild_scope(loader: Loader, selected: Sequence[str]) -> list[str]:
    """Lists the tables that are rebuilt with these, in load order.

    They are the staging that must show each delivery again, the dependents that can have each again, and the children
    that could not keep their references otherwise.
    """
    catalog = loader.catalog

    def drawn_in(table: str) -> list[str]:
        source = loader.sources.of(catalog.table(table))
        parts = (p for name in loader.lineage.dependents(table) for p in loader.sources.of(catalog.table(name)).parts)
        fed = [part.spec.name for part in parts if part.replays and table in part.catalog.sources(part.spec.name)]
        stored = [name for name in catalog.children(table) if loader.definitions.stored(name)]
        return [*source.replayed_with, *fed, *(name for name in stored if _must_follow(loader, table, name))]

    chosen = set(reach(selected, drawn_in))
    return [name for name in catalog.tables if name in chosen]


def _must_follow(loader: Loader, parent: str, child: str) -> bool:
    """Whether a child is rebuilt too: if its keys would mean nothing, or if it is held anyway and loses nothing."""
    if _gets_other_keys(loader.definitions, parent):
        return True
    return bool(assess(loader.definitions, child).breaking) and not lost_input(loader, [child])


def _gets_other_keys(definitions: Definitions, table: str) -> bool:
    """Whether the table has surrogate keys, and a rebuild would not give them to the same members."""
    old, new = definitions.stored(table), definitions.of(table)
    return bool(
        old and old.layout.surrogate and not (_keys_carry_over(definitions, old, new) or _hashes_stay(old, new))
    )


def _hashes_stay(old: TableDefinition, new: TableDefinition) -> bool:
    """Whether the table's key is a hash of the same parts as before."""
    was, now = ((each.settings or {}).get("columns", {}).get(each.layout.surrogate, {}) for each in (old, new))
    return "hash_of" in was and was["hash_of"] == now.get("hash_of")


def _keys_carry_over(definitions: Definitions, was: TableDefinition, now: TableDefinition) -> bool:
    """Whether the stored rows tell each member's new business key, so that it can have its surrogate key again.

    A reference within that key has to hold the same values as before.
    """
    old, new = was.layout, now.layout
    for column in (column for column in definitions.catalog.table(now.name).business_key if column.references):
        held, holds = (value_field(column.name) in (each.business_key_references or ()) for each in (old, new))
        if held != holds or _gets_other_keys(definitions, column.references or ""):
            return False
    same_values = all(f in old.types and old.references.get(f) == new.references.get(f) for f in new.key)
    same_values = same_values and (set(old.key) == set(new.key) or not set(new.key) & set(new.references))
    counted = old.surrogate and new.surrogate and not (old.hashed or new.hashed)
    return bool(counted and new.key) and old.load == new.load == "merge" and same_values


def lost_input(loader: Loader, tables: Sequence[str]) -> list[tuple[str, Load, str]]:
    """Lists the loads whose rows a rebuild of these tables could not make again: table, load, and what it needs."""
    lost = []
    for spec in map(loader.catalog.table, tables):
        history, source = loader.definitions.history(spec.name), loader.sources.of(spec)
        kind = (history.layout or {}).get("load", FILE)
        was = spec if kind == FILE else replace(spec, load=kind)
        feeds_history = any(
            _keeps_history(loader, name) for name in reach([spec.name], loader.lineage.dependents)[1:] if name in tables
        )
        if writer_for(was).keeps_history or (source.replays and feeds_history):
            loads = history.standing
        else:
            loads = writer_for(was).loads_in_effect(history) if source.replays else []
        lost += [(spec.name, load, needs) for load, needs in _lost_loads(source, loads)]
        lost += [(spec.name, load, needs) for part in source.parts for load, needs in part.lost_present()]
        if history.last and was.load == "consolidate" and _has_no_files(loader, spec):
            lost.append((spec.name, history.last, f"{history.last.delivery}, and has no file left"))
        if layout := loader.definitions.stored_layout(spec.name):
            stored = loader.definitions.former_name(spec.name) or spec.name
            foreign = not_from_loads(loader.ledger.warehouse, stored, layout)
            lost += [(spec.name, history.records[0], needs) for needs in foreign]
    return lost


def _lost_loads(source: Source, loads: Sequence[Load]) -> Iterator[tuple[Load, str]]:
    """What came from a source that has left the seeds is lost, unless one of today's has the same files."""
    listed = {part.spec.source_name for part in source.parts}
    yield from source.lost([load for load in loads if load.source in listed])
    for load in (load for load in loads if load.source not in listed):
        files = origin_files(source.ledger, load)
        if not (files and source.can_give(files, load.date)):
            yield load, f"'{load.source}', which is no longer among its sources"


def _has_no_files(loader: Loader, spec: TableSpec) -> bool:
    return bool(spec.dataset and spec.dataset.holds_files) and not loader.connections.files(spec)


def _keeps_history(loader: Loader, table: str) -> bool:
    return writer_for(loader.catalog.table(table)).keeps_history and loader.definitions.history(table).last is not None


def describe_loss(lost: Sequence[tuple[str, Load, str]]) -> str:
    lines = list(dict.fromkeys(f"{table} needs {needs}" for table, _, needs in lost))
    more = [f"and {len(lines) - _MOST_NAMED:,} more"] if len(lines) > _MOST_NAMED else []
    return "; ".join([*lines[:_MOST_NAMED], *more])


def rebuild(loader: Loader, selected: Sequence[str], lose_history: bool) -> RunResult:
    """Rebuilds the tables. `loader` makes all its loads in one transaction, so if one fails, nothing changes."""
    scope = rebuild_scope(loader, selected)
    children = [child for name in scope for child in loader.catalog.children(name)]
    with all_or_nothing(loader, [*scope, *children]):
        if (lost := lost_input(loader, scope)) and not lose_history:
            raise Refused(
                f"A rebuild would lose what cannot be loaded again: {describe_loss(lost)}. Put back any file that is "
                f"gone, or run `{command('rebuild', *selected, '--lose-history')}` to do without. Nothing was changed."
            )
        result = checked(loader, _Rebuild(loader.limited_to(scope), scope).run())
    return with_copies_published(loader, result, also=children)


class _Rebuild:
    """One rebuild: notes what was loaded and the members' keys, drops the tables, and loads everything again."""

    def __init__(self, loader: Loader, tables: list[str]) -> None:
        self._loader, self._ledger, self._tables = loader, loader.ledger, tables
        self._specs = [loader.catalog.table(name) for name in tables]
        self._other_members = OtherMembers(loader, tables)

    def run(self) -> RunResult:
        holds = [hold for name in self._tables if (hold := self._ledger.hold(name))]
        rebuild = self._what_was_loaded()
        keys = {spec.name: self._keys_by_new_business_key(spec) for spec in self._specs}
        for spec in self._specs:
            self._clear(spec, keys[spec.name])
        self._loader.sources.reload = ReloadState(rebuild=rebuild, keeping_keys=frozenset(self._tables))
        result = run_batches(self._loader, self._tables, lambda names: list(map(self._step, names)))
        other_members = self._other_members.tables()
        for spec in self._specs:
            self._finish(spec, spec.name in other_members)
        keep_holds(self._ledger, holds, result)
        return result

    def _what_was_loaded(self) -> Rebuild:
        """Notes the tables' loads and files before they are set aside."""
        rebuild = Rebuild()
        for spec in self._specs:
            self._loader.sources.pending(spec)  # follows files that have moved
            self._loader.sources.of(spec).record_findings()
            history, by_date = self._ledger.history(spec.name), defaultdict(list)
            for load in history.standing:
                by_date[load.date].append((load, set(origin_files(self._ledger, load))))
            rebuild.loads[spec.name] = by_date
            rebuild.known_files.update(path for load in history.settled for path in origin_files(self._ledger, load))
            for own in spec.by_source:
                if own.dataset and own.dataset.holds_files and spec.load != "consolidate":
                    rebuild.listed.setdefault(spec.name, []).extend(self._loader.connections.files(own))
        return rebuild

    def _keys_by_new_business_key(self, spec: TableSpec) -> pl.DataFrame | None:
        """Gives every surrogate key that a member has had, with the business key that it will have from now on."""
        definitions = self._loader.definitions
        old, new = definitions.stored(spec.name), definitions.of(spec.name)
        if not (old and _keys_carry_over(definitions, old, new)):
            return None
        warehouse, renamed = self._ledger.warehouse, definitions.renamed_columns(spec.name)
        roles = {value_field(name): f"_{role}" for role, name in old.layout.audit.items()} | {old.layout.surrogate: KEY}
        fields = (
            (renamed.get(value_field(c.name), value_field(c.name)), c) for c in warehouse.describe(spec.name) or ()
        )
        columns = {roles.get(field, field): column for field, column in fields}
        names, types = {f: c.name for f, c in columns.items()}, {f: c.type for f, c in columns.items() if c.type}
        stored = FieldTable(warehouse, spec.name, names, types) if columns else None
        # The new table inherits neither its versions nor the order of its key from the old one.
        anew = Definitions(self._loader.catalog, lambda _: History()).of(spec.name).layout
        layout = replace(new.layout, key=anew.key or new.layout.key, audit=anew.audit)
        return keys_for_rebuild(stored, Blobs(warehouse, spec.name, 0), old.layout, layout)

    def _clear(self, spec: TableSpec, keys: pl.DataFrame | None) -> None:
        """Drops the table, and sets its loads aside. Its erasures, its skips and its key counter stay."""
        ledger, txn = self._ledger, self._loader.transaction_for(spec)
        history, renamed = ledger.history(spec.name), self._loader.definitions.renamed_columns(spec.name)
        was_merged = (history.layout or {}).get("load") == "merge"
        if not history.layout and not spec.target and ledger.warehouse.describe(spec.name) is not None:
            raise Refused(f"{spec.name} was not made by a load, so nothing could bring its rows back. Use `mfd run`.")
        ledger.release(spec.name)
        ledger.clear_quarantine(spec.name, [load.id for load in history.records if load.counts.rejected])
        drop_table(ledger, spec.name)
        blobs, stamp = txn.blobs(spec.name), txn.stamp
        blobs.forget("rows", "entries", "window", "retired")
        if was_merged or spec.load == "merge":
            blobs.forget("keys")
        if keys is not None:
            blobs.put("keys", keys)
            blobs.put("retired", keys)
        highest = 0 if keys is None else max(keys[KEY].top_k(1), default=0)
        record = replace(txn.event(spec.name, "rebuilt"), renamed=renamed, rows=None, last_key=highest)
        txn.finish(replace(record, layout={}, definition={}, schema=[], referrers=[], undo_floor=stamp.load_id))

    def _step(self, table: str) -> TableResult:
        return step_or_refuse(self._loader, self._loader.catalog.table(table), "rebuilt")

    def _finish(self, spec: TableSpec, other_members: bool) -> None:
        """Corrects the references to the rebuilt table, and records that the rebuild has ended."""
        txn = self._loader.transaction_for(spec)
        if not spec.target and (txn.catalog.children(spec.name) or self._ledger.history(spec.name).layout):
            migrate_relatives(txn, spec)
            table = migrate(txn, spec)
            for child in filter(self._can_follow, txn.catalog.children(spec.name)):
                migrate(txn, txn.catalog.table(child))
            reconnect_children(txn, table)
        txn.finish(replayed(txn, spec, other_members))

    def _can_follow(self, child: str) -> bool:
        """Whether a child that is not rebuilt has new seeds to take, and nothing stands in the way of that."""
        definitions, spec = self._loader.definitions, self._loader.catalog.table(child)
        if child in self._tables or not spec.active or self._ledger.warehouse.describe(child) is None:
            return False
        assessments = [assess(definitions, name) for name in reach([child], self._loader.catalog.parents)]
        in_the_way = any(each.breaking or definitions.former_name(each.spec.name) for each in assessments)
        return assessments[0].needs_migration and not in_the_way
