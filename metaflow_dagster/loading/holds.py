"""The rules for held deliveries: what keeps a hold, what lifts it, and whom it stops."""

from collections.abc import Collection
from dataclasses import dataclass

from metaflow_dagster.errors import Held, MetaflowError
from metaflow_dagster.loading.deliveries.delivery import Delivery
from metaflow_dagster.loading.deliveries.lineage import Lineage
from metaflow_dagster.loading.deliveries.sources import Sources
from metaflow_dagster.loading.ledger.ledger import Ledger
from metaflow_dagster.loading.ledger.records import HoldRecord, Load, now
from metaflow_dagster.metadata.specs import TableSpec


@dataclass(frozen=True)
class Holds:
    ledger: Ledger
    sources: Sources
    lineage: Lineage

    def hold(
        self, spec: TableSpec, delivery: Delivery, error: Held, accepted: Collection[str] = (), seen: Load | None = None
    ) -> None:
        old = self.ledger.hold(spec.name)
        self.ledger.set_hold(
            HoldRecord(
                spec.name,
                delivery.name,
                str(error),
                since=old.since if old and old.delivery == delivery.name else now(),
                tried_at=now(),
                guard=error.guard,
                accepted=tuple(sorted(accepted)),
                files=_signatures(delivery) or (old.files if old else {}),
                schema=seen.schema if seen else None,
                drift=seen.drift if seen else (),
            )
        )

    def fail(self, spec: TableSpec, error: MetaflowError) -> None:
        """If the warehouse cannot even record the failure, that error ends the run."""
        old = self.ledger.hold(spec.name)
        since, files = old.since if old and old.failed else now(), old.files if old else {}
        self.ledger.set_hold(HoldRecord(spec.name, spec.name, str(error), since, now(), failed=True, files=files))

    def release(self, spec: TableSpec, retried: bool) -> None:
        """A database's hold stands until the database has been read again."""
        if retried or not (spec.dataset and spec.dataset.connection.kind == "database"):
            self.ledger.release(spec.name)

    def gone(self, spec: TableSpec) -> list[str]:
        """The held files that have disappeared. `consolidate` takes whatever is there, so it misses none."""
        hold = self.ledger.hold(spec.name)
        if not (hold and spec.dataset and spec.dataset.holds_files) or spec.load == "consolidate":
            return []
        return [path for path in hold.files if not self.sources.store(spec.dataset).exists(path)]

    def keep_if_gone(self, spec: TableSpec) -> bool:
        hold, gone = self.ledger.hold(spec.name), self.gone(spec)
        if hold and gone:
            reason = f"{gone[0]} was held, and is gone. Put it back, or go on without it: `mfd skip {spec.name}`."
            self.ledger.set_hold(HoldRecord(spec.name, hold.delivery, reason, hold.since, now(), files=hold.files))
        return bool(gone)

    def blocker(self, spec: TableSpec) -> str | None:
        return next((name for name in self.lineage.needs(spec.name) if self.ledger.hold(name)), None)

    def lifted(self, spec: TableSpec, delivery: Delivery, accepting: bool, reloading: bool) -> set[str]:
        """The guards that an operator has accepted for this delivery as it is now."""
        guards = {guard for load in delivery.corrects for guard in load.accepted} if reloading else set()
        hold = self.ledger.hold(spec.name)
        if accepting and hold and hold.guard and hold.delivery == delivery.name and hold.files == _signatures(delivery):
            guards |= {hold.guard, *hold.accepted}
        return guards


def _signatures(delivery: Delivery) -> dict[str, str]:
    return {file.path: file.signature for file in delivery.files}
