"""`mfd history`: how the sources' columns changed over time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any

from metaflow_dagster.conform.drift import Drift, find_drift
from metaflow_dagster.frames.reading import SourceColumn
from metaflow_dagster.home.harvest import open_repository, record_metadata
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.seeds import Seeds

if TYPE_CHECKING:
    from metaflow_dagster.ledger.records import NotedSchema
    from metaflow_dagster.repository.rows import SeenSchema

_HARVEST = "(harvest)"


@dataclass(frozen=True)
class SchemaEvent:
    """The columns that a source had at one time, and how they differ from those before."""

    table: str  # the table that loaded it; or, if a harvest saw it, the source as `connection:path`
    delivery: str
    at: datetime
    columns: tuple[SourceColumn, ...]  # none: the source was gone
    drift: tuple[Drift, ...] = ()
    held: bool = False


def history(seeds: Seeds, noted: Sequence["NotedSchema"], table: str | None = None) -> tuple[SchemaEvent, ...]:
    """Lists the schemas seen, oldest first.

    `table` may also be a harvested source, or a table no longer in the seeds.
    """
    with open_repository(seeds) as repository:
        catalog = record_metadata(repository, seeds, noted)
        events = tuple(_events(repository.history()))
    if table is None:
        return events
    names = _names(catalog, table, {event.table.casefold() for event in events})
    return tuple(event for event in events if event.table.casefold() in names)


def _names(catalog: Catalog, table: str, remembered: set[str]) -> set[str]:
    """Returns the lower-case names under which a table's schemas are recorded: its own, and those of its sources."""
    from metaflow_dagster.home.surveys import source_name

    if table.casefold() in remembered - {name.casefold() for name in catalog.tables}:
        return {table.casefold()}
    spec = catalog.table(table)
    return {spec.name.casefold(), *(source_name(dataset, spec.parameters).casefold() for dataset in spec.datasets)}


def _events(schemas: Sequence["SeenSchema"]) -> Iterator[SchemaEvent]:
    """Adds the drift to each schema.

    A load's is in the ledger; a harvest's is found by comparing with the one before.
    """
    harvested: dict[str, tuple[SourceColumn, ...]] = {}
    for seen in schemas:
        noted: Sequence[Any] = seen.drift
        drift = tuple(Drift(**change) for change in noted)
        if seen.delivery is None and seen.columns is not None:
            drift = find_drift(harvested.get(seen.name, ()), seen.columns)
            harvested[seen.name] = seen.columns
        yield SchemaEvent(seen.name, seen.delivery or _HARVEST, seen.at, seen.columns or (), drift, seen.held)
