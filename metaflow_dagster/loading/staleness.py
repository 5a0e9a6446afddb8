"""Whether a table has gone without a delivery for longer than its `max_age`."""

from metaflow_dagster.loading.ledger.ledger import Ledger
from metaflow_dagster.loading.ledger.records import now
from metaflow_dagster.metadata.specs import TableSpec


def is_stale(spec: TableSpec, ledger: Ledger) -> bool:
    """A reload does not count as a delivery, nor does one that was skipped or undone."""
    if spec.max_age is None:
        return False
    newest_first = reversed(ledger.history(spec.name).settled)
    last = next((load for load in newest_first if load.outcome == "loaded" and not load.again), None)
    return last is None or now() - last.loaded_at > spec.max_age
