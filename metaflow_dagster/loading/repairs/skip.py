"""Passes over a held delivery until it changes."""

from metaflow_dagster.errors import Refused, UsageError
from metaflow_dagster.loading.deliveries.delivery import Delivery
from metaflow_dagster.loading.ledger.records import HoldRecord
from metaflow_dagster.loading.loader import Loader
from metaflow_dagster.loading.tables.work import Work
from metaflow_dagster.metadata.specs import TableSpec


def held_delivery(loader: Loader, spec: TableSpec) -> HoldRecord:
    hold = loader.ledger.hold(spec.name)
    if hold is None or (hold.failed and not loader.holds.gone(spec)):
        raise UsageError(f"{spec.name} has no held delivery. `mfd status` shows what is held.")
    return hold


def skip(loader: Loader, spec: TableSpec) -> str:
    """Gives the delivery's name. The caller holds the locks."""
    hold = held_delivery(loader, spec)
    with loader.ledger.transaction():
        if not loader.holds.gone(spec):
            loader.pass_over(Work(loader.catalog, loader.ledger, spec.name), spec, _find(loader, spec, hold), "skipped")
        loader.ledger.release(spec.name)
    return hold.delivery


def _find(loader: Loader, spec: TableSpec, hold: HoldRecord) -> Delivery:
    if hold.delivery == spec.name:
        raise Refused(f"{spec.name} itself is held, and not one delivery, so there is nothing to skip.\n{hold.reason}")
    if spec.dataset and not spec.dataset.holds_files and not loader.catalog.sources(spec.name):
        return Delivery(hold.delivery)
    for delivery in loader.pending.of(spec):
        if delivery.name == hold.delivery and all(hold.files.get(f.path) == f.signature for f in delivery.files):
            return delivery
    raise Refused(f"{hold.delivery} has changed since it was held. Try it again first: `mfd run {spec.name}`.")
