"""Decides which of a table's deliveries are merged together: those of a backfill, and those of a reload."""

from collections.abc import Callable, Iterator, Sequence
from datetime import datetime

from metaflow_dagster.loading.combined_writer import CombinedWriter
from metaflow_dagster.loading.merge_writer import MergeWriter
from metaflow_dagster.loading.results import LoadResult
from metaflow_dagster.loading.shared_commits import in_one_commit
from metaflow_dagster.metadata.graph import reach
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.sources.base import Delivery
from metaflow_dagster.sources.files import scoping_columns
from metaflow_dagster.sources.registry import Sources
from metaflow_dagster.warehouse.base import Condition

FEWEST_COMBINED = 3  # deliveries of a backfill, besides those that can be undone
FEWEST_RELOADED = 11
_SMALL_BYTES = 4 * 2**20  # a larger delivery gains more from the filter of unchanged rows
_MOST_DELIVERIES, _MOST_BYTES = 1000, 256 * 2**20  # in one commit

# Loads a delivery and adds its result to the list, with that writer if there is one. False if it is held.
Attempt = Callable[[Delivery, list[LoadResult], CombinedWriter | None], bool]


def _can_combine(spec: TableSpec, sources: Sources) -> bool:
    """Whether each delivery's events take effect at its time, and can be made without looking at the table."""
    history, catalog = sources.ledger.history(spec.name), sources.catalog
    if spec.load != "merge" or spec.changed_at or spec.later_sources or spec.watermark or spec.changes or spec.target:
        return False
    is_adopted = (history.layout or {}).get("adopted_until") or (
        not history.layout and sources.ledger.warehouse.describe(spec.name) is not None
    )
    return not (is_adopted or history.erasures or spec.name in reach(catalog.parents(spec.name), catalog.parents))


class Backfill:
    """Loads a run of small dated files that are newer than all that the table has, in one commit.

    All but the last few are merged together. Those go one at a time, and so leave the undo data that `undo` expects.
    """

    def __init__(self, spec: TableSpec, sources: Sources, attempt: Attempt) -> None:
        self._spec, self._sources, self._attempt = spec, sources, attempt
        self._least = MergeWriter.undo_depth + FEWEST_COMBINED
        self._tries_left = 2  # that come to nothing
        self._troubled: Delivery | None = None  # the one that cut the last run short

    def load(self, deliveries: Sequence[Delivery], loads: list[LoadResult]) -> int:
        """Loads as many of the first deliveries as it can, adds their results, and counts them."""
        if len(deliveries) < self._least or not self._tries_left or deliveries[0] is self._troubled:
            return 0
        if len(run := list(self._in_order(deliveries))) < self._least or not self._is_possible():
            return 0
        done = len(in_one_commit(self._sources.ledger, run, self._load_each, self._least))
        self._tries_left -= not done
        self._troubled = run[done] if done < len(run) else None
        loads += self._writer.results if done else ()
        return done

    def _load_each(self, deliveries: Sequence[Delivery]) -> Iterator[bool | None]:
        """Loads the deliveries in turn, all but the last few through one `CombinedWriter`. Yields None for a hold."""
        self._writer = writer = CombinedWriter()
        for left, delivery in zip(range(len(deliveries), 0, -1), deliveries, strict=True):
            if left == MergeWriter.undo_depth:
                writer.merge()
            yield self._attempt(delivery, writer.results, writer if left > MergeWriter.undo_depth else None) or None

    def _in_order(self, deliveries: Sequence[Delivery]) -> Iterator[Delivery]:
        """Picks the leading deliveries that are small dated files, each later than all before it."""
        history, size = self._sources.ledger.history(self._spec.name), 0
        last = max((load.at for load in history.standing), default=datetime.min)
        for delivery in deliveries[:_MOST_DELIVERIES]:
            own = sum(file.size for file in delivery.files)
            size += own
            if not delivery.files or own > _SMALL_BYTES or size > _MOST_BYTES:
                return
            if not delivery.date or delivery.date <= last or delivery.corrects or delivery.obstacle:
                return
            last = delivery.date
            yield delivery

    def _is_possible(self) -> bool:
        """Whether the table may be backfilled. Not if checks or children must see it after each delivery."""
        spec, catalog, ledger = self._spec, self._sources.catalog, self._sources.ledger
        if (
            ledger.deferred
            or catalog.checks(spec.name)
            or scoping_columns(spec)
            or not _can_combine(spec, self._sources)
        ):
            return False
        children = catalog.children(spec.name)
        if any(ledger.warehouse.describe(child) is not None for child in children):
            return False
        inferred = (ledger.history(spec.name).layout or {}).get("audit", {}).get("is_inferred")
        return not (children and inferred and ledger.warehouse.count(spec.name, [Condition(inferred, "=", True)]))


class ReloadWriters:
    """Merges the deliveries of a reload together, with one `CombinedWriter` for each table.

    One at a time, each delivery would be played against all the history after it.
    """

    def __init__(self) -> None:
        self._open: dict[str, CombinedWriter] = {}

    def load(
        self,
        spec: TableSpec,
        sources: Sources,
        attempt: Attempt,
        deliveries: Sequence[Delivery],
        loads: list[LoadResult],
    ) -> int | None:
        """Loads the deliveries and counts those that were not held. None if the table takes them one at a time.

        Staging gives a table one delivery in each step, so its writer stays open, and reports at the end.
        """
        reload, history = sources.reload, sources.ledger.history(spec.name)
        if spec.name not in self._open:
            if spec.name not in reload.tables - reload.last_only or len(reload.left(history)) < FEWEST_RELOADED:
                return None
            if not _can_combine(spec, sources):
                return None
        writer = self._open.pop(spec.name, None) or CombinedWriter()
        for done, delivery in enumerate(deliveries):
            joins = delivery.corrects and writer.takes(delivery)
            if not joins:
                writer.merge()
            if not attempt(delivery, writer.results, writer if joins else None):
                return done
        catalog = sources.catalog
        relatives = {*catalog.parents(spec.name), *catalog.children(spec.name), *catalog.dependents(spec.name)}
        if reload.left(sources.ledger.history(spec.name)) and not relatives & reload.tables:
            self._open[spec.name] = writer
        else:
            writer.merge()
            loads += writer.results
        return len(deliveries)
