"""Applies one delivery to one table, in one transaction."""

import time
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

from metaflow_dagster.conform.drift import find_drift
from metaflow_dagster.conform.mapping import bind
from metaflow_dagster.frames.names import value_field
from metaflow_dagster.frames.reading import Reading
from metaflow_dagster.loading.deliveries import queries
from metaflow_dagster.loading.deliveries.delivery import Delivery
from metaflow_dagster.loading.deliveries.digests import digest_of
from metaflow_dagster.loading.deliveries.readings import Opener
from metaflow_dagster.loading.deliveries.sources import Sources
from metaflow_dagster.loading.fingerprint import mapping_fingerprint
from metaflow_dagster.loading.keying import keyed
from metaflow_dagster.loading.ledger.records import Load, drift_of, drift_texts, schema_of, schema_texts
from metaflow_dagster.loading.outputs import Outputs
from metaflow_dagster.loading.results import Counts, LoadResult
from metaflow_dagster.loading.tables.work import Work
from metaflow_dagster.loading.writing.adding import add_rows
from metaflow_dagster.loading.writing.bad_rows import BadRows
from metaflow_dagster.loading.writing.erasures import Erasures
from metaflow_dagster.loading.writing.intake import Intake
from metaflow_dagster.loading.writing.merging import Merging
from metaflow_dagster.loading.writing.publishing import Publishing
from metaflow_dagster.loading.writing.references import References
from metaflow_dagster.loading.writing.repeats import Digesting, past_earlier_rows, past_reloaded_rows, refuse_copy
from metaflow_dagster.loading.writing.tally import Tally
from metaflow_dagster.metadata.specs import TableSpec

if TYPE_CHECKING:
    from metaflow_dagster.loading.deliveries.watermark import Watermark

UNDO_DEPTH = {"merge": 10, "append": 10, "replace": 1, "consolidate": 1}


def new_record(work: Work, spec: TableSpec, delivery: Delivery) -> Load:
    stamp = work.stamp
    return Load(
        stamp.load_id,
        spec.name,
        delivery.name,
        "loaded",
        at=delivery.time or stamp.time,
        loaded_at=stamp.time,
        dated=delivery.date is not None,
        parameters=dict(delivery.parameters),
        upstream=dict(delivery.upstream),
        again=bool(work.reloading),
    )


@dataclass
class Loading:
    """`record` fills up as the load goes on, so that it tells what was seen even if the delivery is held."""

    work: Work
    spec: TableSpec
    delivery: Delivery
    accepted: Collection[str]
    sources: Sources
    outputs: Outputs
    progress: Callable[[int], None]
    hurries: bool
    record: Load = field(init=False)

    def __post_init__(self) -> None:
        self.record = new_record(self.work, self.spec, self.delivery)
        self._history = self.work.ledger.history(self.spec.name)

    def run(self) -> LoadResult:
        started, obstacle = time.perf_counter(), self.delivery.obstacle
        if obstacle and obstacle.guard not in self.accepted:
            raise obstacle
        with ExitStack() as stack:
            opener = Opener(self.work, self.sources, self.outputs, stack)
            source = self._read(opener)
            self._note_schema(source)
            intake = self._intake(self._without_repeats(source, opener), opener)
            tally = self._write(intake, opener)
            self._quarantine(intake)
            digests = opener.digests()
        self.record.files = {f.path: self.sources.mark(self.spec, f, digests[f.path]) for f in self.delivery.files}
        self._record(intake, tally)
        record, seconds = self.record, time.perf_counter() - started
        report = (drift_of(record.drift), tuple(self.work.ddl), tuple(tally.notes), tuple(tally.examples))
        return LoadResult(record.id, record.table, record.delivery, record.at, record.counts, *report, seconds)

    def _read(self, opener: Opener) -> Reading:
        spec = self.spec
        if spec.source_table:
            return opener.table(self.work.catalog.table(spec.source_table), self.delivery)
        assert spec.dataset
        if spec.dataset.holds_files:
            return opener.files(spec, self.delivery)
        if not queries.is_query(spec):
            return opener.database(spec, self._watermark().since if spec.watermark else None)
        reading = opener.query(spec)
        if queries.changes_unseen(spec, self.work.catalog, self.sources.parameters):
            self.record.digest = digest_of(reading.chunks(), len(reading.columns))
        return reading

    def _watermark(self) -> "Watermark":
        from metaflow_dagster.loading.deliveries.watermark import Watermark

        parameters = queries.used_parameters(self.spec, self.sources.parameters)
        return Watermark(self.spec, self._history, self.delivery, parameters)

    def _note_schema(self, reading: Reading) -> None:
        before = self._history.records[-1].schema if self._history.records else None
        self.record.schema = schema_texts(reading.columns) if reading.columns else before
        if before and before != self.record.schema and not (self.work.reloading and self.delivery.corrects):
            self.record.drift = drift_texts(find_drift(schema_of(before), reading.columns))

    def _without_repeats(self, reading: Reading, opener: Opener) -> Reading:
        if self.spec.watermark:
            blobs = self.work.blobs(self.spec.name)
            reading, self.record.mark = self._watermark().new_rows(reading, opener.spool(), blobs)
            self.delivery = replace(self.delivery, newer=self._watermark().newer(reading))
        elif self.spec.load == "append" and self.delivery.files:
            reading = Digesting(reading, self.delivery.last_record)
            if self.work.reloading:
                self.delivery = past_reloaded_rows(self.spec, self.delivery, reading, self._history)
            else:
                self.delivery = past_earlier_rows(self.spec, self.delivery, reading, self.accepted)
        return reading

    def _intake(self, reading: Reading, opener: Opener) -> Intake:
        spec, work = keyed(self.spec, opener.primary_key, reading.place), self.work
        evolution = work.evolution(spec)
        parts = {column.name: work.key_parts(column.references or "") for column in spec.references}
        audit = () if spec.target else work.catalog.settings.audit_columns.values()
        mapping = bind(spec, reading, evolution.stored_types(), parts, audit, accepted=self.accepted)
        table = work.open(evolution, mapping.columns)
        references = References(work, table, set(map(value_field, mapping.absent)), self.accepted)
        bad = BadRows(spec, reading, mapping, self.accepted, opener.spool())
        erasures = Erasures(self._history, table.design.renamed)
        return Intake(table, reading, mapping, references, bad, erasures, opener.spool(), self.progress, self.hurries)

    def _write(self, intake: Intake, opener: Opener) -> Tally:
        if self.spec.load == "merge":
            merging = Merging(self.work, intake, self.delivery, self.accepted, opener.spool)
            self.record.scope = merging.run()
            return merging.tally
        if not self.spec.target:
            check = partial(self._note_rows, intake.reading)
            return add_rows(self.work, intake, self.delivery, self.accepted, opener.spool, check)
        intake.take()
        self._note_rows(intake.reading)
        publishing = Publishing(self.work, intake, self.delivery, self.accepted, self.outputs)
        tally, self.record.output = publishing.run(self.sources.parameters)
        return tally

    def _note_rows(self, reading: Reading) -> None:
        if not isinstance(reading, Digesting):
            return
        if not self.work.reloading:
            refuse_copy(self.spec, self.delivery, reading, self._history, self.accepted)
        self.record.records, self.record.digest = reading.records, reading.digest
        self.record.extends = bool(self.delivery.extends)

    def _quarantine(self, intake: Intake) -> None:
        sensitive = intake.mapping.sensitive_sources
        intake.bad.quarantine(
            self.work.warehouse, self.record.id, lambda r: intake.erasures.blank_rejects(r, sensitive)
        )

    def _record(self, intake: Intake, tally: Tally) -> None:
        record, corrects = self.record, self.delivery.corrects
        record.counts = self._counts(intake, tally)
        renewed = not self._history.version or bool(corrects or self.work.reloading)
        record.changed = tally.changed or (renewed and not self.spec.target)
        record.outcome = "outdated" if self.delivery.outdated else "loaded"
        record.corrects = tuple(load.id for load in corrects)
        record.origin = min((self._history.origin(load.id) for load in corrects), default=0)
        record.fields = [name for name in intake.table.columns if name not in intake.absent]
        record.mapping, record.accepted = mapping_fingerprint(self.spec), tuple(sorted(self.accepted))
        if intake.mapping.unmapped and not self._history.last:
            tally.notes.append(f"Nothing maps the source's {', '.join(map(repr, intake.mapping.unmapped))}.")
        self._prune_undo()
        self.work.finish(record)

    def _counts(self, intake: Intake, tally: Tally) -> Counts:
        rejected = intake.bad.rows.rows
        written = tally.inserted + tally.updated + (tally.deleted if self.spec.deletes_where else 0)
        changes = tally.inserted, tally.updated, tally.deleted
        ignored = max(0, intake.read - rejected - written)
        return Counts(intake.read, *changes, ignored, rejected, self.work.inferred, tally.corrected)

    def _prune_undo(self) -> None:
        floor = self._history.undo_floor
        if self.work.reloading:
            self.record.undo_floor = self.record.id
            return self.work.blobs(self.spec.name).forget_undo(self.record.id)
        undoable = [load.id for load in self._history.settled if load.id > floor and load.outcome == "loaded"]
        if too_old := undoable[: max(0, len(undoable) + 1 - UNDO_DEPTH[self.spec.load])]:
            self.record.undo_floor = too_old[-1]
            self.work.blobs(self.spec.name).forget_undo(too_old[-1])
