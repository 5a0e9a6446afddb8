"""Finds the staged deliveries that come too late for the tables that they feed."""

from dataclasses import replace
from datetime import datetime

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
    lasting = {name: date for name, date in had.items() if _keeps_history(catalog.table(name), catalog)}
    return [_checked(spec, delivery, had if delivery.outdated else lasting) for delivery in deliveries]


def _keeps_history(spec: TableSpec, catalog: Catalog) -> bool:
    dated = spec.target is not None and PathPattern(spec.target.path).dated
    return (dated or spec.load != "replace") and replays(spec, catalog)


def _checked(spec: TableSpec, delivery: Delivery, had: dict[str, datetime]) -> Delivery:
    ahead = [name for name, date in had.items() if delivery.date and delivery.date < date]
    if not ahead:
        return delivery
    message = (
        f"{delivery.name} is older than a delivery that {ahead[0]} has had, of {had[ahead[0]]:%Y-%m-%d}. "
        f"Work it in with `mfd reload {spec.name} --from {delivery.date:%Y-%m-%d}`, or `mfd skip {spec.name}`."
    )
    return replace(delivery, late=True, obstacle=Held(message))
