"""What the writers of all kinds of load have in common."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from itertools import takewhile
from typing import ClassVar

from metaflow_dagster.errors import Held, command
from metaflow_dagster.ledger.history import History
from metaflow_dagster.ledger.ledger import Ledger
from metaflow_dagster.ledger.records import Counts, Load
from metaflow_dagster.loading.intake import Intake
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.sources.base import OpenDelivery
from metaflow_dagster.tables.table import Table
from metaflow_dagster.tables.transaction import LoadTransaction
from metaflow_dagster.tables.writing import Tally

DELETES_GUARD = "max_deletes"


@dataclass(frozen=True)
class Written:
    """What a writer did with a delivery."""

    tally: Tally
    scope: dict[str, str] | None = None  # the members that it spoke for, if it was a snapshot
    output: str | None = None  # the file that was written


class Writer(ABC):
    """The rules of one kind of load: how it writes a delivery, what holds one, and how it is undone and reloaded."""

    undo_depth: ClassVar[int] = 10  # how many loads can be undone
    keeps_history: ClassVar[bool] = True  # whether earlier deliveries leave their mark on the table

    def __init__(self, spec: TableSpec) -> None:
        self.spec = spec

    @abstractmethod
    def write(self, opened: OpenDelivery, intake: Intake) -> Written:
        """Writes the delivery's good rows, or raises `Held`."""

    @abstractmethod
    def undo(self, txn: LoadTransaction, table: Table, load: Load) -> None:
        """Takes back what the table's last load wrote."""

    @abstractmethod
    def take_out(self, txn: LoadTransaction, table: Table, load: Load) -> Tally | None:
        """Leaves the rows as if one dated load had never come. None if they owe it nothing."""

    def loads_in_effect(self, history: History) -> list[Load]:
        """Lists the loads that the table's present rows depend on."""
        return history.standing

    def quarantining(self, history: History) -> list[Load]:
        """Lists the loads whose bad rows are in quarantine."""
        return [load for load in history.standing if load.counts.rejected]

    def prune(self, ledger: Ledger, floor_before: int) -> None:
        """Deletes what neither a report nor an undo can ask for, now that a load may have raised the undo floor."""
        history = ledger.history(self.spec.name)
        recent = list(takewhile(lambda load: load.id >= floor_before, reversed(history.records)))
        superseded = self._superseded(ledger, recent, floor_before)
        ledger.clear_quarantine(self.spec.name, [load.id for load in superseded if load.counts.rejected])

    def _superseded(self, ledger: Ledger, recent: list[Load], floor_before: int) -> list[Load]:
        """Lists the loads that were corrected by one which can no longer be undone."""
        history = ledger.history(self.spec.name)
        final = [load for load in recent if floor_before < load.id <= history.undo_floor and load.outcome == "loaded"]
        return [history.by_id[corrected] for load in final for corrected in load.corrects]


def counts_of(spec: TableSpec, tally: Tally, read: int, rejected: int, inferred: int) -> Counts:
    """Builds a load's counts. A row that was read, but neither rejected nor written, is ignored."""
    written = tally.inserted + tally.updated + (tally.deleted if spec.deletes_where else 0)
    ignored = max(0, read - rejected - written)
    return Counts(read, tally.inserted, tally.updated, tally.deleted, ignored, rejected, inferred, tally.corrected)


def guard_deletes(
    spec: TableSpec, place: str, deleted: int, live: int, accepted: Collection[str], *, by_default: bool, verb: str
) -> None:
    """Holds a delivery that would delete more than `max_deletes`. With none set, `by_default` decides."""
    too_many = not spec.max_deletes.allows(deleted, live) if spec.max_deletes else by_default
    if deleted > 0 and too_many and DELETES_GUARD not in accepted:
        raise Held(
            f"{place} would {verb} {deleted:,} of the {live:,} rows that it covers in {spec.name}. If it is "
            f"complete, run `{command('accept', spec.name)}` or raise max_deletes; if not, mend it or "
            f"`{command('skip', spec.name)}`.",
            DELETES_GUARD,
        )
