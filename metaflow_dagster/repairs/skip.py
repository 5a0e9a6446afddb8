"""Passes over a held delivery until it changes."""

from dataclasses import replace

from metaflow_dagster.errors import Refused, UsageError, command
from metaflow_dagster.ledger.records import HoldRecord
from metaflow_dagster.loading.holds import is_as_held
from metaflow_dagster.loading.loader import Loader
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.sources.base import Delivery


def held_delivery(loader: Loader, spec: TableSpec) -> HoldRecord:
    """Gives the table's hold, and refuses if it has none or only failed."""
    hold = loader.ledger.hold(spec.name)
    if hold is None:
        raise UsageError(f"{spec.name} has no held delivery. `mfd status` shows what is held.")
    if hold.failed and not loader.holds.gone(spec):
        raise Refused(f"{spec.name} failed, and no delivery is at fault. Mend this and run again.\n{hold.reason}")
    return hold


def skip(loader: Loader, spec: TableSpec) -> str:
    """Passes over the table's held delivery, and gives its name. The caller holds the locks."""
    hold = held_delivery(loader, spec)
    if gone := loader.holds.gone(spec):
        loader.holds.let_go(spec, gone)
    else:
        loader.pass_over(spec, find_held(loader, spec, hold), "skipped")
    return ", ".join(gone) or hold.delivery


def find_held(loader: Loader, spec: TableSpec, hold: HoldRecord) -> Delivery:
    """Finds the delivery that the operator was shown, and refuses one that has taken its place."""
    if hold.delivery == spec.name:
        raise Refused(f"{spec.name} itself is held, and not one of its deliveries.\n{hold.reason}")
    source = next((part for part in loader.sources.of(spec).parts if part.spec.source_name == hold.source), None)
    if source and (unread := source.held_delivery(hold.delivery)):
        return replace(unread, source=hold.source)
    if (dataset := spec.for_source(hold.source).dataset) and not dataset.connection.active:
        raise Refused(f"The connection '{dataset.connection.name}' is not active. Set it so in settings.toml.")
    for delivery in loader.sources.pending(spec):
        if is_as_held(delivery, hold):
            return delivery
    raise Refused(f"{hold.delivery} has changed since it was held. Try it again first: `{command('run', spec.name)}`.")
