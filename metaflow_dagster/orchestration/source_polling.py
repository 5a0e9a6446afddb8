"""Lists files and polls database logs on threads, so that a source that hangs stops only its own tables."""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from threading import Thread
from typing import Any, TypeVar

from metaflow_dagster.datasets.stores.base import SourceFile
from metaflow_dagster.errors import MetaflowError
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.sources.connections import Connections
from metaflow_dagster.sources.misfits import with_loose_path

SOURCE_TIMEOUT_SECONDS = 10

Result = TypeVar("Result")
Listing = list[SourceFile] | MetaflowError

_LOG_TIMEOUT_SECONDS = 3  # a later answer serves the next tick


class StillRunning(Exception):
    """A background task has not finished in time. It is no `MetaflowError`, which would fail the table."""


class BackgroundTasks:
    """Runs named tasks on threads. A result that comes late is kept until it is asked for again."""

    def __init__(self) -> None:
        self._started: dict[Hashable, tuple[Future[Any], float]] = {}
        self.digests: dict[tuple[str, str], tuple[str, str]] = {}  # table and path: signature and digest

    def start(self, name: Hashable, work: Callable[[], object]) -> None:
        """Starts the task, unless one of this name has been started and its result not yet taken."""
        if name not in self._started:
            future: Future[object] = Future()
            self._started[name] = future, time.monotonic()
            Thread(target=_complete, args=(future, work), daemon=True).start()  # a pool would be waited for at exit

    def result(self, name: Hashable, work: Callable[[], Result], timeout: float) -> Result:
        """Gives the task's result, or raises `StillRunning` once `timeout` seconds have passed since it began."""
        self.start(name, work)
        future, began = self._started[name]
        if not wait([future], max(0, began + timeout - time.monotonic())).done:
            raise StillRunning
        del self._started[name]
        result: Result = future.result()
        return result


def _complete(future: Future[object], work: Callable[[], object]) -> None:
    try:
        future.set_result(work())
    except BaseException as error:
        future.set_exception(error)


class ListedSources(Connections):
    """Lists the files of these tables at once, with a thread for each connection.

    Asking for the files of a connection that has not answered within `timeout` seconds raises `StillRunning`.
    """

    def __init__(self, tables: Iterable[TableSpec], background: BackgroundTasks, timeout: float) -> None:
        super().__init__({})
        self._background, self._timeout = background, timeout
        self.listings: dict[str, Listing] = {}  # by `source_label`
        self.timed_out: dict[str, list[str]] = {}  # the tables of each connection that has not answered
        by_connection: dict[str, list[TableSpec]] = defaultdict(list)
        for table in (own for spec in tables for own in spec.by_source):
            if table.dataset and has_files(table):
                by_connection[table.dataset.connection.name].append(table)
        for connection, its_tables in by_connection.items():
            background.start(("files", connection), partial(_list, its_tables))
        for connection, its_tables in by_connection.items():
            try:
                self.listings |= background.result(("files", connection), partial(_list, its_tables), timeout)
            except StillRunning:
                self.timed_out[connection] = [table.name for table in its_tables]
        self._deadline = time.monotonic() + timeout

    def listing_of(self, table: TableSpec) -> Listing | None:
        """Gives the files of all the table's sources, or why one could not be listed. None if one timed out."""
        files: list[SourceFile] = []
        for own in filter(has_files, table.by_source):
            if not isinstance(listing := self.listings.get(own.source_label), list):
                return listing
            files += listing
        return files

    def files(self, spec: TableSpec) -> list[SourceFile]:
        listing = self.listings.get(spec.source_label, StillRunning())
        if isinstance(listing, Exception):
            raise listing
        return listing

    def digest(self, spec: TableSpec, file: SourceFile) -> str:
        """Hashes the file in the background too, since a large one takes long to read."""
        signature, digest = self._background.digests.get((spec.source_label, file.path), ("", ""))
        if signature != file.signature:
            if (left := self._deadline - time.monotonic()) <= 0:
                raise StillRunning
            name = ("digest", spec.source_label, file.path, file.signature)
            digest = self._background.result(name, partial(super().digest, spec, file), left)
            self._background.digests[spec.source_label, file.path] = file.signature, digest
        return digest


def has_files(table: TableSpec) -> bool:
    dataset = table.dataset
    return table.active and dataset is not None and dataset.holds_files and dataset.connection.active


def _list(tables: Sequence[TableSpec]) -> dict[str, Listing]:
    listings: dict[str, Listing] = {}
    with Connections({}) as connections:
        for table in [*tables, *filter(None, map(with_loose_path, tables))]:
            try:
                listings[table.source_label] = connections.files(table)
            except MetaflowError as error:
                listings[table.source_label] = error
    return listings


def log_activities(catalog: Catalog, background: BackgroundTasks) -> dict[str, str]:
    """Gives, for each table with changes=log, a text that changes when it has changes to load.

    Tables whose source is slow are left out. No replication slot is used, so this never waits for a load.
    """
    by_connection: dict[str, list[TableSpec]] = defaultdict(list)
    for table in catalog.select(()):
        if table.changes and table.dataset:
            by_connection[table.dataset.connection.name].append(table)
    work = {("log", name): partial(_read_log_activities, tables) for name, tables in by_connection.items()}
    for name, ask in work.items():
        background.start(name, ask)
    activities: dict[str, str] = {}
    for name, ask in work.items():
        with suppress(StillRunning):
            activities |= background.result(name, ask, _LOG_TIMEOUT_SECONDS)
    return activities


def _read_log_activities(tables: Sequence[TableSpec]) -> dict[str, str]:
    """Polls one connection. A failure counts as a change, once: the run that follows records it and alerts."""
    from metaflow_dagster.sources.log import log_activity

    activities = {}
    with Connections({}) as connections:
        for table in tables:
            try:
                activities[table.name] = log_activity(table, connections)
            except MetaflowError:
                activities[table.name] = "failed"
    return activities
