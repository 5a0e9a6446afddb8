"""Refuses a reload whose input is no longer there."""

from metaflow_dagster.datasets.stores.base import SourceFile
from metaflow_dagster.errors import Refused
from metaflow_dagster.loading.ledger.records import Load
from metaflow_dagster.loading.loader import Loader
from metaflow_dagster.metadata.specs import TableSpec


def require_input(loader: Loader, spec: TableSpec, loads: list[Load]) -> None:
    if spec.dataset and loads and not spec.dataset.connection.active:
        connection = spec.dataset.connection.name
        raise Refused(f"Reloading {spec.name} needs the connection '{connection}'. Make it active in settings.toml.")
    if spec.watermark:
        _require_window(loader, spec, loads)
    elif spec.load != "consolidate" and any(load.files for load in loads):
        _require_files(loader, spec, loads)


def _require_window(loader: Loader, spec: TableSpec, loads: list[Load]) -> None:
    history, again = loader.ledger.history(spec.name), {load.id for load in loads}
    kept = [load for load in history.standing if load.id not in again]
    if spec.load == "append" and kept and kept[-1].id < history.undo_floor:
        raise Refused(f"The watermark of {spec.name} rewinds ten loads, or to the start: leave out --from.")


def _require_files(loader: Loader, spec: TableSpec, loads: list[Load]) -> None:
    """Newest first, so that a refusal names the time after which a reload would work."""
    files = {file.path: file for file in loader.sources.files(spec)}
    continued: set[str] = set()  # files that a later load found to have only grown
    for load in sorted(loads, key=lambda load: load.at, reverse=True):
        for path in load.files:
            if path not in files:
                raise _gone(spec, load, f"{path}, which is gone")
            if path not in continued and not _serves(loader, spec, load, files[path]):
                raise _gone(spec, load, f"{path} as it was then, and it has changed since")
            (continued.add if load.extends else continued.discard)(path)


def _serves(loader: Loader, spec: TableSpec, load: Load, file: SourceFile) -> bool:
    """A dated file may have been corrected, unless that correction was skipped or undone."""
    content, last = loader.sources.digest(spec, file), loader.ledger.history(spec.name).by_path[file.path]
    return content == load.files[file.path][0] or (load.dated and content != last.files[file.path][0])


def _gone(spec: TableSpec, load: Load, what: str) -> Refused:
    return Refused(
        f"Reloading {spec.name} needs {what}. Put it back, or start after it: it is of "
        f"{load.at:%Y-%m-%d %H:%M:%S}, so give --from a later time. Nothing was changed."
    )
