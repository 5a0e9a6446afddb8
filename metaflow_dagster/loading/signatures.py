"""Spares later runs from hashing files that were only touched, or were too young to trust when they were loaded."""

from collections.abc import Iterable

from metaflow_dagster.datasets.stores.base import SourceFile
from metaflow_dagster.loading.deliveries.sources import Sources
from metaflow_dagster.loading.ledger.ledger import Ledger
from metaflow_dagster.metadata.specs import TableSpec


def trust_signatures(ledger: Ledger, sources: Sources, spec: TableSpec, touched: Iterable[SourceFile]) -> None:
    history, amended = ledger.history(spec.name), {}
    for file in touched:
        load, (digest, signature) = history.by_path[file.path], sources.mark(spec, file)
        if signature and digest == load.files[file.path][0]:
            load.files[file.path], amended[load.id] = [digest, signature], load
    if amended:
        ledger.amend(spec.name, list(amended.values()))
