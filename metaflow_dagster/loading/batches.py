"""Passes over the tables until nothing more can be loaded, independent tables at once."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from graphlib import TopologicalSorter
from queue import SimpleQueue
from threading import Event

from metaflow_dagster.loading.loader import Loader
from metaflow_dagster.loading.results import Progress, RunResult, TableResult
from metaflow_dagster.metadata.relatives import followers, reach

Batch = Callable[[Sequence[str]], list[TableResult]]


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
    threads = min(loader.catalog.settings.parallel, len(tables))
    if threads < 2 or any(map(loader.definitions.former_name, loader.catalog.tables)):  # a renaming touches them all
        yield lambda names: [loader.load(name) for name in names]
        return
    loader.ledger.create()
    written = {
        name for table in tables for name in loader.lineage.locks(table) if not loader.catalog.table(name).target
    }
    loader.ledger.warehouse.prepare(sorted({name.partition(".")[0] for name in written}))
    with ExitStack() as stack:
        yield _Parallel(loader, threads, stack)


class _Parallel:
    def __init__(self, loader: Loader, threads: int, stack: ExitStack) -> None:
        self._loader = loader
        self._idle: SimpleQueue[Loader] = SimpleQueue()
        self._stopping = Event()
        self._warehouses = [stack.enter_context(closing(loader.ledger.warehouse.another())) for _ in range(threads)]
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
        """Ctrl-C reaches only the main thread, so the others learn of it here and roll back."""
        if self._stopping.is_set():
            raise KeyboardInterrupt
        self._loader.progress(progress)

    def _load(self, table: str) -> TableResult:
        worker = self._idle.get()
        try:
            return worker.load(table)
        finally:
            self._idle.put(worker)

    def __call__(self, tables: Sequence[str]) -> list[TableResult]:
        order = self._order(tables)
        running: dict[Future[TableResult], str] = {}
        results = []
        while order.is_active():
            running |= {self._pool.submit(self._load, table): table for table in order.get_ready()}
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                results.append(future.result())
                order.done(running.pop(future))
        return results

    def _order(self, tables: Sequence[str]) -> TopologicalSorter[str]:
        """Tables that may write the same table keep their load order, so that keys do not depend on timing."""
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
