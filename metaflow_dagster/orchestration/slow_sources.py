"""Looks at sources in the background, so that one that hangs stops only its own tables."""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from threading import Thread
from typing import Any, TypeVar

from metaflow_dagster.datasets.stores.base import SourceFile
from metaflow_dagster.errors import MetaflowError
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.sources.connections import Connections
from metaflow_dagster.sources.misfits import with_loose_path

PATIENCE = 10  # seconds

Result = TypeVar("Result")
Listing = list[SourceFile] | MetaflowError


class Unanswered(Exception):
    """The work is not done yet. This is no `MetaflowError`, which would count as a failure of the table."""


class Background:
    """Work on threads that nobody has to wait for. A result that comes late is kept until it is asked for again."""

    def __init__(self) -> None:
        self._started: dict[Hashable, tuple[Future[Any], float]] = {}
        self.digests: dict[tuple[str, str], tuple[str, str]] = {}  # table and path: signature and digest

    def start(self, name: Hashable, work: Callable[[], object]) -> None:
        """Does nothing if work of this name has been started, and its result not been taken."""
        if name not in self._started:
            future: Future[object] = Future()
            self._started[name] = future, time.monotonic()
            Thread(target=_complete, args=(future, work), daemon=True).start()  # a pool would be waited for at exit

    def result(self, name: Hashable, work: Callable[[], Result], patience: float) -> Result:
        """Waits until `patience` seconds after the work began, and then raises `Unanswered`."""
        self.start(name, work)
        future, began = self._started[name]
        if not wait([future], max(0, began + patience - time.monotonic())).done:
            raise Unanswered
        del self._started[name]
        result: Result = future.result()
        return result


def _complete(future: Future[object], work: Callable[[], object]) -> None:
    try:
        future.set_result(work())
    except BaseException as error:
        future.set_exception(error)


class ListedSources(Connections):
    """The files of these tables, listed at once, with a thread for each connection.

    Asking for the files of a connection that has not answered within `patience` seconds raises `Unanswered`.
    """

    def __init__(self, tables: Iterable[TableSpec], background: Background, patience: float) -> None:
        super().__init__({})
        self._background, self._patience = background, patience
        self.listings: dict[str, Listing] = {}  # by `source_label`
        self.silent: dict[str, list[str]] = {}  # the tables of each connection that has not answered
        by_connection: dict[str, list[TableSpec]] = defaultdict(list)
        for table in (own for spec in tables for own in spec.by_source):
            if table.dataset and has_files(table):
                by_connection[table.dataset.connection.name].append(table)
        for connection, its_tables in by_connection.items():
            background.start(("files", connection), partial(_list, its_tables))
        for connection, its_tables in by_connection.items():
            try:
                self.listings |= background.result(("files", connection), partial(_list, its_tables), patience)
            except Unanswered:
                self.silent[connection] = [table.name for table in its_tables]
        self._deadline = time.monotonic() + patience

    def listing_of(self, table: TableSpec) -> Listing | None:
        """The files of all the table's sources, or why one could not be listed. None if one has not answered."""
        files: list[SourceFile] = []
        for own in filter(has_files, table.by_source):
            if not isinstance(listing := self.listings.get(own.source_label), list):
                return listing
            files += listing
        return files

    def files(self, spec: TableSpec) -> list[SourceFile]:
        listing = self.listings.get(spec.source_label, Unanswered())
        if isinstance(listing, Exception):
            raise listing
        return listing

    def digest(self, spec: TableSpec, file: SourceFile) -> str:
        """A large file takes long to read too."""
        signature, digest = self._background.digests.get((spec.source_label, file.path), ("", ""))
        if signature != file.signature:
            if (left := self._deadline - time.monotonic()) <= 0:
                raise Unanswered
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
