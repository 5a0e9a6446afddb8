"""Chooses the tables of the sensor's next run."""

from dataclasses import dataclass
from datetime import datetime

from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.relatives import followers, reach
from metaflow_dagster.orchestration import runs
from metaflow_dagster.orchestration.jobs import reads_database
from metaflow_dagster.orchestration.sensing.changes import Changes
from metaflow_dagster.orchestration.sensing.cursor import Cursor


@dataclass(frozen=True)
class Choice:
    tables: list[str]
    read_after: datetime | None


def choose(catalog: Catalog, changes: Changes, cursor: Cursor, now: float) -> Choice:
    """Also notes in the cursor that these tables have been asked for."""
    retry = cursor.retry if now >= cursor.retry_at else set()
    aged = {name for name, at in cursor.stale_at.items() if at <= now}
    databases = {name for name in changes.settled if reads_database(catalog.tables[name])}
    mended = databases & cursor.held  # the others wait for the schedule
    causes = (set(changes.settled) - databases | mended | cursor.due | retry | aged) - changes.unready
    chosen = set(reach(causes, lambda name: _affected(name, catalog, cursor) - changes.unready))
    tables = [table.name for table in catalog.select(()) if table.name in chosen]
    read_after = runs.now() if mended else cursor.read_after if retry & chosen else None
    _note_request(set(tables), changes, cursor, now)
    return Choice(tables, read_after)


def _affected(name: str, catalog: Catalog, cursor: Cursor) -> set[str]:
    """Its dependents, and the tables beside it that were waiting. A held table runs only if its own input changes."""
    beside = {*catalog.upstream(name), *catalog.children(name)}
    return {*catalog.dependents(name), *followers(catalog, name), *(beside & cursor.waiting - cursor.held)}


def _note_request(tables: set[str], changes: Changes, cursor: Cursor, now: float) -> None:
    cursor.seen.update(changes.settled)
    for name in changes.settled:
        del cursor.changing[name]
    for name in tables:
        cursor.stale_at.pop(name, None)
    cursor.due -= tables
    cursor.retry -= tables
    if tables:
        cursor.requested |= tables
        cursor.requested_at = now
