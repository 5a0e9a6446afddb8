"""`mfd status`: whether a table is loaded, pending, held or stale, why, and the command that fixes it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from metaflow_dagster.errors import Held, StillChanging, Unavailable, command
from metaflow_dagster.home.rejects import loads_with_rejects
from metaflow_dagster.home.results import TableStatus
from metaflow_dagster.ledger.copies import Copy
from metaflow_dagster.ledger.records import HoldRecord
from metaflow_dagster.loading.checks import last_results
from metaflow_dagster.loading.holds import gone_reason, is_stale
from metaflow_dagster.loading.loader import Loader
from metaflow_dagster.loading.publishing import current_copy, is_published, is_stored
from metaflow_dagster.metadata.cells import duration_text
from metaflow_dagster.metadata.graph import reach
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.repairs.reload_scope import ReloadScope
from metaflow_dagster.repairs.remedies import Remedy, inactive_obstacle, remedy_for, remedy_for_late_file
from metaflow_dagster.sources.base import Delivery
from metaflow_dagster.sources.misfits import misfits
from metaflow_dagster.sources.repeats import COPY, REWRITE
from metaflow_dagster.sources.staging import Staging, missed_deliveries
from metaflow_dagster.tables.assessment import Assessment, assess
from metaflow_dagster.tables.children import parents_missed
from metaflow_dagster.tables.layout import refuse_if_lost


def table_status(loader: Loader, spec: TableSpec) -> TableStatus:
    """Works out a table's status from the ledger and from what its source has pending."""
    status, name = _as_last_loaded(loader, spec), spec.name
    if not spec.active:
        return replace(status, state="inactive")
    if (former := loader.definitions.former_name(name)) and not loader.ledger.history(name).records:
        return replace(status, state="pending", reason=f"It is to be renamed from {former}.", remedy="mfd run")
    status = replace(status, misfits=misfits(loader.catalog, spec, loader.connections))
    try:
        refuse_if_lost(spec, loader.ledger)
    except Held as error:
        return replace(status, state="held", reason=str(error), remedy=command("reload", name), rows=None)
    try:
        pending = loader.sources.pending(spec)
        return _Diagnosis(loader, spec, pending, replace(status, pending=len(pending))).most_urgent()
    except (Held, Unavailable, StillChanging) as error:
        state: Literal["held", "failed"] = "held" if isinstance(error, Held) else "failed"
        return replace(status, state=state, reason=str(error), remedy=command("run", name))


def _as_last_loaded(loader: Loader, spec: TableSpec) -> TableStatus:
    """Returns the status by the ledger alone: `loaded` or `empty`, with the counts."""
    history, hold = loader.ledger.history(spec.name), loader.holds.standing(spec.name)
    quarantined = sum(load.counts.rejected for load in loads_with_rejects(loader.ledger, spec))
    shown = hold.shown() if hold and not hold.failed else None
    status = TableStatus(spec.name, "empty", rows=history.rows, quarantined=quarantined, hold=shown)
    checks = last_results(loader.ledger, spec.name, loader.catalog.checks(spec.name), held=False)
    status = replace(status, checks=tuple(checks))
    if not (last := history.last):
        return status
    return replace(
        status, state="loaded", last_delivery=last.delivery, last_loaded_at=last.loaded_at, last_counts=last.counts
    )


@dataclass(frozen=True)
class _Diagnosis:
    """Looks for what is wrong with a table. Each check returns a status, or None if it finds nothing."""

    loader: Loader
    spec: TableSpec
    pending: list[Delivery]
    status: TableStatus

    def most_urgent(self) -> TableStatus:
        """Returns the first finding, in order of urgency, or else the status by the ledger."""
        return (
            self._behind_inactive_table()
            or self._breaking_change()
            or self._held()
            or self._waiting()
            or self._publishing_failed()
            or self._stale()
            or self._needs_reload()
            or self._has_pending_work()
            or self._missed_deliveries()
            or self._needs_publishing()
            or self.status
        )

    def _command(self, verb: str) -> str:
        return command(verb, self.spec.name)

    def _held(self) -> TableStatus | None:
        if gone := self.loader.holds.gone(self.spec):
            return replace(self.status, state="held", reason=gone_reason(self.spec, gone), remedy=self._command("skip"))
        if not (hold := self.loader.holds.standing(self.spec.name)):
            return None
        remedy = self._remedy_for_late_file(hold) or Remedy(self._remedy_for_hold(hold))
        return replace(
            self.status,
            state="failed" if hold.failed else "held",
            reason=hold.reason + remedy.cost,
            remedy=remedy.command,
        )

    def _remedy_for_late_file(self, hold: HoldRecord) -> Remedy | None:
        date = next((d.date for d in self.pending if d.name == hold.delivery and d.late), None)
        if not date or self.loader.holds.has_moved(self.spec):
            return None
        first = self._remedy_for_breaking_change(ReloadScope(self.loader, [self.spec.name], None).tables)
        return Remedy(first) if first else remedy_for_late_file(self.loader, self.spec.name, date)

    def _remedy_for_hold(self, hold: HoldRecord) -> str:
        """Chooses the command to name for a hold. `run` is for after the file or the seeds have been fixed."""
        if self.loader.holds.has_moved(self.spec):
            return self._command("run")
        if hold.guard == COPY:  # accepting it doubles the rows
            return self._command("skip")
        if hold.guard == REWRITE:  # likewise, and only the user knows whether to replace them
            return self._command("run")
        return self._command("accept" if hold.guard else "run")

    def _remedy_for_breaking_change(self, tables: Sequence[str]) -> str | None:
        """Gives the remedy for a breaking change in these tables, or in one that they need. It must come first."""
        needed = (name for table in tables for name in (*self.loader.lineage.needs(table), table))
        broken = (each for name in needed if (each := assess(self.loader.definitions, name)).breaking)
        return next((remedy_for(self.loader, each).command for each in broken), None)

    def _waiting(self) -> TableStatus | None:
        blocker, catalog = self.loader.holds.blocker(self.spec), self.loader.catalog
        has_work = self.pending or catalog.sources(self.spec.name) or self._assessment.changes
        return self._waits_for(blocker) if blocker and has_work else None

    @cached_property
    def _copy(self) -> Copy | None:
        """The ledger's record of the table's published copy, if it is to have one."""
        wanted = is_published(self.spec) and is_stored(self.loader, self.spec)
        return current_copy(self.loader, self.spec) if wanted else None

    def _publishing_failed(self) -> TableStatus | None:
        if not (self._copy and self._copy.failure):
            return None
        return replace(self.status, state="failed", reason=self._copy.failure, remedy=self._command("run"))

    def _needs_publishing(self) -> TableStatus | None:
        if not (self._copy and self._copy.is_behind):
            return None
        reason = f"It has yet to be published to {self._copy.place}."
        return replace(self.status, state="pending", reason=reason, remedy="mfd run")

    def _stale(self) -> TableStatus | None:
        if self.spec.max_age is None or not is_stale(self.spec, self.loader.ledger):
            return None
        advice = "One is pending." if self.pending else "None is pending, so see to its source first."
        reason = f"It has had no delivery within its max_age of {duration_text(self.spec.max_age)}. {advice}"
        return replace(self.status, state="stale", reason=reason, remedy=command("run", f"+{self.spec.name}"))

    @cached_property
    def _assessment(self) -> Assessment:
        return assess(self.loader.definitions, self.spec.name)

    def _behind_inactive_table(self) -> TableStatus | None:
        """Finds work that no command can do, since a table that it needs is both inactive and held by an edit."""
        obstacle = inactive_obstacle(self.loader, self.spec)
        if not (obstacle and (self.pending or self._assessment.changes)):
            return None
        name = obstacle.spec.name
        reason = f"It waits for {name}, which is not active. {obstacle.why_held()} Change that back, or make it active."
        return replace(self._waits_for(name), reason=reason)

    def _breaking_change(self) -> TableStatus | None:
        """Finds a change in the seeds that holds the table."""
        if not self._assessment.breaking:
            return None
        if upstream := self._held_upstream():
            return self._waits_for(upstream)
        remedy = remedy_for(self.loader, self._assessment)
        return replace(
            self.status, state="held", reason=self._assessment.why_held() + remedy.cost, remedy=remedy.command
        )

    def _held_upstream(self) -> str | None:
        needed = self.loader.lineage.needs(self.spec.name)
        broken = (name for name in needed if assess(self.loader.definitions, name).breaking)
        return next(broken, None) or self.loader.holds.blocker(self.spec)

    def _waits_for(self, table: str) -> TableStatus:
        reason, remedy = f"It waits for {table}.", command("status", table)
        return replace(self.status, state="waiting", reason=reason, remedy=remedy, waits_for=table)

    def _needs_reload(self) -> TableStatus | None:
        """Finds loads that were made under a mapping that has since changed."""
        outdated, count = self._assessment.outdated, self._assessment.outdated_loads
        upstream = reach([self.spec.name], self.loader.lineage.sources)[1:]
        if not outdated or any(not self.loader.definitions.history(name).last for name in upstream):
            return None
        remedy = remedy_for(self.loader, self._assessment)
        loads = f"{count:,} of its loads {'was' if count == 1 else 'were'} made under another mapping"
        reason = f"{loads}: {'; '.join(change.text for change in outdated)}.{remedy.cost}"
        return replace(self.status, state="needs reload", reason=reason, remedy=remedy.command)

    def _has_pending_work(self) -> TableStatus | None:
        """Finds work for the next run: deliveries, changes in the seeds, or references to update."""
        if count := len(self.pending):
            reason = f"{count:,} {'delivery waits' if count == 1 else 'deliveries wait'}."
            due, first = Staging(self.loader.sources, self.loader.lineage).due(self.spec, self.pending)
            if first and not due:
                return self._queued(reason, first)
        elif changes := [change.text for change in self._assessment.changes if change.kind != "cosmetic"]:
            reason = f"Its settings or columns have changed in the seeds: {'; '.join(changes)}."
        elif parents := parents_missed(self.loader.definitions, self.spec.name):
            reason = f"Its references have yet to catch up with {', '.join(sorted(parents))}."
        else:
            return None
        return replace(self.status, state="pending", reason=reason, remedy="mfd run")

    def _missed_deliveries(self) -> TableStatus | None:
        """Finds deliveries that went through its staging table without reaching it."""
        if not (missed := missed_deliveries(self.loader.sources.of(self.spec))):
            return None
        remedy, more = remedy_for(self.loader, self._assessment), f" and {len(missed) - 1:,} more" * (len(missed) > 1)
        reason = f"It has missed {missed[0].delivery}{more}, which went through {missed[0].table} without it."
        return replace(self.status, state="needs reload", reason=reason + remedy.cost, remedy=remedy.command)

    def _queued(self, reason: str, first: str) -> TableStatus:
        """Returns the status of a table whose deliveries wait until the table `first` has loaded."""
        catalog, ledger = self.loader.catalog, self.loader.ledger
        reason += f" {first} has to move on first."
        if never_loaded := [name for name in catalog.sources(first) if not ledger.history(name).last]:
            reason += f" It needs a first delivery for {', '.join(never_loaded)}."
        remedy = self._remedy_for_breaking_change([first]) or "mfd run"
        return replace(self.status, state="pending", reason=reason, remedy=remedy, pending_until=first)
