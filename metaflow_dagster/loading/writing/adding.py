"""`append`, `replace` and `consolidate`: rows go in as they come, and earlier loads' rows may go out."""

from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import chain, islice

import polars as pl

from metaflow_dagster.errors import Held, Unavailable
from metaflow_dagster.frames.spool import Spool, regrouped
from metaflow_dagster.loading.deliveries.delivery import Delivery
from metaflow_dagster.loading.ledger.records import Load
from metaflow_dagster.loading.tables.table import Table
from metaflow_dagster.loading.tables.work import Work
from metaflow_dagster.loading.writing.applying import apply
from metaflow_dagster.loading.writing.buckets import bucket_rows
from metaflow_dagster.loading.writing.deletes import guard_deletes
from metaflow_dagster.loading.writing.intake import Frames, Intake
from metaflow_dagster.loading.writing.tally import Tally
from metaflow_dagster.merge.change_set import ChangeSet, as_new
from metaflow_dagster.merge.fields import LOAD_ID
from metaflow_dagster.merge.row_hash import row_hashes
from metaflow_dagster.warehouse.base import Condition, Where


def replaced_loads(table: Table, delivery: Delivery) -> list[Load]:
    """The loads whose rows make way for the delivery's."""
    if table.spec.load == "append":
        return list(delivery.corrects)
    newest = table.history.newest_by_scope()
    return [load for load in newest if load.parameters == delivery.parameters or not delivery.parameters]


def add_rows(
    work: Work,
    intake: Intake,
    delivery: Delivery,
    accepted: Collection[str],
    spool: Callable[[], Spool],
    check: Callable[[], None],
) -> Tally:
    """`check` is called once the whole delivery has been read. For a small one, that is before anything is written."""
    table, tally = intake.table, Tally()
    where = None if table.created else _replaced_rows(table, delivery)
    replaced = 0 if where is None else table.stored.count(where)

    def chunks() -> Iterator[pl.DataFrame]:
        yield from intake.early()
        check()
        _guard(intake, delivery, replaced, accepted)
        yield from intake.rows()

    with _read_to_the_end(intake.prefetched(_new_rows(chunks(), table, work))) as buckets:
        first = list(islice(buckets, 1))
        if where is not None:
            _remove(table, where, spool(), tally)
        if table.name in work.reloading and table.has_surrogate and not table.spec.watermark:
            table.keys.offer(table.keys.given(load.id for load in delivery.corrects))
        for rows in chain(first, buckets):
            apply(ChangeSet(table.name, rows), table, work, tally)
            tally.inserted += rows.height
    return tally


@contextmanager
def _read_to_the_end(buckets: Frames) -> Iterator[Frames]:
    """If the table refuses a row, a reason to hold the delivery, such as that it is a copy, says more."""
    with closing(buckets):
        try:
            yield buckets
        except Unavailable:
            with suppress(Unavailable):
                deque(buckets, maxlen=0)
            raise


def _replaced_rows(table: Table, delivery: Delivery) -> Where | None:
    if table.spec.load != "append" and not delivery.parameters:
        return []
    loads = [load.id for load in replaced_loads(table, delivery)]
    return [Condition(LOAD_ID, "in", loads)] if loads else None


def _guard(intake: Intake, delivery: Delivery, replaced: int, accepted: Collection[str]) -> None:
    spec, place = intake.table.spec, intake.reading.place
    if spec.load != "append":
        guard_deletes(spec, place, replaced - intake.given - intake.spool.rows, replaced, accepted)
    elif spec.watermark and (purged := replaced - (intake.read - delivery.newer)) > 0:
        raise Held(
            f"{place} no longer gives {purged:,} of the rows that {spec.name} took from it. To lose them, drop the "
            "table and then reload it."
        )


def _remove(table: Table, where: Where, old: Spool, tally: Tally) -> None:
    for rows in table.stored.stream(table.design.names, where):
        old.append(rows)
    for rows in old:
        table.blobs.put("rows", rows)
        tally.show(table, rows, None)
    tally.deleted = table.stored.delete(where)
    table.rows -= tally.deleted


def _new_rows(chunks: Iterator[pl.DataFrame], table: Table, work: Work) -> Frames:
    for rows in regrouped(chunks, bucket_rows(table.shape)):
        yield as_new(rows.with_columns(row_hashes(rows, table.shape.dtypes)), work.stamp)
