"""Sources that must be read to learn whether they have changed: a database's tables and queries."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import polars as pl

from metaflow_dagster.errors import Held, Refused, StillChanging
from metaflow_dagster.frames.names import RECORD, source_field
from metaflow_dagster.frames.reading import Reading
from metaflow_dagster.frames.spool import Spool
from metaflow_dagster.ledger.records import Load
from metaflow_dagster.metadata.placeholders import placeholder_names
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.sources.base import Delivery, OpenDelivery, Source
from metaflow_dagster.sources.connections import refuse_case_collisions
from metaflow_dagster.sources.file_checks import SPELLING, check_key_spellings
from metaflow_dagster.sources.future import hold_future_time
from metaflow_dagster.sources.query_faults import masked_if_it_fails
from metaflow_dagster.tables.definition import Definitions, Json
from metaflow_dagster.tables.source_changes import is_same_source

if TYPE_CHECKING:
    from metaflow_dagster.datasets.databases import DatabaseReading
    from metaflow_dagster.sources.watermark import Watermark


_OLD_MARK = "old_watermark"  # a guard
_CHOOSE_ROWS = [("source", name) for name in ("connection", "path", "query", "parameters")] + [
    ("table", "where"),
    ("table", "changes"),
]


@dataclass
class SpooledRemainder:
    """A `Remainder` that adds rows to the spool which holds the delivery."""

    chunks: Callable[..., Iterator[pl.DataFrame]]
    delivered: Spool

    def add(self, chunk: pl.DataFrame) -> None:
        if chunk.height:
            last = max((rows[RECORD][-1] for rows in self.delivered if rows.height), default=-1)
            self.delivered.append(chunk.with_columns(pl.col(RECORD) + last + 1))


class PolledSource(Source):
    """A source that is read once in each run that reads databases, from its watermark on if it has one."""

    def pending(self) -> list[Delivery]:
        dataset = self.spec.dataset
        assert dataset
        if not dataset.connection.active:
            return []
        refuse_case_collisions(self.spec, self.connections)
        delivery = Delivery(self._delivery_name)
        if self.reload.tables:
            return [self._read_again(delivery)] if self.reload.left(self.history) else []
        return [delivery] if self._is_due() else []

    @property
    def _delivery_name(self) -> str:
        assert self.spec.dataset
        return f"{self.spec.dataset.connection.name} ({self.spec.dataset.name})"

    def _is_due(self) -> bool:
        """Whether this run reads databases, and the table has not read or tried this one since the run's cut-off."""
        after, hold = self.context.read_databases_after, self.ledger.hold(self.spec.name)
        reads = [load.loaded_at for load in self.history.settled[-1:]] + ([hold.tried_at] if hold else [])
        return after is not None and all(read < after for read in reads)

    def _read_again(self, delivery: Delivery) -> Delivery:
        """Makes the delivery of a reload. Its rows are new to a merge, and replace those that `append` had."""
        left = self.reload.left(self.history)
        complete = self.spec.name in self.reload.rekeyed and (
            not self.spec.watermark or len(left) == len(self.history.standing)
        )
        return replace(delivery, corrects=left if self.spec.load == "append" else (), rereads=left, complete=complete)

    def new_rows(self, opened: OpenDelivery, reading: Reading) -> Reading:
        if not self.spec.watermark:
            return reading
        watermark, spool, blobs = self._watermark(opened.delivery), opened.spool(), opened.txn.blobs(self.spec.name)
        if _OLD_MARK not in opened.accepted:
            watermark.check_format_1_mark(reading, partial(self._chunks_again, reading, watermark), _OLD_MARK)
        new, opened.record.mark = watermark.new_rows(reading, spool, blobs)
        if fault := watermark.too_far_ahead(new, opened.record.mark["form"]):
            hold_future_time(self.spec, opened, fault, "Correct the row, or leave it out with `where`")
        opened.delivery = replace(opened.delivery, newer=watermark.newer(new, blobs))
        if not watermark.is_first_read:
            opened.remainder = SpooledRemainder(partial(self._chunks_again, reading, watermark), spool)
        return new

    def _chunks_again(
        self, first: Reading, watermark: "Watermark", positions: Sequence[int] | None = None, only_new: bool = False
    ) -> Iterator[pl.DataFrame]:
        """See `Remainder.chunks`. `first` is what `open` gave."""
        raise Held(
            f"{self.spec.place}: {first.place} cannot give its keys alone, as deletes=missing needs with a watermark. "
            "Drop one of the two."
        )

    def _watermark(self, delivery: Delivery) -> "Watermark":
        """Builds the delivery's watermark from the earlier loads whose marks still hold under today's seeds."""
        from metaflow_dagster.sources.watermark import Watermark

        settings = Definitions(self.catalog, self.ledger.history).of(self.spec.name).settings or {}
        loads = [load for load in self.history.standing if self._mark_holds(load.definition or settings, settings)]
        return Watermark(self.spec, loads, delivery, self._used_parameters(), self._is_marked_by_load_id)

    def run_parameters(self, delivery: Delivery) -> Mapping[str, str]:
        used = self._used_parameters() if self.connections.parameters else {}
        return {name: value for name, value in used.items() if name in self.connections.parameters}

    def _used_parameters(self) -> Mapping[str, str]:
        return used_parameters(self.spec, self.connections.parameters)

    @property
    def _is_marked_by_load_id(self) -> bool:
        """Whether the watermark's column holds the ids of this warehouse's loads."""
        return False

    def _mark_holds(self, then: Json, now: Json) -> bool:
        """Whether a mark that was reached under one definition says what is left to read under another."""
        if self.spec.load == "append":
            return is_same_source(then["source"], now["source"])
        return all(then[part].get(name) == now[part].get(name) for part, name in _CHOOSE_ROWS)

    def held_delivery(self, name: str) -> Delivery | None:
        return Delivery(name)

    def require_input(self, loads: Sequence[Load]) -> None:
        super().require_input(loads)
        again = {load.id for load in loads}
        kept = [load for load in self.history.standing if load.id not in again]
        if self.spec.watermark and self.spec.load == "append" and kept and kept[-1].id < self.history.undo_floor:
            raise Refused(f"The watermark of {self.spec.name} rewinds ten loads, or to the start: leave out --from.")


class DatabaseSource(PolledSource):
    """A table or a query of another database."""

    def open(self, opened: OpenDelivery) -> Reading:
        since = self._watermark(opened.delivery).since if self.spec.watermark else None
        reading = opened.resources.enter_context(self._read(since))
        opened.primary_key = reading.primary_key
        if reading.respelt() and not (opened.txn.reloading or SPELLING in opened.accepted):
            check_key_spellings(self.spec, reading, self.catalog, self.ledger, reading.primary_key)
        return reading

    def _read(self, since: tuple[str, object] | None, columns: Sequence[str] | None = None) -> "DatabaseReading":
        spec = self.spec
        assert spec.dataset
        parameters = {**self.connections.parameters, **spec.parameters}
        with masked_if_it_fails(self.spec.name, self.context):
            return self.connections.databases.read(spec.dataset, parameters, spec.where, since, columns)

    def _chunks_again(
        self, first: Reading, watermark: "Watermark", positions: Sequence[int] | None = None, only_new: bool = False
    ) -> Iterator[pl.DataFrame]:
        names = [column.name for column in first.columns]
        wanted = [names[at] for at in positions] if positions else None
        fields = {source_field(read): source_field(at) for read, at in enumerate(positions or ())}
        with self._read(watermark.since if only_new else None, wanted) as reading:
            if [column.name for column in reading.columns] != (wanted or names):
                raise StillChanging(f"The columns of {first.place} changed while it was read. Run again.")
            yield from (chunk.rename(fields) for chunk in reading.chunks())


def used_parameters(spec: TableSpec, run: Mapping[str, str]) -> dict[str, str]:
    """Those of the run's parameters that decide which rows the table's database or query gives."""
    assert spec.dataset
    names = placeholder_names(f"{spec.dataset.query or spec.dataset.path} {spec.where or ''}")
    return {name: value for name, value in run.items() if name in names and name not in spec.parameters}
