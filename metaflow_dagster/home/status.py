"""What is loaded, pending, held or stale, why, and the command that fixes it."""

from dataclasses import replace
from typing import Any

from metaflow_dagster.errors import Held, StillChanging, Unavailable
from metaflow_dagster.home.results import TableStatus
from metaflow_dagster.loading.fingerprint import mapping_fingerprint
from metaflow_dagster.loading.loader import Loader, is_stale
from metaflow_dagster.loading.tables.work import refuse_if_lost
from metaflow_dagster.metadata.specs import TableSpec

_State = tuple[Any, str, str]  # state, reason, remedy


def table_status(loader: Loader, spec: TableSpec) -> TableStatus:
    history, hold = loader.ledger.history(spec.name), loader.ledger.hold(spec.name)
    last = history.last
    status = TableStatus(
        spec.name,
        "loaded" if last else "empty",
        rows=history.rows,
        last_delivery=last and last.delivery,
        last_loaded_at=last and last.loaded_at,
        last_counts=last and last.counts,
        quarantined=sum(load.counts.rejected for load in history.standing),
        hold=hold.shown() if hold and not hold.failed else None,
    )
    if not spec.active:
        return replace(status, state="inactive")
    try:
        refuse_if_lost(spec, loader.ledger)
    except Held as error:
        return replace(status, state="held", reason=str(error), remedy=f"mfd reload {spec.name}", rows=None)
    try:
        pending = len(loader.pending.of(spec))
    except (Held, Unavailable, StillChanging) as error:
        return replace(status, state="failed", reason=str(error), remedy=f"mfd run {spec.name}")
    state = _held(loader, spec, pending) or _behind(loader, spec, pending) or (status.state, "", "")
    return replace(status, state=state[0], reason=state[1], remedy=state[2], pending=pending)


def _held(loader: Loader, spec: TableSpec, pending: int) -> _State | None:
    if hold := loader.ledger.hold(spec.name):
        if gone := loader.holds.gone(spec):
            return "held", f"{gone[0]} was held, and is gone.", f"mfd skip {spec.name}"
        if hold.failed:
            return "failed", hold.reason, f"mfd run {spec.name}"
        return "held", hold.reason, f"mfd {'accept' if hold.guard else 'run'} {spec.name}"
    if (blocker := loader.holds.blocker(spec)) and (pending or loader.catalog.sources(spec.name)):
        return "waiting", f"It waits for {blocker}.", f"mfd status {blocker}"
    return None


def _behind(loader: Loader, spec: TableSpec, pending: int) -> _State | None:
    if is_stale(spec, loader.ledger):
        return "stale", f"It has had no delivery within its max_age of {spec.max_age}.", f"mfd run {spec.name}"
    if count := _loaded_otherwise(loader, spec):
        reason = f"{count:,} of its loads {'was' if count == 1 else 'were'} made under another mapping."
        return "needs reload", reason, f"mfd reload {spec.name}"
    if pending:
        return "pending", f"{pending:,} {'delivery waits' if pending == 1 else 'deliveries wait'}.", "mfd run"
    return None


def _loaded_otherwise(loader: Loader, spec: TableSpec) -> int:
    """Loads before the last reload do not count: it went back as far as it was asked to, or could."""
    history, mapping = loader.ledger.history(spec.name), mapping_fingerprint(spec)
    loads = history.newest_by_scope() if spec.load in ("replace", "consolidate") else history.standing
    reloaded = max((load.id for load in loads if load.again), default=0)
    return sum(load.mapping != mapping for load in loads if load.id >= reloaded)
