"""Asks each source whether its tables with changes=log have news. It uses no slot, so it never waits for a load."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from metaflow_dagster.errors import MetaflowError
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.orchestration.slow_sources import Background, Unanswered
from metaflow_dagster.sources.connections import Connections

_PATIENCE = 3  # seconds. A later answer serves the next tick.


def log_activities(catalog: Catalog, background: Background) -> dict[str, str]:
    """Gives by table a text that changes when it has changes to load. Those whose source is slow are left out."""
    by_connection: dict[str, list[TableSpec]] = defaultdict(list)
    for table in catalog.select(()):
        if table.changes and table.dataset:
            by_connection[table.dataset.connection.name].append(table)
    work = {("log", name): partial(_ask, tables) for name, tables in by_connection.items()}
    for name, ask in work.items():
        background.start(name, ask)
    activities: dict[str, str] = {}
    for name, ask in work.items():
        with suppress(Unanswered):
            activities |= background.result(name, ask, _PATIENCE)
    return activities


def _ask(tables: Sequence[TableSpec]) -> dict[str, str]:
    """A failure is news too, once: the run that follows records it, and calls the hook."""
    from metaflow_dagster.sources.log import log_activity

    activities = {}
    with Connections({}) as connections:
        for table in tables:
            try:
                activities[table.name] = log_activity(table, connections)
            except MetaflowError:
                activities[table.name] = "failed"
    return activities
