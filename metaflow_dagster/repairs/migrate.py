"""Copies the warehouse to another database, which may be of another engine."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import polars as pl

from metaflow_dagster.errors import Held, MetaflowError, Refused, Unavailable
from metaflow_dagster.frames.names import value_field
from metaflow_dagster.frames.text import key_text
from metaflow_dagster.ledger import format as ledger_format
from metaflow_dagster.loading.loader import Loader
from metaflow_dagster.loading.results import Progress
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.lineage import with_parameters
from metaflow_dagster.metadata.name_checks import VIEW_SUFFIX
from metaflow_dagster.metadata.secrets import safe_url
from metaflow_dagster.metadata.settings import Settings
from metaflow_dagster.metadata.sql import tables_read
from metaflow_dagster.metadata.views import ViewSpec
from metaflow_dagster.repairs.table_copies import TableCopy, table_copies
from metaflow_dagster.sources.queries import is_query
from metaflow_dagster.warehouse.base import Warehouse
from metaflow_dagster.warehouse.errors import FailedOnValue
from metaflow_dagster.warehouse.names import numbered
from metaflow_dagster.warehouse.schema_changes import DefineView
from metaflow_dagster.warehouse.seed_queries import native_sql, note_query_dialect, run_seed_query

Outcome = Literal["copied", "already there", "dry run"]

_FLOAT_DIGITS = 9  # sums of floating-point numbers differ with the order of their rows
_NOTHING_CHANGED = "Nothing was changed in either warehouse."


@dataclass(frozen=True)
class Migrated:
    """What `mfd migrate` did."""

    to: str  # the URL, without its secrets
    rows: Mapping[str, int]  # by table, the ledger's too
    outcome: Outcome
    queries: Mapping[str, str]  # those that do not work on the new engine, by their place, and why
    query_dialect: str | None  # what settings.toml must now say, if the queries need translating
    left_behind: tuple[str, ...]  # views and tables that something else made, and that cannot be copied

    @property
    def ok(self) -> bool:
        return not self.queries


class Migration:
    """Copies every table to the destination, and checks the rows and the seeds' queries there.

    It reads the origin under the locks of all its tables, and writes the destination in one transaction. So a migration
    that is killed leaves no half of a warehouse, and is simply run again.
    """

    def __init__(self, loader: Loader, destination: Warehouse, settings: Settings) -> None:
        """`settings` are the home's, with the destination as their warehouse."""
        self._loader, self._origin, self._destination = loader, loader.ledger.warehouse, destination
        self._old, dialect = loader.catalog.settings, loader.catalog.settings.query_engine
        self._new = replace(settings, query_dialect=dialect.scheme)
        self._queries = dict(_seed_queries(loader.catalog))
        self._query_dialect = dialect.scheme if self._queries and dialect != settings.engine else None

    def run(self, dry_run: bool) -> Migrated:
        ledger = self._loader.ledger
        names = {name.casefold() for name in (*ledger.tables(), *self._loader.catalog.tables)}
        with (
            self._origin.locked(sorted(names), self._tell),
            self._destination.locked([ledger_format.LOADS], self._tell),
        ):
            ledger.refresh(names)
            copies, left_behind = table_copies(self._loader)
            if is_there := self._destination.describe(ledger_format.FORMAT) is not None:
                rows = self._compare_earlier_copy(copies)
            else:
                self._refuse_taken_names(copies)
            faults = self._queries_that_fail([] if is_there else copies)
            if dry_run:
                rows = {copy.table: self._origin.count(copy.table) for copy in copies}
            else:
                rows = rows if is_there else self._copy(copies)
                faults |= self._define_views(faults)
                faults |= self._queries_that_differ(faults)
        outcome: Outcome = "dry run" if dry_run else "already there" if is_there else "copied"
        return Migrated(safe_url(self._new.warehouse), rows, outcome, faults, self._query_dialect, tuple(left_behind))

    def _tell(self, text: str) -> None:
        self._loader.progress(Progress("waiting", "", text))

    def _refuse_taken_names(self, copies: list[TableCopy]) -> None:
        there = {name.casefold() for name in (*self._destination.tables(), *self._destination.views())}
        wanted = (name for copy in copies for name in (copy.table, *copy.views))
        if taken := [name for name in wanted if name.casefold() in there]:
            raise Refused(
                f"{safe_url(self._new.warehouse)} already has {', '.join(taken)}. "
                f"Migrate to an empty database, or drop that there. {_NOTHING_CHANGED}"
            )

    def _compare_earlier_copy(self, copies: list[TableCopy]) -> dict[str, int]:
        """Counts the rows of a destination that is already an exact copy, and refuses one that differs."""
        rows = {}
        for copy in copies:
            there = [column.name for column in self._destination.describe(copy.table) or ()]
            ours = _digest(self._chunks(self._origin, copy, "comparing"))
            if there != list(copy.columns) or ours != _digest(self._chunks(self._destination, copy, "comparing")):
                raise Refused(
                    f"{safe_url(self._new.warehouse)} is a warehouse already, and its {copy.table} differs from this "
                    f"one's. Migrate to an empty database. {_NOTHING_CHANGED}"
                )
            rows[copy.table] = ours.rows
        return rows

    def _copy(self, copies: list[TableCopy]) -> dict[str, int]:
        last_ids = (self._origin.maximum(ledger_format.LOADS, column) for column in ("load_id", "revision"))
        with self._destination.transaction():
            self._destination.start_ids_after(max((last for last in last_ids if isinstance(last, int)), default=0))
            rows = {copy.table: self._copy_table(copy) for copy in copies}
            if self._query_dialect:
                note_query_dialect(self._destination, self._query_dialect)
        return rows

    def _copy_table(self, copy: TableCopy) -> int:
        """Copies one table, reads it back to compare, and counts its rows."""

        def written() -> Iterator[pl.DataFrame]:
            for chunk in self._chunks(self._origin, copy, "copying"):
                self._destination.insert(copy.table, chunk)
                yield chunk

        try:
            self._destination.alter(copy.creation)
            sent = _digest(written())
            for change in copy.finishing:
                self._destination.alter(change)
        except (Held, Unavailable) as error:
            raise Refused(f"{copy.table} cannot be copied. {error} {_NOTHING_CHANGED}") from None
        if sent != _digest(self._chunks(self._destination, copy, "comparing")):
            raise Refused(f"{self._new.engine.name} gives other rows of {copy.table} than it got. {_NOTHING_CHANGED}")
        return sent.rows

    def _chunks(self, warehouse: Warehouse, copy: TableCopy, step: str) -> Iterator[pl.DataFrame]:
        rows = 0
        for chunk in warehouse.stream(copy.table, copy.columns):
            rows += chunk.height
            self._loader.progress(Progress("working", copy.table, step, rows))
            yield chunk

    def _queries_that_fail(self, absent: list[TableCopy]) -> dict[str, str]:
        """Tries each query on empty tables, and tells of those that fail at once: the copy may take hours."""
        faults, engine = {}, self._new.query_engine
        for place, sql in self._queries.items():
            read = {f"{s or engine.default_schema}.{name}".casefold() for s, name in tables_read(sql, engine.dialect)}
            if unloaded := [name for name in read if self._is_yet_to_load(name)]:
                self._tell(f"{place} cannot be tried, since {unloaded[0]} has not been loaded yet.")
                continue
            try:
                with self._destination.transaction(commit=False):
                    self._create_empty(read, absent)
                    list(run_seed_query(self._destination, self._new, sql))
            except FailedOnValue:
                continue  # such as a division by a count, or a stand-in for a parameter
            except MetaflowError as error:
                faults[place] = str(error)
                self._tell(f"{place}: {error}")
        return faults

    def _create_empty(self, names: set[str], absent: list[TableCopy]) -> None:
        """Creates the tables and views of these lower-case names, and the tables behind those views."""
        views = [view for view in self._loader.catalog.views if view.name.casefold() in names]
        names = names | {table.casefold() for view in views for table in view.reads}
        for copy in absent:
            if names & {copy.table.casefold(), copy.table.casefold() + VIEW_SUFFIX}:
                for change in (copy.creation, *copy.finishing):
                    self._destination.alter(change)
        for view in views:
            self._define(view)

    def _define(self, view: ViewSpec) -> None:
        self._destination.alter(DefineView(view.name, native_sql(self._destination, self._new, view.sql)))

    def _is_yet_to_load(self, name: str) -> bool:
        spec = self._loader.catalog.find(name) or self._loader.catalog.find(name.removesuffix(VIEW_SUFFIX))
        return spec is not None and self._origin.describe(spec.name) is None

    def _queries_that_differ(self, failed: Mapping[str, str]) -> dict[str, str]:
        """Runs each query on both warehouses. An engine's message is left out, since it may show a sensitive value."""
        faults, old, new = {}, self._old.engine.name, self._new.engine.name
        for place, sql in self._queries.items() if old != new else ():
            if place in failed or (before := _answer(self._origin, self._old, sql)) is None:
                continue
            self._loader.progress(Progress("working", place, "comparing"))
            if (after := _answer(self._destination, self._new, sql)) != before:
                fault = "fails on a value" if after is None else "gives other rows or column names"
                faults[place] = f"On {new} the query {fault}, unlike on {old}. Rewrite it before you load."
        return faults

    def _define_views(self, failed: Mapping[str, str]) -> dict[str, str]:
        """Makes the views of views.csv, and gives the reason for each that the new engine refuses."""
        faults = {}
        for view in self._loader.catalog.views:
            if (place := f"{view.place} ({view.name})") not in failed and all(map(self._origin.describe, view.reads)):
                try:
                    self._define(view)
                except MetaflowError as error:
                    faults[place] = str(error)
        return faults


def _seed_queries(catalog: Catalog) -> Iterator[tuple[str, str]]:
    """Gives the place and the text of every query that runs on the warehouse."""
    for table in catalog.tables.values():
        for own in table.by_source:
            if is_query(own) and own.dataset and own.dataset.query:
                yield f"{own.dataset.path} ({table.name})", with_parameters(own.dataset.query, own.parameters)
        for check in catalog.checks(table.name):
            yield f"{check.place} ({table.name})", check.sql
            if check.equals and not check.asks_a_database:
                yield f"{check.place} ({table.name}, equals)", check.equals
    for view in catalog.views:
        yield f"{view.place} ({view.name})", view.sql


@dataclass(frozen=True)
class _Digest:
    """Stands for some rows, in whatever order and chunks they came."""

    rows: int
    hashes: int


def _digest(chunks: Iterable[pl.DataFrame]) -> _Digest:
    rows = hashes = 0
    for chunk in chunks:
        rows += chunk.height
        hashes += int(numbered(chunk).hash_rows().cast(pl.Int128).sum())
    return _Digest(rows, hashes)


def _answer(warehouse: Warehouse, settings: Settings, sql: str) -> _Digest | None:
    """Digests a query's result by the text of its values, since engines give a sum other types. None if it fails."""

    def texts(chunk: pl.DataFrame) -> pl.DataFrame:
        values = numbered(chunk).with_columns(pl.col(pl.Float32, pl.Float64).round_sig_figs(_FLOAT_DIGITS))
        return values.select(
            (value_field(name) + "=" + key_text(pl.col(field), dtype)).alias(field)
            for name, (field, dtype) in zip(chunk.columns, values.schema.items(), strict=True)
        )

    try:
        return _digest(map(texts, run_seed_query(warehouse, settings, sql)))
    except MetaflowError:
        return None
