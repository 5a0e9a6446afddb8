"""What the sensor remembers between ticks, and when that makes a table due.

The ledger says what is pending. The cursor adds only what the sensor has already tried, so that it repeats no run
for ever.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime

from pydantic import BaseModel, ValidationError

from metaflow_dagster.home.results import TableStatus

QUIET_SECONDS = 3  # for so long, files must stay unchanged. By the sensor's clock: a store's may be wrong.
WAIT_SECONDS = (0, 0, 60, 600, 3600)  # before each run for the same work. After the last, it waits for a change.


@dataclass(frozen=True)
class TableState:
    """What the ledger said of a table when the sensor last read it."""

    status: TableStatus
    last_record: int
    last_reads: Mapping[str, datetime]  # when each source's last load began, by `source_name`

    @property
    def can_load(self) -> bool:
        status = self.status
        if status.state in ("held", "waiting"):
            return False
        return status.state == "failed" or (
            (status.state == "pending" or status.pending > 0) and not status.pending_until
        )

    def was_read_since(self, source: str, timestamp: float) -> bool:
        return source in self.last_reads and self.last_reads[source].replace(tzinfo=UTC).timestamp() >= timestamp

    def was_loaded_since(self, time: datetime) -> bool:
        return self.status.last_loaded_at is not None and self.status.last_loaded_at >= time


class TableAttempts(BaseModel):
    """The runs that the sensor has requested for one table since its files or seeds last changed.

    Its fields are stored under these names, in the sensor's cursor.
    """

    inputs: str  # a digest of those files and seeds
    changed_at: float  # when the sensor saw them change
    untried: bool = True  # no run has been requested since, and the ledger has not said that none is needed
    last_record: int = 0  # the id of the table's newest record in the ledger
    runs: int = 0  # requested since the ledger last got a record
    asked_at: float = 0  # when the last one was requested
    owed: bool = False  # a run is needed that the ledger cannot show: one failed, or a producer has run
    produced_at: float = 0  # the last materialization of its producers that has been dealt with
    cancelled: bool = False  # a user cancelled its last run
    activity: str = ""  # for changes=log: the last answer of `log_activities`
    has_news: bool = False  # that answer has changed since a run was requested

    def is_quiet(self, now: float) -> bool:
        """Whether the files and seeds have stopped changing."""
        return now - self.changed_at >= QUIET_SECONDS

    def note(self, state: TableState) -> None:
        """Takes in what the ledger now says. A new record, or nothing left to load, resets the count of runs."""
        if state.last_record < self.last_record:  # a new warehouse
            self.produced_at = 0
        if state.last_record != self.last_record:
            self.last_record, self.runs = state.last_record, 0
        if not (state.can_load or self.owed):
            self.runs, self.cancelled = 0, False
            self.untried &= state.status.state in ("held", "needs reload")

    def note_activity(self, activity: str) -> None:
        self.activity, self.has_news = activity, self.has_news or activity != self.activity

    def has_work(self, state: TableState | None) -> bool:
        """Whether the table needs a run. `state` is None if the ledger could not be read.

        A held table needs one only if its files or seeds have changed.
        """
        if self.has_news and not (state and state.status.state in ("held", "waiting")):
            return True
        return self.untried or self.owed or (state is not None and state.can_load)

    def next_run_at(self) -> float | None:
        """Gives the earliest time for the next run, or None if the sensor has given up."""
        return None if self.cancelled or self.runs >= len(WAIT_SECONDS) else self.asked_at + WAIT_SECONDS[self.runs]

    def require_read(self) -> None:
        self.owed, self.runs, self.cancelled = True, 0, False

    def note_run_requested(self, now: float) -> None:
        self.untried, self.runs, self.asked_at = False, self.runs + 1, now
        self.has_news = False


class Cursor(BaseModel):
    """The sensor's cursor, which Dagster stores as JSON."""

    tables: dict[str, TableAttempts] = {}
    followed_until: float = 0  # the runs that had ended by then have been followed up, and so have these:
    followed: set[str] = set()
    unharvested: str = ""  # the new tables for which a harvest was last asked
    problems: str = ""  # the broken seeds that on_failure was last told of

    @classmethod
    def read(cls, text: str | None) -> "Cursor":
        """Parses a cursor, or starts afresh. That costs at most one more try of each held table."""
        try:
            return cls.model_validate_json(text or "{}")
        except ValidationError:
            return cls()

    def text(self) -> str:
        return self.model_dump_json(exclude_defaults=True)

    def note_inputs(self, table: str, inputs: str, now: float) -> None:
        old = self.tables.get(table)
        if old is None or old.inputs != inputs:
            self.tables[table] = TableAttempts(inputs=inputs, changed_at=now, owed=bool(old and old.owed))
