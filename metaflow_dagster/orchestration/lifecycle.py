"""A leading run from start to end: its hooks are called once, and its death is noticed."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import dagster as dg
from filelock import FileLock, Timeout

from metaflow_dagster.errors import MetaflowError
from metaflow_dagster.home import Home
from metaflow_dagster.loading.results import RunResult
from metaflow_dagster.orchestration.runs import Run


@contextmanager
def conducting(run: Run, home: Home, tables: Sequence[str], result: Callable[[], RunResult]) -> Iterator[None]:
    """Calls the hooks around the block, and holds a lock that tells the sensor that this process lives."""
    hooks = home.hooks()
    with _holding(_life(run, home)), ExitStack() as stack:
        run.set_state("conducted")
        stack.callback(run.set_state, "released")
        try:
            hooks.before(tables)
            yield
        except BaseException as error:
            run.set_state("reported")
            with hook_errors_logged():
                hooks.failed(f"Dagster run {run.run.run_id} failed: {_reason(error)}")
            raise
        run.set_state("reported")
        hooks.after(result())


def begin(run: Run, home: Home, tables: Sequence[str]) -> None:
    """Under another project's executor nothing conducts the run: its first step calls `before`."""
    if run.is_led or run.state():
        return
    with _holding(home.path / ".mfd" / "runs" / "begin.lock", remove=False):
        if run.state() is None:
            home.hooks().before(tables)
            run.set_state("begun")


def report(run: Run, home: Home, result: RunResult | None) -> None:
    """Calls the closing hooks of a finished run that could not call them. `result` is None if it died."""
    _remove(_life(run, home))
    if run.is_reported():
        return
    run.set_state("reported")
    with hook_errors_logged():
        if result is None:
            home.hooks().failed(f"Dagster run {run.run.run_id} ended before all its tables had loaded.")
        else:
            home.hooks().after(result)


@contextmanager
def hook_errors_logged() -> Iterator[None]:
    """For a hook whose failure must not hide the one that it reports, nor stop the sensor."""
    try:
        yield
    except MetaflowError as error:
        logging.getLogger("dagster").warning("%s", error)


def fail_if_dead(run: Run, home: Home) -> bool:
    """Dagster shows a run as started for ever if its code server went down with it, or it had none."""
    if not _life(run, home).exists():
        return False
    try:
        with FileLock(_life(run, home), timeout=0):
            if run.state() not in ("conducted", "reported"):
                return False
    except Timeout:
        return False
    run.instance.report_run_failed(run.run, "The process of this run is gone.")
    return True


def fail_later_batches(run: Run) -> None:
    for batch in run.later_batches():
        if not batch.is_finished:
            run.instance.report_run_failed(batch, "The run that started this batch has ended.")


def _life(run: Run, home: Home) -> Path:
    return home.path / ".mfd" / "runs" / f"{run.run.run_id}.lock"


@contextmanager
def _holding(path: Path, remove: bool = True) -> Iterator[None]:
    """A home that cannot be written can still load into a server, so it goes without the lock."""
    with ExitStack() as stack:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            lock = FileLock(path)
            lock.acquire()
            if remove:
                stack.callback(_remove, path)
            stack.callback(lock.release)
        yield


def _remove(path: Path) -> None:
    with suppress(OSError):  # it may be gone, or on Windows open in the sensor
        path.unlink()


def _reason(error: BaseException) -> str:
    """Only our own messages are known to hold no secret."""
    return str(error) if isinstance(error, MetaflowError | dg.Failure) else type(error).__name__
