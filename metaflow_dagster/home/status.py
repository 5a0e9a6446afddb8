"""What is loaded, pending, held or stale, why, and the command that fixes it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from metaflow_dagster.errors import Held, StillChanging, Unavailable, command
from metaflow_dagster.frames.names import value_field
from metaflow_dagster.home.rejects import quarantining
from metaflow_dagster.home.results import TableStatus
from metaflow_dagster.ledger.records import HoldRecord, Load
from metaflow_dagster.loading.holds import gone_reason, is_stale
from metaflow_dagster.loading.load import writer_for
from metaflow_dagster.loading.loader import Loader
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.sources.base import Delivery
from metaflow_dagster.sources.staging import Staging
from metaflow_dagster.tables.layout import design_is_current, mapping_fingerprint, refuse_if_lost


def table_status(loader: Loader, spec: TableSpec) -> TableStatus:
    status, name = _as_last_loaded(loader, spec), spec.name
    if not spec.active:
        return replace(status, state="inactive")
    try:
        refuse_if_lost(spec, loader.ledger)
    except Held as error:
        return replace(status, state="held", reason=str(error), remedy=command("reload", name), rows=None)
    try:
        pending = loader.sources.pending(spec)
        return _Diagnosis(loader, spec, pending, replace(status, pending=len(pending))).first_trouble()
    except (Held, Unavailable, StillChanging) as error:
        state: Literal["held", "failed"] = "held" if isinstance(error, Held) else "failed"
        return replace(status, state=state, reason=str(error), remedy=command("run", name))


def _as_last_loaded(loader: Loader, spec: TableSpec) -> TableStatus:
    history, hold = loader.ledger.history(spec.name), loader.holds.standing(spec.name)
    quarantined = sum(load.counts.rejected for load in quarantining(loader.ledger, spec))
    shown = hold.shown() if hold and not hold.failed else None
    status = TableStatus(spec.name, "empty", rows=history.rows, quarantined=quarantined, hold=shown)
    if not (last := history.last):
        return status
    return replace(
        status, state="loaded", last_delivery=last.delivery, last_loaded_at=last.loaded_at, last_counts=last.counts
    )


@dataclass(frozen=True)
class _Diagnosis:
    loader: Loader
    spec: TableSpec
    pending: list[Delivery]
    status: TableStatus

    def first_trouble(self) -> TableStatus:
        return self._held() or self._waiting() or self._stale() or self._to_reload() or self._behind() or self.status

    def _command(self, verb: str) -> str:
        return command(verb, self.spec.name)

    def _held(self) -> TableStatus | None:
        if gone := self.loader.holds.gone(self.spec):
            return replace(self.status, state="held", reason=gone_reason(self.spec, gone), remedy=self._command("skip"))
        if not (hold := self.loader.holds.standing(self.spec.name)):
            return None
        return replace(
            self.status, state="failed" if hold.failed else "held", reason=hold.reason, remedy=self._way_out(hold)
        )

    def _way_out(self, hold: HoldRecord) -> str:
        """`run` is for after the file or the metadata has been mended."""
        if late := next((d for d in self.pending if d.name == hold.delivery and d.outdated and d.obstacle), None):
            return f"{self._command('reload')} --from {late.date:%Y-%m-%d}"
        return self._command("accept" if hold.guard else "run")

    def _waiting(self) -> TableStatus | None:
        blocker = self.loader.holds.blocker(self.spec)
        if not (blocker and (self.pending or self.loader.catalog.sources(self.spec.name))):
            return None
        return replace(
            self.status, state="waiting", reason=f"It waits for {blocker}.", remedy=command("status", blocker)
        )

    def _stale(self) -> TableStatus | None:
        if not is_stale(self.spec, self.loader.ledger):
            return None
        advice = "One is pending." if self.pending else "None is pending, so see to its source first."
        reason = f"It has had no delivery within its max_age of {self.spec.max_age}. {advice}"
        return replace(self.status, state="stale", reason=reason, remedy=command("run", f"+{self.spec.name}"))

    def _to_reload(self) -> TableStatus | None:
        if count := self._loaded_otherwise():
            reason = f"{count:,} of its loads {'was' if count == 1 else 'were'} made under another mapping."
        elif any(map(self._was_typed_otherwise, quarantining(self.loader.ledger, self.spec))):
            reason = "Rows went to quarantine when a column had another type, and may fit now."
        else:
            return None
        return replace(self.status, state="needs reload", reason=reason, remedy=self._command("reload"))

    def _loaded_otherwise(self) -> int:
        """Loads before the last reload do not count: it went back as far as it was asked to, or could."""
        history, mapping = self.loader.ledger.history(self.spec.name), mapping_fingerprint(self.spec)
        loads = writer_for(self.spec).loads_in_effect(history)
        return sum(load.mapping != mapping for load in loads if load.id >= self._last_reload)

    @cached_property
    def _last_reload(self) -> int:
        records = reversed(self.loader.ledger.history(self.spec.name).records)
        return next((load.id for load in records if load.again), 0)

    def _was_typed_otherwise(self, load: Load) -> bool:
        then = load.layout["types"] if load.layout and load.id >= self._last_reload else {}
        return any(then.get(value_field(c.name), str(c.type)) != str(c.type) for c in self.spec.columns if c.type)

    def _behind(self) -> TableStatus | None:
        if count := len(self.pending):
            reason = f"{count:,} {'delivery waits' if count == 1 else 'deliveries wait'}."
            due, first = Staging(self.loader.sources, self.loader.lineage).due(self.spec, self.pending)
            if first and not due:
                return self._queued(reason, first)
        elif not design_is_current(self.spec, self.loader.catalog, self.loader.ledger):
            reason = "Its columns have changed in the seeds."
        else:
            return None
        return replace(self.status, state="pending", reason=reason, remedy="mfd run")

    def _queued(self, reason: str, first: str) -> TableStatus:
        catalog, ledger = self.loader.catalog, self.loader.ledger
        reason += f" {first} has to move on first."
        if unfed := [name for name in catalog.sources(first) if not ledger.history(name).last]:
            reason += f" It needs a first delivery for {', '.join(unfed)}."
        return replace(self.status, state="pending", reason=reason, remedy="mfd run", pending_until=first)
