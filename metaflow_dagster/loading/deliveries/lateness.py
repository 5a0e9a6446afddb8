"""Finds the staged deliveries that come too late for the tables that they feed."""

from dataclasses import replace
from datetime import datetime
from shlex import quote

from metaflow_dagster.errors import Held
from metaflow_dagster.loading.deliveries.delivery import Delivery
from metaflow_dagster.loading.deliveries.lineage import Lineage, reach
from metaflow_dagster.loading.deliveries.upstream import latest_date, replays
from metaflow_dagster.loading.ledger.ledger import Ledger
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.path_patterns import PathPattern
from metaflow_dagster.metadata.specs import TableSpec


def hold_late(spec: TableSpec, deliveries: list[Delivery], catalog: Catalog, ledger: Ledger) -> list[Delivery]:
    """A delivery can be the newest of its own scope, and yet be older than what came from another scope or source."""
    if spec.load != "replace" or not any(delivery.date for delivery in deliveries):
        return deliveries
    fed = reach([spec.name], Lineage(catalog).dependents)[1:]
    had = {name: date for name in fed if (date := latest_date(ledger.history(name).standing))}
    lasting = [name for name in fed if _keeps_history(catalog.table(name), catalog)]
    until = max((had.get(name) or _passed_by(name, catalog, ledger) for name in lasting), default=datetime.min)

    def is_late(delivery: Delivery) -> bool:
        return bool(had or lasting) if delivery.outdated else (delivery.date or until) < until

    return [_held(spec, delivery, (lasting or fed)[0]) if is_late(delivery) else delivery for delivery in deliveries]


def _passed_by(table: str, catalog: Catalog, ledger: Ledger) -> datetime:
    """For a table that could not start yet: the date up to which its sources have replaced what it never had."""
    loads = (ledger.history(name).standing for name in reach([table], catalog.sources)[1:])
    return max(filter(None, (latest_date(each) for each in loads if len(each) > 1)), default=datetime.min)


def _keeps_history(spec: TableSpec, catalog: Catalog) -> bool:
    dated = spec.target is not None and PathPattern(spec.target.path).dated
    return (dated or spec.load != "replace") and replays(spec, catalog)


def _held(spec: TableSpec, delivery: Delivery, dependent: str) -> Delivery:
    message = (
        f"{delivery.name} is older than a delivery that has been staged for {dependent}. "
        f"Work it in with `mfd reload {quote(spec.name)} --from {delivery.date:%Y-%m-%d}`, "
        f"or `mfd skip {quote(spec.name)}`."
    )
    return replace(delivery, late=True, obstacle=Held(message))
