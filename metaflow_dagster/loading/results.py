"""What loads report. Every value here is plain data, and sensitive values are already masked."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from metaflow_dagster.conform.drift import Drift
from metaflow_dagster.ledger.records import Counts, Hold
from metaflow_dagster.tables.changes import Change
from metaflow_dagster.tables.writing import Example

# `accepted`: it failed, and `accept` let the load through. `error`: its query needs mending.
# `unanswered`: the database of `equals` could not be asked.
CheckOutcome = Literal["passed", "failed", "accepted", "error", "unanswered", "not run"]


@dataclass(frozen=True)
class CheckResult:
    """What one check of checks.csv found."""

    table: str
    check: str
    severity: Literal["hold", "warn"]
    outcome: CheckOutcome
    summary: str = ""  # unless it passed
    examples: tuple[str, ...] = ()  # the first rows that it returned, or the two values that differ

    @property
    def ok(self) -> bool:
        """False if it would stop a load."""
        return self.outcome != "error" and (self.severity == "warn" or self.outcome not in ("failed", "unanswered"))


@dataclass(frozen=True)
class Checked:
    """What `mfd check` found."""

    results: tuple[CheckResult, ...]

    @property
    def ok(self) -> bool:
        return all(result.ok for result in self.results)


@dataclass(frozen=True)
class LoadResult:
    """What one load did to its table."""

    load_id: int
    table: str
    delivery: str
    effective_at: datetime
    counts: Counts
    drift: tuple[Drift, ...] = ()
    ddl: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    examples: tuple[Example, ...] = ()
    seconds: float = 0
    checks: tuple[CheckResult, ...] = ()


@dataclass(frozen=True)
class TableResult:
    """What a run did for one table, and the state that it left the table in."""

    table: str
    loads: tuple[LoadResult, ...] = ()
    hold: Hold | None = None
    failure: str | None = None  # a source or the warehouse was unavailable, or a file kept changing
    waits_for: str | None = None  # the held or failed table that this one depends on
    pending: int = 0  # deliveries left for a later batch
    pending_until: str | None = None  # the table that has to move on before they can load
    stale: bool = False  # past max_age
    rows: int | None = None  # in the table now; None if it does not exist
    columns: Mapping[str, str] = field(default_factory=dict)  # name to type
    changes: tuple[Change, ...] = ()  # in a plan: how the seeds differ from those that it was loaded under

    @property
    def ok(self) -> bool:
        return self.hold is None and self.failure is None and self.waits_for is None


@dataclass(frozen=True)
class RunResult:
    """What a run did, table by table."""

    tables: tuple[TableResult, ...]
    batches: int
    seconds: float

    @property
    def ok(self) -> bool:
        return all(table.ok for table in self.tables)


@dataclass(frozen=True)
class Progress:
    """One report of how far a run has come.

    `working`: `text` is the delivery in hand and `rows` how far it is. `waiting`: `text` says for what.
    """

    kind: Literal["working", "waiting", "finished"]
    table: str
    text: str = ""
    rows: int = 0


OnProgress = Callable[[Progress], None]
