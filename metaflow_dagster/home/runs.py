"""Opens the warehouse for a command, and carries out `run`, `plan` and `accept`, with the hooks around a run."""

import logging
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from metaflow_dagster.errors import MetaflowError, Refused, Unavailable, UsageError, suggestion
from metaflow_dagster.frames.work_folder import working_in
from metaflow_dagster.home.hooks import Hooks
from metaflow_dagster.ledger.records import now
from metaflow_dagster.loading.batches import batch_runner, run_batches
from metaflow_dagster.loading.loader import Loader, RunOptions
from metaflow_dagster.loading.publishing import with_copies_published
from metaflow_dagster.loading.results import OnProgress, Progress, RunResult, TableResult
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.path_patterns import PathPattern
from metaflow_dagster.metadata.placeholders import placeholder_names
from metaflow_dagster.metadata.python_sources import may_take_argument
from metaflow_dagster.metadata.settings import Settings
from metaflow_dagster.repairs.skip import find_held, held_delivery
from metaflow_dagster.sources.connections import Connections
from metaflow_dagster.tables.assessment import assess
from metaflow_dagster.warehouse import open_warehouse
from metaflow_dagster.warehouse.base import Warehouse


def _log_waits(progress: Progress) -> None:
    """The default progress callback: logs each wait as a warning, which goes to stderr if logging is not set up."""
    if progress.kind == "waiting":
        logging.getLogger("metaflow_dagster").warning(progress.text)


@contextmanager
def open_warehouse_or_empty(settings: Settings, progress: OnProgress | None, create: bool) -> Iterator[Warehouse]:
    """Opens the warehouse. Without `create`, a missing DuckDB file is replaced by an empty temporary one."""

    def waiting(text: str) -> None:
        (progress or _log_waits)(Progress("waiting", "", text))

    with ExitStack() as stack:
        warehouse = open_warehouse(settings, waiting, create)
        if warehouse is None:
            from metaflow_dagster.warehouse.duck.warehouse import open_scratch_duckdb

            warehouse = open_scratch_duckdb(settings, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        yield stack.enter_context(closing(warehouse))


def run_options(params: Mapping[str, str], progress: OnProgress | None, **others: Any) -> RunOptions:
    return RunOptions(params, progress or _log_waits, **others)


@contextmanager
def open_loader(catalog: Catalog, options: RunOptions, create: bool = True) -> Iterator[Loader]:
    """Opens the warehouse for one command. Without `create`, a DuckDB file that is not there is not made."""
    _check_parameters(catalog, options.parameters)
    with (
        open_warehouse_or_empty(catalog.settings, options.progress, create) as warehouse,
        working_in(catalog.settings.home) if create or options.one_transaction else nullcontext(),
        Connections(options.parameters) as connections,
    ):
        yield Loader(catalog, warehouse, connections, options)


def _check_parameters(catalog: Catalog, params: Mapping[str, str]) -> None:
    """Raises `UsageError` for a `--param` that no dataset uses."""
    known: set[str] = set()
    of_tables = (dataset for table in catalog.tables.values() for dataset in table.datasets)  # with their own queries
    for dataset in (*catalog.datasets.values(), *of_tables) if params else ():
        known |= {*PathPattern(dataset.path).parameters} if dataset.holds_files else placeholder_names(dataset.path)
        known |= placeholder_names(dataset.query or "")
        known |= {name for name in params if dataset.kind == "python" and may_take_argument(dataset, name)}
    for name in sorted(set(params) - known):
        raise UsageError(f"No dataset has the parameter '{name}'.{suggestion(name, known)}")


def run(
    catalog: Catalog,
    tables: Sequence[str],
    params: Mapping[str, str],
    progress: OnProgress | None,
    read_databases: bool = True,
    run_id: str = "",
) -> RunResult:
    """Loads what is pending for these tables, and then updates their published copies."""
    read_after = now() if read_databases else None
    with open_loader(catalog, run_options(params, progress, read_databases_after=read_after, run_id=run_id)) as loader:
        with batch_runner(loader, tables) as batch:
            result = run_batches(loader, tables, batch)
        return with_copies_published(loader, result)


def plan(catalog: Catalog, tables: Sequence[str], params: Mapping[str, str], progress: OnProgress | None) -> RunResult:
    """Does a run in one transaction, and rolls it back. The result also lists the changes in the seeds."""
    with (
        open_loader(
            catalog, run_options(params, progress, read_databases_after=now(), one_transaction=True), create=False
        ) as loader,
        loader.locked(tables),
        loader.ledger.transaction(commit=False),
    ):
        loader.ledger.create()
        changes = {name: tuple(assess(loader.definitions, name).changes) for name in tables}
        result = run_batches(loader, tables, lambda names: [loader.step(catalog.table(name)) for name in names])
    return replace(result, tables=tuple(replace(table, changes=changes[table.table]) for table in result.tables))


def accept(catalog: Catalog, table: str, params: Mapping[str, str], progress: OnProgress | None) -> RunResult:
    """Loads the table's held delivery past its guard. Raises `Refused` if no guard holds it."""
    spec = catalog.table(table)
    accepting = run_options(params, progress, read_databases_after=now(), accepting=spec.name)
    with open_loader(catalog, accepting) as loader:
        with loader.locked([spec.name]):
            hold = held_delivery(loader, spec)
            if hold.guard is None:
                raise Refused(f"The hold on {spec.name} cannot be accepted.\n{hold.reason}")
            if not loader.holds.gone(spec):
                find_held(loader, spec, hold)
            result = loader.step(spec)
        if result.ok and not result.loads:
            raise Refused(
                f"Other tables must catch up before {spec.name} can take {hold.delivery}. Use `mfd run` first."
            )
        return with_copies_published(loader, RunResult((result,), 1, sum(load.seconds for load in result.loads)))


def with_hooks(settings: Settings, tables: Sequence[str], load: Callable[[], RunResult]) -> RunResult:
    """Calls `load`, with the hooks before and after it."""
    hooks = Hooks(settings)
    with calling_failure_hooks(hooks):
        hooks.before(tables)
        result = load()
    return call_closing_hooks(hooks, result)


def call_closing_hooks(hooks: Hooks, result: RunResult) -> RunResult:
    """Gives the result, with one more failure if a hook has failed."""
    try:
        hooks.after(result)
    except Unavailable as error:
        return with_failures(result, {"[hooks]": str(error)})
    return result


@contextmanager
def calling_failure_hooks(hooks: Hooks) -> Iterator[None]:
    """Calls the failure hooks if the block raises, and then raises that error again.

    The hooks get only the type of an unexpected error, since its message may hold a secret.
    """
    try:
        yield
    except BaseException as error:
        try:
            hooks.failed(str(error) if isinstance(error, MetaflowError) else type(error).__name__)
        except Unavailable as also:
            error.add_note(str(also))
        raise


def with_failures(result: RunResult, failures: Mapping[str, str]) -> RunResult:
    """Adds failures that belong to no table, such as a wildcard's or a hook's, to the result."""
    extra = tuple(TableResult(name, failure=reason) for name, reason in failures.items())
    return replace(result, tables=result.tables + extra)


def failures_of_selected(failures: Mapping[str, str], tables: Sequence[str], select: Sequence[str]) -> dict[str, str]:
    """Keeps the failures of those wildcards whose tables this run was asked to load."""
    schemas = {f"{name.partition('.')[0]}.*".casefold() for name in tables}
    return {name: reason for name, reason in failures.items() if not select or name.casefold() in schemas}
