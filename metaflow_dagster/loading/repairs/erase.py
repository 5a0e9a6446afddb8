"""Blanks one member's values in one table, and in all that the ledger keeps of that table."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial

import polars as pl

from metaflow_dagster.loading.ledger.format import COLUMNS, REJECTS
from metaflow_dagster.loading.ledger.ledger import Ledger, of_table
from metaflow_dagster.loading.ledger.records import Erasure, Load
from metaflow_dagster.loading.tables.field_table import FieldTable
from metaflow_dagster.loading.tables.table import Table
from metaflow_dagster.loading.tables.work import Work
from metaflow_dagster.loading.writing.erasures import blanked, blanked_rejects, is_member
from metaflow_dagster.merge.fields import ROW_HASH
from metaflow_dagster.metadata.specs import TableSpec

_CLEARED = "An erasure cleared this message, which might have shown a value. `mfd run` gives it anew."


def erase_in(work: Work, spec: TableSpec, erasure: Erasure) -> int:
    """Gives the number of the table's rows that were blanked. Of a file target, only the files written later are."""
    count = 0 if spec.target else _blank_rows(work, work.table(spec.name), erasure)
    _blank_rejects(work, spec.name, erasure)
    clear_hold(work.ledger, spec.name)
    stamp, rows = work.stamp, work.ledger.history(spec.name).rows
    work.finish(Load(stamp.load_id, spec.name, "", "erased", stamp.time, stamp.time, rows=rows, erased=asdict(erasure)))
    return count


def clear_hold(ledger: Ledger, table: str) -> None:
    """Whose values a message shows cannot be told. Those of a file without its header pass for column names, too."""
    if (hold := ledger.hold(table)) and not hold.failed and hold.delivery != table:
        ledger.set_hold(replace(hold, reason=_CLEARED, schema=None, drift=()))


def _blank_rows(work: Work, table: Table, erasure: Erasure) -> int:
    """The hash goes too, since a guess at the values could be checked against it."""
    erasure = replace(erasure, blank=[*erasure.blank, ROW_HASH])
    if (journal := work.journal(table.name)).exists:
        keys = _distinct(journal.stored, erasure.key)
        _blank(journal.stored, keys.filter(is_member(keys, erasure.key, erasure.members)), erasure.blank)
    table.blobs.rewrite("rows", partial(_blanked_undo, table, erasure))
    table.blobs.rewrite("entries", partial(_blanked_undo, table, erasure))
    keys = _distinct(table.stored, erasure.key)
    return _blank(
        table.stored, keys.filter(is_member(table.anchored(keys), erasure.key, erasure.members)), erasure.blank
    )


def _distinct(table: FieldTable, fields: Sequence[str]) -> pl.DataFrame:
    return pl.concat(chunk.unique() for chunk in table.stream(fields)).unique()


def _blank(table: FieldTable, keys: pl.DataFrame, fields: Sequence[str]) -> int:
    blanks = table.empty(field for field in fields if field in table.types)
    return table.move(keys, blanks.clear(keys.height)) if blanks.width else 0


def _blanked_undo(table: Table, erasure: Erasure, load_id: int, rows: pl.DataFrame) -> pl.DataFrame:
    today = rows.rename(table.history.renamer(load_id, table.design.renamed))
    if not set(erasure.key) <= set(today.columns):
        return rows
    today = blanked(today, erasure.key, erasure.members, erasure.blank)
    today.columns = rows.columns
    return today


def _blank_rejects(work: Work, table: str, erasure: Erasure) -> None:
    rejects = work.warehouse.read(REJECTS, COLUMNS[REJECTS], [of_table(table)])
    if not (clean := blanked_rejects(rejects, erasure.spellings, erasure.sources)).equals(rejects):
        work.warehouse.delete(REJECTS, [of_table(table)])
        work.warehouse.insert(REJECTS, clean)
