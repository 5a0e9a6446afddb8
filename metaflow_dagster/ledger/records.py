"""The ledger's records. Their field names are part of the stored format."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal

from metaflow_dagster.conform.drift import Drift
from metaflow_dagster.frames.reading import SourceColumn
from metaflow_dagster.metadata.column_types import parse_type

# `outdated` is a `replace` delivery that came after a newer one. `altered` is a change to the table that no delivery
# of its own made: new seeds, members inferred by a child, or the end of a reload.
# `rebuilt` sets all earlier loads aside.
Outcome = Literal["loaded", "skipped", "undone", "outdated", "altered", "erased", "rebuilt"]
Texts = Sequence[Sequence[str]]


def now() -> datetime:
    return datetime.now(UTC).replace(tzinfo=None)


@dataclass(frozen=True)
class Counts:
    """What one load did, in numbers."""

    read: int = 0
    inserted: int = 0  # new members, or rows added to a table that is not merged
    updated: int = 0  # members whose values or history changed
    deleted: int = 0
    ignored: int = 0
    rejected: int = 0
    inferred: int = 0  # members inserted into parents
    corrected: int = 0  # references moved to another version


@dataclass(frozen=True)
class Hold:
    """A held delivery or table, as users see it. The ledger stores it as a `HoldRecord`."""

    table: str
    delivery: str
    reason: str  # place, value and remedy
    since: datetime
    guard: str | None = None  # set if `accept` can load it
    drift: tuple[Drift, ...] = ()

    @property
    def is_of_table(self) -> bool:
        """Whether the table itself is held, so that there is no delivery to skip."""
        return self.delivery.casefold() == self.table.casefold()


@dataclass(frozen=True)
class NotedSchema:
    """What a delivery's columns were, where that differed from the delivery before."""

    table: str
    dataset: str | None
    delivery: str
    at: datetime
    columns: tuple[SourceColumn, ...]
    drift: tuple[Drift, ...]
    held: bool
    source: str = ""  # as in `Load`


@dataclass(slots=True)
class Load:
    """A load, or another event of a table."""

    id: int
    table: str
    delivery: str
    outcome: Outcome
    at: datetime  # the effective time
    loaded_at: datetime
    counts: Counts = field(default_factory=Counts)

    # The delivery
    source: str = ""  # which of several sources it came from, in lower case; empty for the first
    dated: bool = False
    files: dict[str, Sequence[str]] = field(default_factory=dict)  # path: digest, and a signature if it is trusted
    parameters: Mapping[str, str] = field(default_factory=dict)
    run_parameters: Mapping[str, str] = field(default_factory=dict)  # those from --param that chose its rows
    upstream: Mapping[str, int] = field(default_factory=dict)  # source table: its load that this one took
    corrects: Sequence[int] = ()
    origin: int = 0  # the first of the loads that this one corrects, directly or not
    again: bool = False  # made by `reload` or `rebuild`
    scope: Mapping[str, str] | None = None  # set if the delivery was complete
    records: int = 0  # for `append`: how many records the file had, and their digest
    digest: str = ""
    extends: bool = False  # for `append`: it added only the new rows of a file that grew
    mark: Mapping[str, Any] | None = None  # the watermark
    # For changes=log: the table's replication slot, and in a load also its `Position` and the source's shape.
    # Empty once the table has given its slot up.
    log: Mapping[str, Any] | None = None
    output: str | None = None  # the file that it wrote

    # How it was read
    mapping: str = ""  # format 1's fingerprint of the seeds; since then, only in the first record with a `definition`
    accepted: Sequence[str] = ()
    drift: Texts = ()
    checks: Texts = ()  # name, severity, outcome and summary of each
    line_end: bool | None = None  # whether its text files all ended with one
    cut_file: str | None = None  # one that did not, although the delivery before did; staging passes it on
    rows_in_footer: int | None = None  # how many of the records that `skip_footer` dropped read as good rows

    # Stored only when they differ from those of the record before
    schema: Texts | None = None  # name and type of each source column
    fields: Sequence[str] | None = None  # those of the table's fields that the delivery had
    layout: Mapping[str, Any] | None = None  # see `StoredLayout`
    definition: Mapping[str, Any] | None = None  # see `TableDefinition.settings`
    as_written: Mapping[str, Sequence[Any]] | None = None  # fields that hold their source's text, and its `Notation`

    # The table afterwards
    renamed: Mapping[str, str] = field(default_factory=dict)  # old field: new field
    changed: bool = False
    other_members: bool = False  # it ends a reload or a rebuild under seeds that give other members
    rows_digest: str = ""  # for `replace` from a source that is read even when it has not changed
    referrers: Sequence[str] | None = None  # the children whose references followed it, if any had to
    rows: int | None = None
    last_key: int = 0
    undo_floor: int = 0  # this load and those before it can no longer be undone
    erased: Mapping[str, Any] | None = None  # see `Erasure`

    @property
    def is_unwanted(self) -> bool:
        """Whether an operator skipped or undid it."""
        return self.outcome in ("skipped", "undone")

    @property
    def date(self) -> datetime | None:
        return self.at if self.dated else None

    @property
    def chosen_by(self) -> Mapping[str, str]:
        """Its `run_parameters`, which format 1 kept only with a watermark."""
        return self.run_parameters or (self.mark or {}).get("parameters", {})


INHERITED = ("schema", "fields", "layout", "definition", "as_written")


@dataclass(frozen=True)
class Erasure:
    """What one table must keep blank for one member."""

    key: Sequence[str]  # fields
    members: Sequence[Sequence[str | None]]  # their values as text; an upstream table may spell one key in several ways
    blank: Sequence[str]  # fields
    spellings: Sequence[Sequence[str | None]]  # of the key, by which bad rows are found
    sources: Sequence[str]  # the source columns that feed the fields


@dataclass(frozen=True)
class HoldRecord:
    """A table's hold or failure, as the ledger stores it."""

    table: str
    delivery: str
    reason: str
    since: datetime
    tried_at: datetime
    failed: bool = False  # nothing is known to be wrong with the input: something was unavailable
    queued: bool = False  # other tables must catch up before it is tried again, so it stops none of them
    guard: str | None = None
    source: str = ""  # as in `Load`
    accepted: Sequence[str] = ()  # guards that were lifted for it before another held it
    files: Mapping[str, str] = field(default_factory=dict)  # path: signature
    behind: Sequence[str] = ()  # files that were held until an earlier delivery was
    schema: Texts | None = None
    drift: Texts = ()
    checks: Texts = ()

    def shown(self) -> Hold:
        return Hold(self.table, self.delivery, self.reason, self.since, self.guard, drift_of(self.drift))


def drift_texts(drift: Sequence[Drift]) -> Texts:
    return [[change.kind, change.column, change.detail] for change in drift]


def drift_of(texts: Texts) -> tuple[Drift, ...]:
    return tuple(Drift(kind, column, detail) for kind, column, detail in texts)  # type: ignore[arg-type]


def schema_texts(columns: Sequence[SourceColumn]) -> Texts:
    return [[column.name, str(column.type or ""), column.origin] for column in columns]


def schema_of(texts: Texts) -> tuple[SourceColumn, ...]:
    return tuple(
        SourceColumn(name, parse_type(kind) if kind else None, origin)  # type: ignore[arg-type]
        for name, kind, origin in texts
    )
