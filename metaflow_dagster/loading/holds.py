"""The rules for held deliveries: what keeps a hold, what lifts it, and whom it stops."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from metaflow_dagster.errors import Held, MetaflowError, command
from metaflow_dagster.ledger.ledger import Ledger
from metaflow_dagster.ledger.records import HoldRecord, Load, now
from metaflow_dagster.metadata.path_patterns import PathPattern
from metaflow_dagster.metadata.relatives import Lineage
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.sources.base import Delivery
from metaflow_dagster.sources.connections import Connections
from metaflow_dagster.sources.origins import FilesByName


@dataclass(frozen=True)
class Holds:
    """Records and lifts holds.

    A table has at most one. A new hold or failure keeps the `files` of the one before, so that no held file is
    forgotten.
    """

    ledger: Ledger
    connections: Connections
    lineage: Lineage

    def hold(
        self, spec: TableSpec, delivery: Delivery, error: Held, accepted: Collection[str] = (), seen: Load | None = None
    ) -> None:
        """Records that a delivery is held. `seen` is its unfinished record, with the columns and checks that it had."""
        hold = self._following(spec, delivery.name, str(error))
        files = _signatures(delivery) or hold.files
        behind = sorted({*hold.files, *hold.behind} - set(files))
        hold = replace(hold, guard=error.guard, accepted=sorted(accepted), files=files, behind=behind)
        hold = replace(hold, source=delivery.source)
        self._record(replace(hold, schema=seen.schema, drift=seen.drift, checks=seen.checks) if seen else hold, error)

    def fail(self, spec: TableSpec, error: MetaflowError) -> None:
        """Records that the table failed for a reason outside its input, such as a source that is down."""
        self._record(replace(self._following(spec, spec.name, str(error)), failed=True), error)

    def _record(self, hold: HoldRecord, error: MetaflowError) -> None:
        """Stores the hold. If the warehouse cannot even do that, the error ends the command.

        That happens in `plan` and `reload` on DuckDB, where a query that fails spoils their one transaction.
        """
        try:
            self.ledger.set_hold(hold)
        except MetaflowError:
            raise error from None

    def _following(self, spec: TableSpec, delivery: str, reason: str) -> HoldRecord:
        """Builds the hold that takes the place of the table's present one, and keeps its files."""
        old = self.ledger.hold(spec.name)
        since = old.since if old and old.delivery == delivery else now()
        hold = HoldRecord(spec.name, delivery, reason, since, now())
        return replace(hold, files=old.files, behind=old.behind, source=old.source) if old else hold

    def end(self, spec: TableSpec, delivery: Delivery) -> None:
        """Ends the delivery's hold, in its own transaction, so that no crash leaves it both loaded and held."""
        hold = self.ledger.hold(spec.name)
        if hold and hold.source != delivery.source and hold.delivery != spec.name:
            return
        if hold and (hold.delivery == delivery.name or set(hold.files) <= set(_signatures(delivery))):
            self.let_go(spec, [*hold.files, *_signatures(delivery)])

    def let_go(self, spec: TableSpec, paths: Collection[str]) -> None:
        """Ends the hold, unless it has other files too: those stay held until they are tried again."""
        hold = self.ledger.hold(spec.name)
        left = sorted({*hold.files, *hold.behind} - set(paths)) if hold and spec.load != "consolidate" else []
        if hold and left:
            reason = f"{left[0]} was held, and has yet to be tried again."
            self.ledger.set_hold(
                HoldRecord(spec.name, left[0], reason, hold.since, now(), files=dict.fromkeys(left, ""))
            )
        else:
            self.ledger.release(spec.name)

    def release(self, spec: TableSpec) -> None:
        """Lifts the hold of a table with nothing left to load, unless its source was not read and may not be mended."""
        hold = self.ledger.hold(spec.name)
        dataset = spec.for_source(hold.source if hold else "").dataset
        connection = dataset and dataset.connection
        unread = dataset and (dataset.is_polled or not dataset.connection.active)
        switched_off = hold and hold.failed and not hold.files and connection and not connection.active
        if switched_off or not unread:
            self.ledger.release(spec.name)

    def queue(self, spec: TableSpec) -> None:
        """Marks a hold as waiting for other tables, which would never catch up if they waited for it."""
        if (hold := self.ledger.hold(spec.name)) and not hold.queued:
            self.ledger.set_hold(replace(hold, queued=True))

    def standing(self, table: str) -> HoldRecord | None:
        """Gives the table's hold, unless that is only queued behind other tables."""
        hold = self.ledger.hold(table)
        return None if hold and hold.queued else hold

    def blocker(self, spec: TableSpec) -> str | None:
        """Finds a held or failed table that this one depends on."""
        return next(filter(self.standing, self.lineage.needs(spec.name)), None)

    def gone(self, spec: TableSpec) -> list[str]:
        """The held files that have disappeared."""
        return [path for path, new in self._displaced(spec).items() if new is None]

    def has_moved(self, spec: TableSpec) -> bool:
        """Whether a held file has moved with its dataset, and has yet to be tried in its new place."""
        return any(self._displaced(spec).values())

    def _displaced(self, spec: TableSpec) -> dict[str, str | None]:
        """Gives the held files that are no longer where they were, each with its new path if it has one.

        `consolidate` takes whatever is there, so it misses none.
        """
        hold, datasets = self.ledger.hold(spec.name), [dataset for dataset in spec.datasets if dataset.holds_files]
        if not (hold and datasets and all(each.connection.active for each in datasets)) or spec.load == "consolidate":
            return {}
        stores = [self.connections.store(dataset) for dataset in datasets]
        absent = [path for path in (*hold.files, *hold.behind) if not any(store.exists(path) for store in stores)]
        return {path: self._new_path(spec.for_source(hold.source), path) for path in absent}

    def _new_path(self, spec: TableSpec, path: str) -> str | None:
        """Finds where a held file is now, if its dataset's path has changed.

        A path that the dataset would still find has not moved, whatever other files are named like it.
        """
        if not (spec.dataset and spec.dataset.holds_files):
            return None
        if PathPattern(spec.dataset.path).matcher(spec.parameters).path_regex(ignore_case=True).fullmatch(path):
            return None
        files = self.connections.store(spec.dataset).files(spec.dataset, spec.parameters)
        return next((file.path for file in FilesByName(spec, files).of(path)), None)

    def _follow_moved_files(self, spec: TableSpec) -> None:
        """Rewrites the hold with the new paths of files that have moved with their dataset."""
        moved = {old: new for old, new in self._displaced(spec).items() if new}
        if moved and (hold := self.ledger.hold(spec.name)):
            files = {moved.get(path, path): signature for path, signature in hold.files.items()}
            name = next((hold.delivery.replace(old, new) for old, new in moved.items() if old in hold.delivery), None)
            behind = [moved.get(path, path) for path in hold.behind]
            self.ledger.set_hold(replace(hold, delivery=name or hold.delivery, files=files, behind=behind))

    def keep_if_gone(self, spec: TableSpec) -> bool:
        """Keeps the table held if a held file has disappeared, and tells whether one has."""
        self._follow_moved_files(spec)
        if gone := self.gone(spec):
            hold = self.ledger.hold(spec.name)
            name = hold.delivery if hold and hold.delivery != spec.name else gone[0]
            self.ledger.set_hold(self._following(spec, name, gone_reason(spec, gone)))
        return bool(gone)

    def parameters_hide_held_file(self, spec: TableSpec) -> bool:
        """Whether the run's parameters leave out a held file, which the table's other files must still wait for."""
        hold = self.ledger.hold(spec.name)
        spec = spec.for_source(hold.source if hold else "")
        dataset = spec.dataset
        if not (hold and hold.files and self.connections.parameters and dataset and dataset.holds_files):
            return False
        unseen = set(hold.files) - {file.path for file in self.connections.files(spec)}
        return bool(unseen) and any(
            f.path in unseen for f in self.connections.store(dataset).files(dataset, spec.parameters)
        )

    def accepted_guards(self, spec: TableSpec, delivery: Delivery, accepting: bool, reloading: bool) -> set[str]:
        """The guards that an operator has accepted for this delivery as it is now."""
        guards = {
            guard for load in (*delivery.rebuilds, *(delivery.corrects if reloading else ())) for guard in load.accepted
        }
        hold = self.ledger.hold(spec.name)
        if accepting and hold and hold.guard and is_as_held(delivery, hold):
            guards |= {hold.guard, *hold.accepted}
        return guards


def is_as_held(delivery: Delivery, hold: HoldRecord) -> bool:
    """Whether this is the delivery that was held, with none of its files changed since."""
    return (delivery.name, delivery.source) == (hold.delivery, hold.source) and (
        not delivery.files or hold.files == _signatures(delivery)
    )


def gone_reason(spec: TableSpec, gone: list[str]) -> str:
    return f"{gone[0]} was held, and is gone. Put it back, or go on without it: `{command('skip', spec.name)}`."


def _signatures(delivery: Delivery) -> dict[str, str]:
    return {file.path: file.signature for file in delivery.files}


def is_stale(spec: TableSpec, ledger: Ledger) -> bool:
    """Whether the table is past its `max_age`.

    A load that was skipped or undone is no delivery. Nor is a reload or a rebuild, unless it first filled the table,
    nor a read of a database that changed nothing.
    """
    if spec.max_age is None:
        return False
    loads = [load for load in ledger.history(spec.name).records if load.outcome == "loaded"]
    deliveries = (load for load in reversed(loads) if not load.again and (load.changed or load.files or load.upstream))
    last = next(deliveries, None) or next(iter(loads), None)
    return last is None or now() - last.loaded_at > spec.max_age
