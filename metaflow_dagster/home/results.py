"""The results of the commands that do not load. Their field names are the keys of `--json`."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from metaflow_dagster.ledger.records import Counts, Hold
from metaflow_dagster.loading.results import CheckResult
from metaflow_dagster.sources.slots import SlotStatus


@dataclass(frozen=True)
class TableStatus:
    """One table's line in `mfd status`."""

    table: str
    state: Literal["loaded", "empty", "pending", "held", "failed", "waiting", "stale", "needs reload", "inactive"]
    reason: str = ""
    remedy: str = ""  # the command that fixes it
    rows: int | None = None
    last_delivery: str | None = None
    last_loaded_at: datetime | None = None
    last_counts: Counts | None = None
    pending: int = 0
    quarantined: int = 0
    hold: Hold | None = None
    pending_until: str | None = None  # the table that must load before this one's pending deliveries can
    waits_for: str | None = None  # the held or failed table that stops this one
    misfits: tuple[str, ...] = ()  # files that seem meant for it, but whose names do not fit its path
    checks: tuple[CheckResult, ...] = ()  # as each last ran in a load


@dataclass(frozen=True)
class Status:
    """The result of `mfd status`. `slots` are the PostgreSQL replication slots."""

    tables: tuple[TableStatus, ...]
    slots: tuple[SlotStatus, ...] = ()

    @property
    def ok(self) -> bool:
        return not any(table.state in ("held", "failed", "waiting", "stale") for table in self.tables)


@dataclass(frozen=True)
class Reject:
    """A quarantined row. `raw` has its values as the source gave them."""

    table: str
    load_id: int
    place: str  # file:line
    column: str | None
    reason: str
    raw: Mapping[str, str | None]


@dataclass(frozen=True)
class SkippedDelivery:
    """A delivery that was skipped, or whose load was undone."""

    table: str
    delivery: str
    counts: Counts | None = None
    read_again: bool = False  # it came from a database, which the next run reads anew


@dataclass(frozen=True)
class Erased:
    """The result of `mfd erase`."""

    table: str
    columns: tuple[str, ...]
    rows: Mapping[str, int]  # how many were blanked, by table
    files: tuple[str, ...]  # source files and file targets that are still to be purged
    notes: tuple[str, ...] = ()
    ok: bool = True  # False if a table still has the values, until the command in the notes is run


@dataclass(frozen=True)
class Compacted:
    """The result of `mfd compact`."""

    bytes_before: int
    bytes_after: int


@dataclass(frozen=True)
class Dropped:
    """The result of `mfd drop`."""

    table: str
    rows: int | None
    note: str | None = None  # what became of its replication slot, if it was the last to use one
