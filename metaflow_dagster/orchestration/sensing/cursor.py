"""What the sensor remembers between ticks, and when that makes a table due.

The ledger says what is pending. The cursor adds only what the sensor has already tried, so that it repeats no run
for ever.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime

from pydantic import BaseModel, ValidationError

from metaflow_dagster.home.results import TableStatus

QUIET_SECONDS = 3  # by the sensor's clock, so a store's own may be wrong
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


class Tries(BaseModel):
    """The runs that were asked for one table since its files or seeds last changed."""

    inputs: str  # a digest of those
    changed_at: float
    untried: bool = True  # no run has been asked for since, and the ledger has not said that none is needed
    last_record: int = 0
    runs: int = 0  # since the ledger last moved
    asked_at: float = 0
    owed: bool = False  # work that the ledger cannot show: a failed run missed it, or the source's asset has news
    produced_at: float = 0  # the last materialization of its sources' assets that has been dealt with
    cancelled: bool = False
    activity: str = ""  # for changes=log: what its source last said
    has_news: bool = False  # that has changed since a run was asked for

    def is_quiet(self, now: float) -> bool:
        return now - self.changed_at >= QUIET_SECONDS

    def note(self, state: TableState) -> None:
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
        """A held table has work only if its files or seeds have changed. `state` is None if the ledger is not known."""
        if self.has_news and not (state and state.status.state in ("held", "waiting")):
            return True
        return self.untried or self.owed or (state is not None and state.can_load)

    def next_run_at(self) -> float | None:
        """None if the sensor has given up."""
        return None if self.cancelled or self.runs >= len(WAIT_SECONDS) else self.asked_at + WAIT_SECONDS[self.runs]

    def owe_a_read(self) -> None:
        self.owed, self.runs, self.cancelled = True, 0, False

    def ask(self, now: float) -> None:
        self.untried, self.runs, self.asked_at = False, self.runs + 1, now
        self.has_news = False


class Cursor(BaseModel):
    tables: dict[str, Tries] = {}
    followed_until: float = 0  # the runs that had ended by then have been followed up, and so have these:
    followed: set[str] = set()
    unharvested: str = ""  # the new tables for which a harvest was last asked
    problems: str = ""  # the broken seeds that on_failure was last told of

    @classmethod
    def read(cls, text: str | None) -> "Cursor":
        """A cursor that was reset or edited costs at most one more try of each held table."""
        try:
            return cls.model_validate_json(text or "{}")
        except ValidationError:
            return cls()

    def text(self) -> str:
        return self.model_dump_json(exclude_defaults=True)

    def note_inputs(self, table: str, inputs: str, now: float) -> None:
        old = self.tables.get(table)
        if old is None or old.inputs != inputs:
            self.tables[table] = Tries(inputs=inputs, changed_at=now, owed=bool(old and old.owed))
