"""Blanks one member's values in one table, and in all that the ledger keeps of that table."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial

import polars as pl

from metaflow_dagster.frames.names import FINGERPRINT
from metaflow_dagster.ledger.format import COLUMNS, REJECTS
from metaflow_dagster.ledger.ledger import Ledger, of_table
from metaflow_dagster.ledger.records import Erasure, Load
from metaflow_dagster.merge.fields import ROW_HASH
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.tables.erasures import blanked_rejects, is_member
from metaflow_dagster.tables.field_table import FieldTable
from metaflow_dagster.tables.table import Table
from metaflow_dagster.tables.transaction import LoadTransaction

_CLEARED = "An erasure cleared this message, which might have shown a value. `mfd run` gives it anew."


def erase_in(txn: LoadTransaction, spec: TableSpec, erasure: Erasure) -> int:
    """Erases the member in one table, records that, and gives the number of rows that were blanked.

    Of a file target, only the files that are written later are blanked.
    """
    count = 0 if spec.target else _blank_rows(txn, txn.table(spec.name), erasure)
    _blank_rejects(txn, spec.name, erasure)
    clear_hold(txn.ledger, spec.name)
    stamp, rows = txn.stamp, txn.ledger.history(spec.name).rows
    txn.finish(Load(stamp.load_id, spec.name, "", "erased", stamp.time, stamp.time, rows=rows, erased=asdict(erasure)))
    return count


def clear_hold(ledger: Ledger, table: str) -> None:
    """Removes the message and the column names from the table's hold, since they may show the member's values.

    Whose values a message shows cannot be told. Those of a file without its header pass for column names, too.
    """
    if (hold := ledger.hold(table)) and not hold.failed and hold.delivery != table:
        ledger.set_hold(replace(hold, reason=_CLEARED, schema=None, drift=()))


def _blank_rows(txn: LoadTransaction, table: Table, erasure: Erasure) -> int:
    """Blanks the member in the table, its journal and its undo data, and counts the table's rows.

    The hash and the fingerprint go too, since a guess at the values could be checked against them.
    """
    erasure = replace(erasure, blank=[*erasure.blank, ROW_HASH, FINGERPRINT])
    if (journal := txn.journal(table.name)).exists:
        keys = journal.stored.distinct(erasure.key)
        _blank(journal.stored, keys.filter(is_member(keys, erasure.key, erasure.members)), erasure.blank)
    table.blobs.rewrite("rows", partial(_blanked_undo, table, erasure))
    table.blobs.rewrite("entries", partial(_blanked_undo, table, erasure))
    keys = table.stored.distinct(erasure.key)
    return _blank(
        table.stored, keys.filter(is_member(table.to_durable_keys(keys), erasure.key, erasure.members)), erasure.blank
    )


def _blank(table: FieldTable, keys: pl.DataFrame, fields: Sequence[str]) -> int:
    blanks = table.empty(field for field in fields if field in table.types)
    return table.move(keys, blanks.clear(keys.height)) if blanks.width else 0


def _blanked_undo(table: Table, erasure: Erasure, load_id: int, rows: pl.DataFrame) -> pl.DataFrame:
    today = rows.rename(table.history.renamer(load_id, table.schema.renamed))
    if not set(erasure.key) <= set(today.columns):
        return rows
    keys = table.to_durable_keys(today.select(erasure.key))  # rows that were replaced have the keys of versions
    kept = ~is_member(keys, erasure.key, erasure.members)
    today = today.with_columns(pl.when(kept).then(name).alias(name) for name in erasure.blank if name in today.columns)
    today.columns = rows.columns
    return today


def _blank_rejects(txn: LoadTransaction, table: str, erasure: Erasure) -> None:
    rejects = txn.warehouse.read(REJECTS, COLUMNS[REJECTS], [of_table(table)])
    if not (clean := blanked_rejects(rejects, erasure.spellings, erasure.sources)).equals(rejects):
        txn.warehouse.delete(REJECTS, [of_table(table)])
        txn.warehouse.insert(REJECTS, clean)
