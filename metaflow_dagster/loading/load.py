"""Applies one delivery to one table, in one transaction."""

import time
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

from metaflow_dagster.conform.drift import find_drift
from metaflow_dagster.conform.mapping import Mapping, bind
from metaflow_dagster.errors import Held
from metaflow_dagster.frames.names import value_field
from metaflow_dagster.frames.reading import Reading
from metaflow_dagster.ledger.records import Load, drift_of, drift_texts, schema_of, schema_texts
from metaflow_dagster.loading.checks import TableChecks, as_recorded
from metaflow_dagster.loading.combined_writer import CombinedWriter
from metaflow_dagster.loading.file_writer import FileWrite
from metaflow_dagster.loading.guards import DamageGuards
from metaflow_dagster.loading.intake import BadRows, Intake
from metaflow_dagster.loading.left_out import StoredValues
from metaflow_dagster.loading.merge_writer import MergeWriter
from metaflow_dagster.loading.references import References
from metaflow_dagster.loading.results import CheckResult, LoadResult
from metaflow_dagster.loading.row_writer import AppendWriter, ConsolidateWriter, ReplaceWriter, RowWriter
from metaflow_dagster.loading.writer import Writer, Written, counts_of
from metaflow_dagster.metadata.specs import ColumnSpec, Selector, TableSpec
from metaflow_dagster.sources.base import Delivery, OpenDelivery
from metaflow_dagster.sources.future import guard_date
from metaflow_dagster.sources.registry import Sources
from metaflow_dagster.tables.erased_keys import former_keys
from metaflow_dagster.tables.erasures import Erasures, erasures_in_force
from metaflow_dagster.tables.migration import migrate, migrate_relatives
from metaflow_dagster.tables.sensitivity import sensitivity
from metaflow_dagster.tables.table import Table
from metaflow_dagster.tables.transaction import LoadTransaction

_WRITERS: dict[str, type[Writer]] = {
    "merge": MergeWriter,
    "append": AppendWriter,
    "replace": ReplaceWriter,
    "consolidate": ConsolidateWriter,
}


def writer_for(spec: TableSpec) -> Writer:
    """Gives the writer for the table's kind of load."""
    return _WRITERS[spec.load](spec)


def new_record(txn: LoadTransaction, spec: TableSpec, delivery: Delivery) -> Load:
    """Starts the ledger's record of a delivery."""
    stamp = txn.stamp
    return Load(
        stamp.load_id,
        spec.name,
        delivery.name,
        "loaded",
        at=delivery.time or stamp.time,
        loaded_at=stamp.time,
        source=delivery.source,
        dated=delivery.date is not None,
        parameters=dict(delivery.parameters),
        upstream=dict(delivery.upstream),
        again=bool(txn.keeping_keys),
    )


@dataclass
class DeliveryLoad:
    """Reads, converts, checks and writes one delivery, and records the load.

    `record` fills up as the load goes on, so that it tells what was seen even if the delivery is held.
    """

    txn: LoadTransaction
    spec: TableSpec
    delivery: Delivery
    accepted: Collection[str]
    sources: Sources
    progress: Callable[[int], None]
    write_before_validation: bool
    is_last: bool  # of the table's pending deliveries
    combined: CombinedWriter | None = None  # which merges it later, together with others
    record: Load = field(init=False)

    def __post_init__(self) -> None:
        self.record = new_record(self.txn, self.spec, self.delivery)
        self._history, self._writer = self.txn.ledger.history(self.spec.name), writer_for(self.spec)

    def run(self) -> LoadResult:
        """Makes the load inside the caller's transaction. Raises `Held` if the delivery cannot be loaded right."""
        started, obstacle = time.perf_counter(), self.delivery.obstacle
        if obstacle and obstacle.guard not in self.accepted:
            raise obstacle
        migrate_relatives(self.txn, self.spec)
        with ExitStack() as resources:
            source = self.sources.of(self.spec)
            opened = OpenDelivery(self.delivery, self.record, self.txn, self.accepted, resources)
            guard_date(self.spec, opened)
            reading = source.open(opened)
            self.record.run_parameters = source.run_parameters(self.delivery)
            self._note_schema(reading)
            intake = self._intake(opened, source.new_rows(opened, reading))
            guards = DamageGuards(opened, reading, intake)
            intake.once_read = guards.once_read
            written = self._write(opened, intake)
            guards.once_written(written)
            self._quarantine(intake)
        self.is_last &= not opened.has_more
        written.tally.notes += opened.notes
        checks = self._check(reading.place)
        self._record(opened.delivery, intake, written)
        record, tally, seconds = self.record, written.tally, time.perf_counter() - started
        report = (drift_of(record.drift), tuple(self.txn.ddl), tuple(tally.notes), tuple(tally.examples))
        return LoadResult(record.id, record.table, record.delivery, record.at, record.counts, *report, seconds, checks)

    def _note_schema(self, reading: Reading) -> None:
        """Records the source's columns, and how they differ from the last delivery's."""
        before = self._history.last_schema(self.delivery.source)
        self.record.schema = schema_texts(reading.columns) if reading.columns else before
        if self.record.schema is None and self.spec.later_sources:  # or it would repeat another source's
            self.record.schema = []
        if before and before != self.record.schema and not (self.txn.reloading and self.delivery.corrects):
            self.record.drift = drift_texts(find_drift(schema_of(before), reading.columns))

    def _intake(self, opened: OpenDelivery, reading: Reading) -> Intake:
        """Maps the source's columns onto the table's, and gives the table the columns that the delivery brings."""
        spec, txn = keyed(replace(self.spec, **opened.table_settings), opened.primary_key, reading.place), self.txn
        parts = {column.name: txn.key_parts(column.references or "") for column in spec.references}
        audit = () if spec.target else txn.catalog.settings.audit_columns.values()
        names = [column.name for column in reading.columns]
        fed = _as_fed_by(txn, spec, self.delivery.source)
        marks = sensitivity(txn.catalog, txn.ledger, {fed.source_label: names})
        marked = marks.may_reach(spec.name)
        sensitive = [at for at, name in enumerate(names) if marked and marks.of_source_column(fed.source_label, name)]
        stored, stores_nul = txn.planner(spec).stored_types(), bool(spec.target) or txn.warehouse.stores_nul
        mapping = bind(fed, reading, stored, parts, audit, self.accepted, sensitive, stores_nul)
        if self.combined:
            self.combined.make_room(mapping.columns)
        table = migrate(txn, spec, marks.applied(spec.name, mapping.columns) if marked else mapping.columns)
        references = References(txn, table, set(map(value_field, mapping.absent)), self.accepted)
        bad = BadRows(spec, reading, mapping, self.accepted, opened.spool())
        erasures = self._erasures(table, reading, mapping)
        early = self.write_before_validation
        intake = Intake(table, reading, mapping, references, bad, erasures, opened.spool(), self.progress, early)
        if opened.left_out:
            intake.stored_values = StoredValues(opened.left_out, table, reading, mapping, references)
        return intake

    def _erasures(self, table: Table, reading: Reading, mapping: Mapping) -> Erasures:
        """Gives the erasures that this delivery's rows must be blanked for."""
        if not self._history.erasures:
            return Erasures((), ())
        sensitive = {f: mapping.sources_of(c.name) for f, c in table.columns.items() if c.sensitive and not c.key}
        in_force = erasures_in_force(self._history, table.schema.renamed, sensitive)
        former = former_keys(self.txn, table, self.delivery.source, reading, in_force)
        return Erasures([erasure for _, erasure in in_force], list(former))

    def _write(self, opened: OpenDelivery, intake: Intake) -> Written:
        if self.combined and not intake.table.created:
            return self.combined.write(opened, intake)
        if not self.spec.target:
            return self._writer.write(opened, intake)
        assert isinstance(self._writer, RowWriter)
        return FileWrite(self._writer, opened, intake, self.sources.targets).run(self.sources.connections.parameters)

    def _check(self, place: str) -> tuple[CheckResult, ...]:
        """Runs checks.csv on the table as this load would leave it."""
        own = self.spec.for_source(self.delivery.source)
        checks = TableChecks(own, self.sources, [name for name, *_ in self.record.schema or ()])
        results, hold = checks.of_load(place, self.accepted, self.is_last)
        self.record.checks = as_recorded(results)
        if hold:
            raise hold
        return tuple(results)

    def _quarantine(self, intake: Intake) -> None:
        sensitive = intake.mapping.sensitive_sources
        intake.bad.quarantine(self.txn.warehouse, self.record.id, lambda r: intake.erasures.blank_rejects(r, sensitive))

    def _record(self, delivery: Delivery, intake: Intake, written: Written) -> None:
        """Completes the ledger's record, writes it, and deletes undo data that is now too old."""
        record, corrects, tally, floor = self.record, delivery.corrects, written.tally, self._history.undo_floor
        record.counts = counts_of(intake.table.spec, tally, intake.read, intake.bad.rows.rows, self.txn.inferred)
        record.scope, record.output = written.scope, written.output
        renewed = not self._history.version or bool(corrects or self.txn.reloading)
        record.changed = tally.changed or (renewed and not self.spec.target)
        record.outcome = "outdated" if delivery.outdated else "loaded"
        record.corrects = tuple(load.id for load in corrects)
        record.origin = min((self._history.origin(load.id) for load in corrects), default=0)
        record.fields = [name for name in intake.table.columns if name not in intake.absent]
        record.accepted = tuple(sorted(self.accepted))
        written_as = intake.mapping.as_written(self.spec) if self.spec.keeps_text else {}
        record.as_written = {name: list(notation) for name, notation in written_as.items()}
        names_unmapped = intake.mapping.unmapped and self.spec.on_drift != "ignore"
        if names_unmapped and all(load.source != delivery.source for load in self._history.standing):
            tally.notes.append(f"Nothing maps the source's {', '.join(map(repr, intake.mapping.unmapped))}.")
        self._forget_old_undo_data()
        self.txn.finish(record)
        self._writer.prune(self.txn.ledger, floor)

    def _forget_old_undo_data(self) -> None:
        """Deletes the undo data of all but the last few loads. A reload keeps none."""
        floor = self._history.undo_floor
        if self.txn.reloading:
            self.record.undo_floor = self.record.id
            return self._forget_undo(self.record.id)
        undoable = [load.id for load in self._history.settled if load.id > floor and load.outcome == "loaded"]
        if too_old := undoable[: max(0, len(undoable) + 1 - self._writer.undo_depth)]:
            self.record.undo_floor = too_old[-1]
            self._forget_undo(too_old[-1])

    def _forget_undo(self, floor: int) -> None:
        """Deletes the undo data of the loads up to `floor`, but keeps the window that a watermark still needs."""
        loads = [*self._history.standing, self.record] if self.spec.later_sources else []
        of_the_first = max((load.id for load in loads if not load.source and load.id <= floor), default=None)
        self.txn.blobs(self.spec.name).forget_undo(floor, of_the_first)


def keyed(spec: TableSpec, primary_key: tuple[str, ...], place: str) -> TableSpec:
    """Gives a merge with no business key of its own the source's primary key."""
    if spec.load != "merge" or spec.business_key:
        return spec
    if not primary_key:
        raise Held(f"{spec.place}: {place} has no primary key. Name the business key of {spec.name} in columns.csv.")
    columns = list(spec.columns)
    for name in primary_key:
        _make_key(columns, name)
    return replace(spec, columns=tuple(columns))


def _make_key(columns: list[ColumnSpec], name: str) -> None:
    """Marks the column that maps this source column as part of the business key, or adds one."""
    source = ((Selector("name", name),),)
    for position, column in enumerate(columns):
        if str(column.source).casefold() == str(source).casefold() and not column.key:
            columns[position] = replace(column, key="business", scd=1)
            return
    columns.append(ColumnSpec(name, key="business", source=source))


def _as_fed_by(txn: LoadTransaction, spec: TableSpec, source: str) -> TableSpec:
    """Gives the spec by which to map a delivery from one of a table's several sources.

    It has all the table's columns. Those of the other sources match nothing, so the delivery simply lacks them.
    """
    if not spec.later_sources:
        return spec
    own = spec.for_source(source)
    fed = {column.name: column for column in own.columns}
    typed = {column.name: column for column in txn.planner(spec).declared_columns()}
    names = [*(column.name for column in spec.columns), *(typed if source else ())]  # `*` brings from the first
    columns = (fed.get(name) or _unfed(txn, typed[name]) for name in dict.fromkeys(names) if name in fed | typed)
    return replace(own, columns=tuple(columns))


def _unfed(txn: LoadTransaction, column: ColumnSpec) -> ColumnSpec:
    """Makes a column of another source optional, with no source column to match."""
    parts = len(txn.key_parts(column.references)) if column.references else 1
    return replace(column, source=((),) * parts, expression=None, optional=True, required=False)
