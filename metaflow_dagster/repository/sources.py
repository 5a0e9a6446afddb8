"""What sources were seen to hold, as values and as rows of the vault."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from metaflow_dagster.frames.reading import SourceColumn
from metaflow_dagster.metadata.column_types import parse_type
from metaflow_dagster.metadata.specs import ConnectionSpec
from metaflow_dagster.repository import vault
from metaflow_dagster.repository.seed_rows import link_to_connection
from metaflow_dagster.repository.snapshot import Snapshot


@dataclass(frozen=True)
class Source:
    """A database's table, or one table's files."""

    name: str
    columns: tuple[SourceColumn, ...]
    detail: Mapping[str, object]  # the values for the satellite of its kind
    primary_key: tuple[str, ...] = ()
    references: Mapping[str, str] = field(default_factory=dict)  # a column, and the source that it refers to


@dataclass(frozen=True)
class SeenSchema:
    name: str  # a table of the catalog if a load saw it, or else a source
    delivery: str | None  # None: a harvest saw it
    at: datetime
    columns: tuple[SourceColumn, ...] | None  # None: the source was gone
    drift: tuple[Mapping[str, str], ...] = ()
    held: bool = False


def add_source(snapshot: Snapshot, connection: ConnectionSpec, source: Source) -> str:
    key = snapshot.identify(vault.HUB_DATASET, role="source", name=source.name)
    link_to_connection(snapshot, key, connection.name)
    snapshot.describe(vault.SAT_KINDS[connection.kind], key, **source.detail)
    snapshot.describe(vault.SAT_SCHEMA, key, source_columns=_stored(source.columns))
    for position, column in enumerate(source.columns, 1):
        parent = source.references.get(column.name)
        values = {"name": column.name, "position": position, "type": column.type and str(column.type)}
        keys = {"key_kind": "primary" if column.name in source.primary_key else None}
        snapshot.describe(vault.SAT_COLUMNS, key, position, **values, **keys, options=parent and {"references": parent})
    return key


def add_schema(snapshot: Snapshot, seen: SeenSchema) -> None:
    key = snapshot.identify(vault.HUB_DATASET, role="table", name=seen.name)
    values = {"delivery": seen.delivery, "seen_at": seen.at, "held": seen.held, "drift": list(map(dict, seen.drift))}
    item = (seen.at, seen.delivery, seen.held)
    snapshot.describe(vault.SAT_SCHEMA, key, item, source_columns=_stored(seen.columns or ()), **values)


def _stored(columns: Sequence[SourceColumn]) -> list[dict[str, str | None]]:
    return [{"name": c.name, "type": str(c.type) if c.type else None, "origin": c.origin} for c in columns]


def restored(columns: Sequence[Mapping[str, str]] | None) -> tuple[SourceColumn, ...] | None:
    if columns is None:
        return None
    return tuple(
        SourceColumn(c["name"], parse_type(c["type"]) if c["type"] else None, c["origin"])  # type: ignore[arg-type]
        for c in columns
    )
