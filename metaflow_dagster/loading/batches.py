"""Loads tables in batches until nothing more can be loaded. A batch gives each table one step, several at once."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from graphlib import TopologicalSorter
from itertools import groupby
from math import ceil
from queue import SimpleQueue
from threading import Event

from metaflow_dagster.errors import MetaflowError
from metaflow_dagster.loading.loader import Loader
from metaflow_dagster.loading.results import Progress, RunResult, TableResult
from metaflow_dagster.loading.shared_commits import in_one_commit
from metaflow_dagster.metadata.graph import reach
from metaflow_dagster.metadata.relatives import followers

Batch = Callable[[Sequence[str]], list[TableResult]]

SHARING_TABLES = 25  # the most that share a commit
_SMALL_BYTES, _FEW_FILES = 2**20, 10  # a table with more than this to load has a commit of its own


def run_batches(loader: Loader, tables: Sequence[str], batch: Batch) -> RunResult:
    """Runs batches until nothing more can be loaded. `tables` are in load order."""
    started, batches = time.perf_counter(), 0
    results: dict[str, TableResult] = {}
    todo = list(tables)
    while todo:
        batches += 1
        before, stepped = len(loader.ledger.written_tables), batch(todo)
        for result in stepped:
            earlier = results[result.table].loads if result.table in results else ()
            results[result.table] = replace(result, loads=earlier + result.loads)
        unfinished = [name for name, result in results.items() if result.pending and result.ok]
        again = set(reach(unfinished, partial(followers, loader.catalog)))
        again = again if len(loader.ledger.written_tables) > before else set()
        todo = [name for name in tables if name in again and not (results[name].hold or results[name].failure)]
    return RunResult(tuple(results[name] for name in tables), batches, time.perf_counter() - started)


@contextmanager
def batch_runner(loader: Loader, tables: Sequence[str]) -> Iterator[Batch]:
    """Gives the function that runs one batch: in this thread, or in as many as the setting `parallel` allows."""
    threads = min(loader.catalog.settings.parallel, len(tables))
    if any(map(loader.definitions.former_name, loader.catalog.tables)):  # a renaming touches them all
        yield lambda names: [loader.load(name) for name in names]
        return
    if threads < 2:
        yield partial(_one_thread, loader)
        return
    loader.ledger.create()
    written = {
        name for table in tables for name in loader.lineage.locks(table) if not loader.catalog.table(name).target
    }
    loader.ledger.warehouse.prepare(sorted({name.partition(".")[0] for name in written}))
    with ExitStack() as stack:
        yield _Parallel(loader, threads, stack)


def _one_thread(loader: Loader, tables: Sequence[str]) -> list[TableResult]:
    """Runs one batch in load order. Neighbouring tables with little to load share a commit."""
    results = []
    for small, neighbours in groupby(tables, partial(_has_little_to_load, loader)):
        names = list(neighbours)
        for group in _groups(names, SHARING_TABLES if small else 1):
            results += _load_together(loader, group)
    return results


def _groups(tables: Sequence[str], size: int) -> list[Sequence[str]]:
    return [tables[start : start + size] for start in range(0, len(tables), size)]


def _may_share_a_commit(loader: Loader, table: str) -> bool:
    """Whether a step of the table touches only files that it reads and a warehouse that no other process is using."""
    spec = loader.catalog.table(table)
    if loader.ledger.warehouse.parallel_processes or not (spec.dataset and spec.dataset.holds_files):
        return False
    if loader.catalog.views_of(table):  # a view is made by the step that first sees all its tables committed
        return False
    return spec.dataset.connection.active and not (
        spec.target or spec.later_sources or loader.catalog.checks(table) or loader.ledger.hold(table)
    )


def _has_little_to_load(loader: Loader, table: str) -> bool:
    """Whether the table may share a commit, and its new or touched files are few and small."""
    try:
        files = loader.connections.files(loader.catalog.table(table)) if _may_share_a_commit(loader, table) else None
    except (MetaflowError, OSError):  # its own step reports that
        return False
    if files is None:
        return False
    loaded = loader.ledger.history(table).by_path
    new = [file for file in files if file.path not in loaded or loaded[file.path].files[file.path][1] != file.signature]
    return len(new) <= _FEW_FILES and sum(file.size for file in new) <= _SMALL_BYTES


def _load_together(loader: Loader, tables: Sequence[str]) -> list[TableResult]:
    """Makes one step of each table. They share a commit, but for any that is held or fails."""

    def steps(names: Sequence[str]) -> Iterator[TableResult | None]:
        for name in names:
            result = loader.step(loader.catalog.table(name))
            yield None if result.hold or result.failure else result

    results: list[TableResult] = []
    loader.ledger.create()
    while len(results) < len(tables):
        for result in in_one_commit(loader.ledger, tables[len(results) :], steps, least=2):
            loader.progress(Progress("finished", result.table))
            results.append(result)
        results += map(loader.load, tables[len(results) :][:1])
    return results


class _Parallel:
    """Runs batches in a pool of threads, each with its own connection. A table starts when those it needs are done."""

    def __init__(self, loader: Loader, threads: int, stack: ExitStack) -> None:
        self._loader = loader
        self._idle: SimpleQueue[Loader] = SimpleQueue()
        self._stopping = Event()
        self._warehouses = [
            stack.enter_context(closing(loader.ledger.warehouse.connect_again())) for _ in range(threads)
        ]
        for worker in map(loader.on, self._warehouses):
            worker.progress = self._progress
            self._idle.put(worker)
        self._pool = stack.enter_context(ThreadPoolExecutor(threads))
        stack.callback(self._stop)

    def _stop(self) -> None:
        self._stopping.set()
        for warehouse in self._warehouses:
            warehouse.stop_waiting()
        self._pool.shutdown(cancel_futures=True)

    def _progress(self, progress: Progress) -> None:
        """Reports a worker's progress, or stops the worker if the run is ending.

        Ctrl-C reaches only the main thread, so the others learn of it here and roll back.
        """
        if self._stopping.is_set():
            raise KeyboardInterrupt
        self._loader.progress(progress)

    def _load(self, tables: Sequence[str]) -> list[TableResult]:
        """Loads a group of tables on an idle connection. Of several, it leaves out those with much to load."""
        worker = self._idle.get()
        try:
            return _load_together(worker, [t for t in tables if len(tables) == 1 or _has_little_to_load(worker, t)])
        finally:
            self._idle.put(worker)

    def __call__(self, tables: Sequence[str]) -> list[TableResult]:
        order = self._order(tables)
        running: dict[Future[list[TableResult]], Sequence[str]] = {}
        results: list[TableResult] = []
        left_out: list[str] = []
        while order.is_active():
            groups = [*_groups(left_out, 1), *self._grouped(order.get_ready())]
            running |= {self._pool.submit(self._load, group): group for group in groups}
            left_out = []
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                loaded = [result.table for result in future.result()]
                results += future.result()
                left_out += [table for table in running.pop(future) if table not in loaded]
                order.done(*loaded)
        return results

    def _grouped(self, ready: Sequence[str]) -> list[Sequence[str]]:
        """Splits the ready tables into groups that share a commit, with the same number of groups for each thread."""
        sharing = {table: _may_share_a_commit(self._loader, table) for table in ready}
        together, threads = [table for table in ready if sharing[table]], len(self._warehouses)
        groups = threads * ceil(len(together) / (threads * SHARING_TABLES))
        alone = _groups([table for table in ready if not sharing[table]], 1)
        return alone + (_groups(together, ceil(len(together) / groups)) if together else [])

    def _order(self, tables: Sequence[str]) -> TopologicalSorter[str]:
        """Works out which tables must finish before each one starts.

        Tables that may write the same table keep their load order, so that keys do not depend on timing.
        """
        catalog, lineage, chosen = self._loader.catalog, self._loader.lineage, set(tables)
        order: TopologicalSorter[str] = TopologicalSorter()
        last_user: dict[str, str] = {}
        for name in tables:
            before = {*lineage.needs(name), *catalog.earlier_stages(name), *map(last_user.get, lineage.locks(name))}
            before.update(catalog.checked_against(name))
            order.add(name, *(other for other in before if other in chosen))
            last_user.update(dict.fromkeys(lineage.locks(name), name))
        order.prepare()
        return order
