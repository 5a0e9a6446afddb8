"""`changes=log`: a PostgreSQL table that is copied once, and then followed in the server's log.

Each load's record says how far the table has come, and commits with its rows. Reading the log never moves the slot.
It moves as a run begins, up to what all its tables have committed, so the last run's loads can still be undone.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from threading import Lock
from typing import Any, TypeVar

import polars as pl

from metaflow_dagster.conform.mapping import bind
from metaflow_dagster.datasets.databases import DatabaseReading, names
from metaflow_dagster.datasets.databases.base import ReadRequest, TableName
from metaflow_dagster.datasets.databases.log import rows
from metaflow_dagster.datasets.databases.log.backlog import Backlog, BacklogPart, read_log
from metaflow_dagster.datasets.databases.log.decoding import Changes
from metaflow_dagster.datasets.databases.log.logged_table import LoggedTable, activity, describe, full_identity
from metaflow_dagster.datasets.databases.log.position import NEW_COPY, Position
from metaflow_dagster.datasets.databases.log.server import LogServer
from metaflow_dagster.errors import Held, Refused, Unavailable, command
from metaflow_dagster.frames.reading import Reading, SourceColumn
from metaflow_dagster.ledger.history import History
from metaflow_dagster.ledger.records import Load
from metaflow_dagster.metadata.placeholders import fill_known
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.sources.base import Context, Delivery, LeftOut, OpenDelivery
from metaflow_dagster.sources.connections import Connections
from metaflow_dagster.sources.databases import PolledSource, used_parameters
from metaflow_dagster.sources.query_faults import masked_if_it_fails
from metaflow_dagster.sources.slots import (
    Slot,
    committed,
    held_back,
    mark_of,
    new_slot,
    release_slot,
    slot_of,
    slot_users,
)
from metaflow_dagster.tables.transaction import LoadTransaction

Result = TypeVar("Result")
Mark = Mapping[str, Any]  # see `Load.log`

_TICK = timedelta(microseconds=1)


@dataclass
class _Copy:
    """A read of the whole table, with the position in the log from which to follow it."""

    reading: DatabaseReading
    table: LoggedTable
    position: Position
    note: str


@dataclass
class _Work:
    """What a run has fetched for one table: a backlog, a copy, or the one and then the other."""

    steps: list[tuple[Mark | None, BacklogPart | _Copy]]  # each with the table's mark before it
    backlog: Backlog | None = None
    then: _Copy | None = None  # follows the backlog's last part

    def next_after(self, mark: Mark | None) -> BacklogPart | _Copy | None:
        """Gives the step for a table that stands at this mark, if there is one.

        A load that was rolled back has left the mark as it was, and so gets the same step again.
        """
        return next((step for before, step in self.steps if before == mark), None)


@dataclass
class _Shared:
    """What the tables of one connection share during a run."""

    lock: Lock = field(default_factory=Lock)
    slot: Slot | None = None  # set once the slot has been moved
    visible: int = 0  # every transaction that committed before this LSN can be seen by now
    work: dict[str, _Work] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Feed:
    """A reading of changes, with all its columns or only the table's own."""

    reading: DatabaseReading
    place: str
    columns: tuple[SourceColumn, ...]

    def chunks(self) -> Iterator[pl.DataFrame]:
        return self.reading.chunks()

    def locate(self, records: Sequence[int]) -> list[str]:
        return [f"{self.place}, logged change {record + 1}" for record in records]


class LogSource(PolledSource):
    """A PostgreSQL table with changes=log. A delivery is a copy of it, or some transactions from the log."""

    def __init__(self, spec: TableSpec, context: Context) -> None:
        super().__init__(spec, context)
        assert spec.dataset
        self._dataset, self._connection = spec.dataset, spec.dataset.connection
        self._parameters = {**self.connections.parameters, **spec.parameters}
        self._path = fill_known(spec.dataset.path, self._parameters)
        self._place = f"{self._connection.name}:{self._path}"
        self._shared: _Shared = context.memo.setdefault(f"log of {self._connection.name}", _Shared())

    def pending(self) -> list[Delivery]:
        return super().pending() or ([Delivery(self._delivery_name)] if self.has_more else [])

    @property
    def has_more(self) -> bool:
        work, mark = self._shared.work.get(self.spec.name), mark_of(self.history)
        return work is not None and work.steps[0][0] != mark and work.next_after(mark) is not None

    def _ask(self, question: Callable[[LogServer], Result]) -> Result:
        with masked_if_it_fails(self.spec.name, self.context):
            return self.connections.databases.log(self._connection, self._path, question)

    def _table_name(self, server: LogServer) -> TableName:
        return names.find_table(server.source, self._dataset.path, self._parameters)

    def _request(self, table: LoggedTable) -> ReadRequest:
        return ReadRequest(table.name, self._parameters, self.spec.where, null_values=self._dataset.null_values)

    @property
    def _or_copy(self) -> str:
        return (
            f"`{command('accept', self.spec.name)}` takes a new copy of the table and follows the log from there. "
            "The stored history stays, and lacks the versions between the last load and the copy."
        )

    # Before the load's transaction: the slot

    def prepare(self, accepted: Collection[str] | None) -> None:
        """Makes the slot if a copy is due, and on a run's first load moves it past what all its tables have."""
        if not self._connection.active:
            return
        with self._shared.lock:
            if self._shared.slot is None or slot_of(self.history) != self._shared.slot or self._gives_up(accepted):
                self._ask(lambda server: self._prepare(server, accepted))

    def _gives_up(self, accepted: Collection[str] | None) -> bool:
        """Whether the table goes on without the log since its last load, if it must."""
        return accepted is None or NEW_COPY in accepted or self._was_skipped or not self._mark

    @property
    def _was_skipped(self) -> bool:
        return any(load.outcome == "skipped" for load in self.history.settled[-1:])

    @property
    def _mark(self) -> Mark | None:
        return mark_of(self.history)

    def _prepare(self, server: LogServer, accepted: Collection[str] | None) -> None:
        server.require_set_up(needs_a_slot=False)
        table = describe(server, self._table_name(server))
        identity, users = server.identity(), slot_users(committed(self.ledger))
        slot = next((slot for slot in users if slot.server == identity), new_slot(self.catalog.settings, identity))
        if self._gives_up(accepted):
            if not self.spec.business_key and table.primary_key:
                table.require_key(table.primary_key)
            self._join(slot)
            server.create_slot(slot.name)
        elif (self._mark or {}).get("server") == identity:
            self._join(slot)
        if self._shared.slot is None:
            self._move(server, slot, users.get(slot, {}))

    def _join(self, slot: Slot) -> None:
        """Notes in the ledger that the table uses this slot, and releases any that it used before."""
        entry = {"connection": self._connection.name, "server": slot.server, "slot": slot.name}
        if entry.items() <= (self.history.log or {}).items():
            return
        if slot_of(self.history) != slot:
            self._shared.notes += filter(
                None, [release_slot(self.catalog, self.ledger, self.connections, self.spec.name)]
            )
        with self.ledger.transaction():
            txn = LoadTransaction(self.catalog, self.ledger, self.spec.name)
            txn.finish(replace(txn.event(self.spec.name, "altered"), log=entry))

    def _move(self, server: LogServer, slot: Slot, users: Mapping[str, History]) -> None:
        """Moves the slot up to the earliest mark of its tables, so that the server can free the log before it.

        A table that is taking a copy has no mark yet, and stops the slot. One that is held for it does not.
        """
        state, shared = server.slot(slot.name), self._shared
        marks = {name: _lsn_in(slot, mark_of(history)) for name, history in users.items()}
        oldest = state.lsn if state and state.lsn else 1
        if needed := [lsn for name, lsn in marks.items() if lsn >= oldest or not self.ledger.hold(name)]:
            server.advance_slot(slot.name, min(needed))
        shared.slot, shared.visible = slot, max(marks.values(), default=0)
        shared.notes += filter(None, [held_back(self.catalog, users)])

    def require_undoable(self, load: Load) -> None:
        earlier = self.history.standing[-2:-1]
        if not (earlier and (mark := earlier[0].log) and load.log):
            return
        if self._ask(lambda server: _gap(server, mark)):
            raise Refused(
                f"The server no longer has the changes of that load of {self.spec.name}, so undoing it would lose "
                "them: its log is given up as the next run begins. To bring the rows in line with the source and the "
                f"seeds, use `{command('reload', self.spec.name)}`."
            )

    # In the load's transaction: the delivery

    def open(self, opened: OpenDelivery) -> Reading:
        mark, shared = self._mark, self._shared
        with shared.lock:
            work = shared.work.get(self.spec.name)
            if not (work and work.next_after(mark)) or self._must_copy(opened):
                work = shared.work[self.spec.name] = self._ask(lambda server: self._fetch(server, opened))
            opened.notes += shared.notes
            shared.notes.clear()
        step = work.next_after(mark)
        if isinstance(step, _Copy):
            return self._open_copy(opened, step)
        assert step and mark and work.backlog
        return self._open_part(opened, work, work.backlog, step, mark)

    def new_rows(self, opened: OpenDelivery, reading: Reading) -> Reading:
        """Adds the columns that the log gives. Like a path's {date}, they feed only what asks for them."""
        if not isinstance(reading, _Feed):
            return reading
        added = (replace(column, origin="date") for column in reading.reading.columns[len(reading.columns) :])
        return replace(reading, columns=(*reading.columns, *added))

    def _must_copy(self, opened: OpenDelivery) -> bool:
        """Whether a copy is called for that the rows fetched together with other tables' would lack."""
        return NEW_COPY in opened.accepted or self._was_skipped or bool(opened.delivery.rereads)

    def _fetch(self, server: LogServer, opened: OpenDelivery) -> _Work:
        """Fetches what the table needs next: the changes since its mark, or a new copy if the log cannot serve."""
        mark, name = self._mark, self.spec.name
        server.require_set_up(needs_a_slot=False)
        if not mark or NEW_COPY in opened.accepted or self._was_skipped or name in self.reload.rekeyed:
            return self._fetch_copy(server, follow=False)
        if gap := _gap(server, mark):
            if name not in self.reload.tables:
                raise Held(f"{gap} {self._or_copy}", NEW_COPY)
            return self._fetch_copy(server, follow=False)
        if name in self.reload.tables:
            return self._fetch_copy(server, follow=self.ledger.warehouse.describe(name) is not None)
        return self._fetch_changes(server, mark) or self._fetch_copy(server, follow=True)

    def _fetch_changes(self, server: LogServer, mark: Mark) -> _Work | None:
        """Reads the log for this table and the others of its slot. None if this one needs a new copy as well."""
        moment, backlogs = server.begin_snapshot(), {}
        for source in [self, *self._others(mark)]:
            with suppress(*() if source is self else (Held, Unavailable)):
                table, own = describe(server, source._table_name(server)), source._mark or {}
                if not source._has_changed_unlogged(table, own):
                    backlogs[source.spec.name] = own, Backlog(table, Position.of(own), moment)
            if self.spec.name not in backlogs:
                return None
        self._read_log(server, mark, [backlog for _, backlog in backlogs.values()])
        for name, (own, backlog) in backlogs.items():
            # The catalog cannot tell whether a new column had another name at first.
            if len(backlog.table.columns) > len(own["table"]["columns"]) and backlog.names_other_columns():
                self._shared.work.pop(name, None)
            elif own is mark or not _gap(server, own):
                self._shared.work[name] = _Work([(own, backlog.part(0))], backlog)
        return self._shared.work.get(self.spec.name)

    def _others(self, mark: Mark) -> Iterator["LogSource"]:
        """Lists the tables that will probably ask for the same log in this run."""
        for spec in self.catalog.tables.values():
            is_new = spec.name != self.spec.name and spec.name not in self._shared.work
            if spec.changes and spec.active and is_new and not self.ledger.hold(spec.name):
                other = LogSource(spec, self.context)
                if other._shared is self._shared and _lsn_in(Slot(mark["server"], mark["slot"]), other._mark):
                    yield other

    def _has_changed_unlogged(self, table: LoggedTable, mark: Mark) -> bool:
        return table.changed_unlogged(mark["table"]) or mark["parameters"] != self._run_parameters

    @property
    def _run_parameters(self) -> dict[str, str]:
        return used_parameters(self.spec, self.connections.parameters)

    def _read_log(self, server: LogServer, mark: Mark, backlogs: Sequence[Backlog]) -> None:
        for backlog in backlogs:
            self.connections.callback(backlog.close)
        read_log(server, mark["slot"], backlogs[0].moment, backlogs)
        if gap := _gap(server, mark):  # something else may have moved the slot meanwhile
            raise Held(f"{gap} {self._or_copy}", NEW_COPY)

    def _fetch_copy(self, server: LogServer, follow: bool) -> _Work:
        """Copies the table. To `follow` is to take first the logged changes that the copy's snapshot sees."""
        name, mark, slot = self._table_name(server), self._mark, self._shared.slot
        state = server.slot(slot.name) if slot else None
        moment = server.begin_snapshot(to_copy=name)
        table, backlog, note = describe(server, name), None, ""
        start = Position(max(self._shared.visible, (state and state.lsn) or 0), moment.time)
        if mark and follow and mark["table"]["oid"] == table.oid:
            self._read_log(server, mark, [backlog := Backlog(table, Position.of(mark), moment)])
            start = replace(start, lsn=backlog.complete_before)
            if self.spec.name not in self.reload.tables:
                note = "Its source may have changed in a way that the log does not tell, so it was copied again."
        elif mark:
            note = f"This is a new copy. The history lacks any versions between {mark['time'][:19]} and it."
        reading = self.connections.enter_context(rows.read_copy(server, table, self._request(table), self._place))
        copy = _Copy(reading, table, start.moved(0, moment.time, moment.written, moment.snapshot), note)
        if backlog and backlog.has_changes:
            return _Work([(mark, backlog.part(0))], backlog, then=copy)
        return _Work([(mark, copy)])

    def _open_copy(self, opened: OpenDelivery, copy: _Copy) -> Reading:
        """Opens a copy as a snapshot, at a time after all that the table has had."""
        self._key(opened, copy.table)
        opened.resources.push(lambda failed, *_: None if failed else copy.reading.close())
        last, mark = self.history.last, self._mark
        earlier = [*([last.at] if last else []), *([Position.of(mark).time] if mark else [])]
        position = replace(copy.position, time=max([copy.position.time, *(time + _TICK for time in earlier)]))
        opened.table_settings = {"deletes_missing": not self.spec.deletes_where}
        opened.notes += filter(None, [copy.note])
        self._record(opened, position, copy.table, complete=True, extra={"is_copy": True})
        return copy.reading

    def _open_part(self, opened: OpenDelivery, work: _Work, backlog: Backlog, part: BacklogPart, mark: Mark) -> Reading:
        """Opens one part of the backlog as a change feed, and queues the step that follows it."""
        table, moment, position = backlog.table, backlog.moment, Position.of(mark)
        remedy = f"Run `{full_identity(table.heaps)}` at the source, so that it logs whole rows. Then {self._or_copy}"
        key = self._key(opened, table)
        with closing(Changes(table, key, mark["table"], mark.get("begun", ()), position.time)) as changes:
            for lines in backlog.lines(part):
                changes.add(lines)

            def read(server: LogServer) -> DatabaseReading:
                feed = rows.ChangeRows(server, table, self._request(table), changes, remedy)
                left_out = LeftOut(feed.flags, feed.first_key, self._has_rejected, remedy, NEW_COPY)
                opened.left_out = left_out if feed.flags else None
                return feed.read(self._place)

            reading = opened.resources.enter_context(self._ask(read))
        deletes = " OR ".join(f"({each})" for each in (f'"{rows.DELETED}"', self.spec.deletes_where) if each)
        opened.table_settings = {
            "changed_at": rows.CHANGED_AT,
            "sequence": rows.SEQUENCE,
            "deletes_where": deletes,
            "deletes_missing": False,
        }
        position = position.moved(min(part.end, backlog.complete_before), changes.time, part.end, moment.snapshot)
        unfinished = {"table": mark["table"], "parameters": mark["parameters"], "begun": changes.begun}
        opened.has_more = bool(work.then) or not part.is_last
        self._record(opened, position, table, part.truncated_at is not None, unfinished if opened.has_more else {})
        if following := (work.then if part.is_last else backlog.part(part.end)):
            work.steps.append((opened.record.log, following))
        return _Feed(reading, self._place, reading.columns[: len(table.columns)])

    @property
    def _has_rejected(self) -> bool:
        """Whether a row has gone to quarantine since the last copy, and left its member's stored values behind."""
        for load in reversed(self.history.standing):
            if load.counts.rejected or (load.log or {}).get("is_copy"):
                return bool(load.counts.rejected)
        return False

    def _key(self, opened: OpenDelivery, table: LoggedTable) -> list[int]:
        """Gives the source columns that the business key is made from, if the log can follow them."""
        opened.primary_key, columns = table.primary_key, [column.name for column in table.columns]
        positions = [columns.index(name) for name in table.primary_key]
        if key := self.spec.business_key:
            parts = {column.name: opened.txn.key_parts(column.references) for column in key if column.references}
            typed = _Columns(self._place, tuple(SourceColumn(c.name.strip(), c.field.type) for c in table.columns))
            own = TableSpec(self.spec.name, self._dataset, columns=key, on_drift="ignore")
            positions = bind(own, typed, {}, parts, ()).positions
        try:
            if positions:
                table.require_key([columns[at] for at in positions])
        except Held as error:
            raise Held(f"{self._place}: {error}") from None
        return positions

    def _record(
        self, opened: OpenDelivery, position: Position, table: LoggedTable, complete: bool, extra: Mark
    ) -> None:
        """Gives the delivery its time, and notes in its record how far the table has then followed the log."""
        opened.delivery = replace(opened.delivery, complete=complete, first_loaded=position.time)
        opened.record.at = position.time
        opened.record.log = {
            **{name: (self.history.log or {}).get(name, "") for name in ("connection", "server", "slot")},
            **position.stored(),
            "table": table.shape,
            "parameters": self._run_parameters,
            **extra,
        }


@dataclass(frozen=True)
class _Columns:
    """A reading with no rows, to map."""

    place: str
    columns: tuple[SourceColumn, ...]

    def chunks(self) -> Iterator[pl.DataFrame]:
        return iter(())

    def locate(self, records: Sequence[int]) -> list[str]:
        return []


def _lsn_in(slot: Slot, mark: Mark | None) -> int:
    """Gives how far a table has come in this slot's log, or 0."""
    return int(mark["lsn"]) if mark and (mark["server"], mark["slot"]) == slot else 0


def _gap(server: LogServer, mark: Mark) -> str | None:
    """Says why the server cannot give the log from a table's mark on."""
    state, slot = server.slot(mark["slot"]), f"the replication slot {mark['slot']}"
    if server.identity() != mark["server"]:
        return f"this is another database than the one that had {slot}."
    if not state:
        return f"{slot} is gone, as after a failover or an upgrade, and with it the changes since the last load."
    if not state.works:
        return f"the server has given up the log that {slot} kept. Raise max_slot_wal_keep_size, or load more often."
    if (state.lsn or 0) > mark["lsn"]:
        return f"{slot} has moved past changes that the table lacks. It was made anew, or something else reads it."
    return None


def log_activity(spec: TableSpec, connections: Connections) -> str:
    """Gives a text that changes when the table has changes to load. It asks no slot, and costs little."""
    assert spec.dataset
    path = spec.dataset.path

    def look(server: LogServer) -> str:
        return activity(server, names.find_table(server.source, path, spec.parameters))

    return connections.databases.log(spec.dataset.connection, fill_known(path, spec.parameters), look)
