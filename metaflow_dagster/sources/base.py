"""What every kind of source has in common: the deliveries that it gives, and the `Source` protocol."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Protocol

import polars as pl

from metaflow_dagster.datasets.stores.base import SourceFile
from metaflow_dagster.errors import Held, Refused
from metaflow_dagster.frames.reading import Reading
from metaflow_dagster.frames.spool import Spool
from metaflow_dagster.frames.work_folder import work_folder
from metaflow_dagster.ledger.history import History
from metaflow_dagster.ledger.ledger import Ledger
from metaflow_dagster.ledger.records import Load
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.sources.connections import Connections
from metaflow_dagster.sources.targets import FileTargets
from metaflow_dagster.tables.transaction import LoadTransaction


@dataclass(frozen=True)
class Delivery:
    """One unit of input that waits to be loaded: some files, one read of a database, or what a table now holds."""

    name: str
    date: datetime | None = None
    files: tuple[SourceFile, ...] = ()
    parameters: Mapping[str, str] = field(default_factory=dict)  # the path parameters that all its files share
    upstream: Mapping[str, int] = field(default_factory=dict)
    one_load: bool = False  # only the rows of the `upstream` load, and not the table's whole content
    corrects: tuple[Load, ...] = ()
    extends: tuple[Load, ...] = ()  # for `append`: the earlier loads of an undated file that has changed
    rereads: tuple[Load, ...] = ()  # for a database: the loads whose rows a reload asks for again
    newer: int = 0  # of the rows that it gives, those that lie past the mark which those loads left
    last_record: int | None = None  # for a reload of a file that grew: how far it reached at the time
    outdated: bool = False  # for `replace`: a newer delivery has been loaded
    late: bool = False  # for `replace`: the tables that it feeds have had a newer one
    unwanted: bool = False  # in a reload: the table skipped or undid it when it first came
    complete: bool = False  # a snapshot, although the table deletes nothing otherwise
    rebuilds: tuple[Load, ...] = ()  # in a rebuild: the loads that it stands for
    first_loaded: datetime | None = None  # when an undated delivery takes effect, if not now: in a rebuild, as before
    input_date: datetime | None = None  # for a join that takes the time of its load: the latest date of its inputs
    note: str = ""  # for the run's report, if it is passed over
    source: str = ""  # which of several sources gives it, in lower case; empty for the first
    obstacle: Held | None = None  # why it must be held without being read

    @property
    def time(self) -> datetime | None:
        """The effective time, unless that is the time of its load."""
        return self.date or min((load.at for load in self.corrects), default=self.first_loaded)


@dataclass
class Rebuild:
    """What the tables of a rebuild had loaded before it."""

    loads: dict[str, Mapping[datetime | None, list[tuple[Load, set[str]]]]] = field(default_factory=dict)  # with paths
    known_files: set[str] = field(default_factory=set)  # those that any of them had
    listed: dict[str, list[SourceFile]] = field(default_factory=dict)  # by table: its files now


@dataclass
class ReloadState:
    """What a reload or a rebuild has still to do. It is empty in any other command."""

    tables: frozenset[str] = frozenset()
    loads: set[int] = field(default_factory=set)  # count as never made, until a new load has corrected them
    since: datetime = datetime.min
    last_only: frozenset[str] = frozenset()  # tables whose sources cannot show what they held earlier
    late: frozenset[tuple[str, str]] = frozenset()  # table and path of each file that was held as late
    rebuild: Rebuild | None = None
    keeping_keys: frozenset[str] = frozenset()  # tables whose members take the keys that they had
    rekeyed: frozenset[str] = frozenset()  # tables in which the same input now gives other members
    spare_keys: dict[str, pl.DataFrame] = field(default_factory=dict)  # by table, handed on from load to load

    def left(self, history: History) -> tuple[Load, ...]:
        """The table's loads that are yet to be made again."""
        return tuple(load for load in history.standing if load.id in self.loads) if self.loads else ()

    def so_far(self, history: History) -> list[Load]:
        """The table's standing loads, less those that are yet to be made again."""
        return [load for load in history.standing if load.id not in self.loads] if self.loads else history.standing


class Remainder(Protocol):
    """The rest of a source, of which a watermark has given only the new rows."""

    def chunks(self, positions: Sequence[int] | None = None, only_new: bool = False) -> Iterator[pl.DataFrame]:
        """Reads the source again, as the delivery's reading has it, with at least the columns at these positions."""

    def add(self, chunk: pl.DataFrame) -> None:
        """Adds some of those rows to the delivery."""


@dataclass(frozen=True)
class LeftOut:
    """Says where a change feed has left out values that did not change. The numbers are positions of its columns."""

    flags: Mapping[int, int]  # for a column with such values, the one that is true in those rows
    first_key: Mapping[int, int]  # for a key column, the one with the value that the row had before the delivery
    may_be_stale: bool  # the table may have missed an earlier change to such a value
    remedy: str  # for a value that the table cannot supply
    guard: str


@dataclass
class OpenDelivery:
    """A delivery while it is open for reading. Its source fills this in, and the load's `record` with it."""

    delivery: Delivery
    record: Load
    txn: LoadTransaction
    accepted: Collection[str]  # the guards that an operator has lifted
    resources: ExitStack  # closed before the load commits
    primary_key: tuple[str, ...] = ()  # a database table's own
    remainder: Remainder | None = None  # set if a watermark has left rows out
    left_out: LeftOut | None = None
    table_settings: Mapping[str, Any] = field(default_factory=dict)  # fields of the table's spec, for this delivery
    has_more: bool = False  # another delivery follows at once
    notes: list[str] = field(default_factory=list)  # for the run's report
    check: Callable[[], None] = lambda: None  # may hold the delivery, once all of it has been read

    def spool(self) -> Spool:
        return self.resources.enter_context(Spool(work_folder(self.txn.catalog.settings.home)))


class Context(Protocol):
    """What a source can see of the run. `registry.Sources` provides it."""

    catalog: Catalog
    ledger: Ledger
    connections: Connections
    targets: FileTargets
    reload: ReloadState
    read_databases_after: datetime | None
    memo: dict[str, Any]  # by table: what its source has worked out earlier in the run

    def of(self, spec: TableSpec) -> "Source": ...

    def pending(self, spec: TableSpec) -> list[Delivery]: ...


class Source(ABC):
    """One table's source. A new kind of source is a subclass, and a line in `registry._kind_of`."""

    def __init__(self, spec: TableSpec, context: Context) -> None:
        self.spec, self.context = spec, context
        self.catalog, self.ledger, self.connections = context.catalog, context.ledger, context.connections
        self.reload = context.reload

    @property
    def parts(self) -> Sequence["Source"]:
        """The table's sources one by one: this one, unless it stands for several."""
        return [self]

    def own(self, loads: Sequence[Load]) -> list[Load]:
        """Picks, for one of `parts`, those of the table's loads that came from it."""
        return [load for load in loads if load.source == self.spec.source_name]

    @abstractmethod
    def pending(self) -> list[Delivery]:
        """Lists the deliveries that the table has yet to load, in the order to load them."""

    @abstractmethod
    def open(self, opened: OpenDelivery) -> Reading:
        """Opens one of the pending deliveries."""

    def prepare(self, accepted: Collection[str] | None) -> None:  # noqa: B027
        """Makes the source ready for a load that is to be committed. No transaction of the warehouse is open.

        `accepted` are the guards that were lifted. It is None before a reload or a rebuild.
        """

    @property
    def has_more(self) -> bool:
        """Whether the delivery that was just loaded was only a first part, and the next one is waiting."""
        return False

    def require_undoable(self, load: Load) -> None:  # noqa: B027
        """Raises `Refused` if undoing the table's last load would lose what the source cannot give again."""

    def new_rows(self, opened: OpenDelivery, reading: Reading) -> Reading:
        """Leaves out the rows that earlier loads have taken."""
        return reading

    def run_parameters(self, delivery: Delivery) -> Mapping[str, str]:
        """Gives the values of --param that chose the delivery's rows. Files have their own, in their paths."""
        return {}

    @property
    def replays(self) -> bool:
        """Whether it can give each of its past deliveries again, and not just its present content."""
        return False

    @property
    def replayed_with(self) -> Sequence[str]:
        """The staging tables that must show their past content again for it to do so."""
        return ()

    def is_behind(self, upstream: str) -> bool:
        """Whether the table has yet to take something from one of the tables that it reads."""
        return bool(self.context.pending(self.spec))

    def held_delivery(self, name: str) -> Delivery | None:
        """Gives the delivery behind a hold, for a source that cannot tell without being read."""
        return None

    def lost(self, loads: Sequence[Load]) -> list[tuple[Load, str]]:
        """Lists those of these loads whose input cannot be had again, each with what it would need."""
        return [(load, f"{load.delivery} as it was on {load.at:%Y-%m-%d}") for load in loads]

    def lost_present(self) -> list[tuple[Load, str]]:
        """Gives the last load as lost if the source can show only its present content, and that is not wanted."""
        return []

    def can_give(self, files: Mapping[str, str], date: datetime | None) -> bool:
        """Whether it can give the rows of a delivery that came another way. `files` are digests by path."""
        return False

    def require_input(self, loads: Sequence[Load]) -> None:
        """Raises `Refused` if something else than lost input keeps these loads from being made again."""
        dataset = self.spec.dataset
        if dataset and loads and not dataset.connection.active:
            raise Refused(
                f"Reloading {self.spec.name} needs the connection '{dataset.connection.name}'. "
                "Make it active in settings.toml."
            )

    def record_findings(self) -> None:  # noqa: B027
        """Stores what `pending` has learnt that spares later runs some work. The table is locked."""

    @property
    def history(self) -> History:
        return self.ledger.history(self.spec.name)
