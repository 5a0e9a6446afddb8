"""What the rest of the product asks of the repository."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Self

from sqlalchemy import select

from metaflow_dagster.metadata.catalog import Catalog, FoundTable
from metaflow_dagster.metadata.seeds import Seeds
from metaflow_dagster.metadata.settings import Settings
from metaflow_dagster.metadata.specs import ConnectionSpec, TableSpec
from metaflow_dagster.repository import sources, vault, views
from metaflow_dagster.repository.database import Database
from metaflow_dagster.repository.seed_rows import snapshot_of_seeds
from metaflow_dagster.repository.snapshot import Snapshot, hash_of
from metaflow_dagster.repository.sources import SeenSchema, Source


class Repository:
    """Each `record_` call is one transaction, and adds rows only for what changed."""

    def __init__(self, settings: Settings) -> None:
        self._database = Database(settings)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._database.close()

    def record_seeds(self, seeds: Seeds, catalog: Catalog) -> None:
        self._write(snapshot_of_seeds(seeds, catalog))

    def record_sources(self, connection: ConnectionSpec, held: Iterable[Source], complete: bool = True) -> int:
        """Records what a connection holds, and counts the sources that are new or changed."""
        snapshot = Snapshot(f"harvest of {connection.name}", complete)
        keys = {sources.add_source(snapshot, connection, source) for source in held}
        return len(keys & self._write(snapshot))

    def record_schemas(self, schemas: Iterable[SeenSchema]) -> None:
        snapshot = Snapshot("ledger", complete=False)
        for seen in schemas:
            sources.add_schema(snapshot, seen)
        self._write(snapshot)

    def record_found(self, wildcard: TableSpec, found: Iterable[FoundTable]) -> None:
        """Adds to what the wildcard has found. A name replaces one that differs from it only in case."""
        snapshot = Snapshot(_search(wildcard), complete=False)
        key = snapshot.identify(vault.HUB_DATASET, role="wildcard", name=wildcard.name)
        alike: dict[str, list[FoundTable]] = defaultdict(list)
        for table in found:
            alike[table.name.casefold()].append(table)
        for name, tables in alike.items():
            exact = [{"name": table.name, "primary_key": table.primary_key} for table in tables]
            snapshot.describe(vault.SAT_FOUND, key, (_search(wildcard), name), name=tables[0].name, found=exact)
        self._write(snapshot)

    def forget_found(self, wildcard: TableSpec, name: str) -> None:
        """Takes a table out of what the wildcard has found, until it finds it again."""
        snapshot = Snapshot(_search(wildcard), complete=False)
        key = snapshot.identify(vault.HUB_DATASET, role="wildcard", name=wildcard.name)
        snapshot.describe(vault.SAT_FOUND, key, (_search(wildcard), name.casefold()), name=name, found=[])
        self._write(snapshot)

    def found(self, wildcards: Sequence[TableSpec]) -> Mapping[str, Sequence[FoundTable]]:
        """By wildcard name, every table that it has ever found in the place where it now looks."""
        rows = views.current(vault.SAT_FOUND)
        by_search: dict[str, list[FoundTable]] = defaultdict(list)
        with self._database.reading() as connection:
            for search, tables in connection.execute(select(rows.c.record_source, rows.c.found)) if connection else ():
                by_search[search].extend(FoundTable(table["name"], tuple(table["primary_key"])) for table in tables)
        return {w.name: sorted(by_search[_search(w)], key=lambda table: table.name) for w in wildcards}

    def history(self) -> list[SeenSchema]:
        """Every schema that a load or a harvest has seen, oldest first."""
        with self._database.reading() as connection:
            rows = connection.execute(views.schema_history().order_by("version", "name")).all() if connection else []
        seen = (
            SeenSchema(
                row.name,
                row.delivery,
                row.seen_at or row.load_time,
                sources.restored(row.source_columns),
                tuple(row.drift or ()),
                bool(row.held),
            )
            for row in rows
        )
        return sorted(seen, key=lambda schema: schema.at)

    def _write(self, snapshot: Snapshot) -> set[str]:
        with self._database.writing() as connection:
            return snapshot.write(connection)


def _search(wildcard: TableSpec) -> str:
    """Names a wildcard with the place where it looks, so that one pointed elsewhere starts afresh."""
    assert wildcard.dataset is not None
    place = hash_of(wildcard.dataset.connection.name, wildcard.dataset.path, dict(wildcard.parameters))
    return f"search {place[:16]} by {wildcard.name}"
