"""Blanks one member's values in one table, and in all that the ledger keeps of that table."""

from collections.abc import Collection, Mapping, Sequence

import polars as pl

from metaflow_dagster.loading.ledger.blobs import BlobKind
from metaflow_dagster.loading.ledger.format import COLUMNS, REJECTS
from metaflow_dagster.loading.ledger.ledger import of_table
from metaflow_dagster.loading.ledger.records import Load
from metaflow_dagster.loading.tables.field_table import FieldTable
from metaflow_dagster.loading.tables.table import Table
from metaflow_dagster.loading.tables.work import Work
from metaflow_dagster.loading.writing.erasures import blanked, blanked_rejects, is_member
from metaflow_dagster.merge.fields import ROW_HASH

Key = Mapping[str, str | None]  # field: value as text


def erase_in(
    work: Work, table: Table, key: Key, fields: Sequence[str], typed: Sequence[str], sources: Collection[str]
) -> int:
    """`typed` is the key as a source spells it, and `sources` are the source columns that feed the fields.

    The hash goes too, since a guess at the values could be checked against it.
    """
    fields = [*fields, ROW_HASH]
    count = _blank(table.stored, _stored_keys(table, key), fields)
    if (journal := work.journal(table.name)).exists:
        _blank(journal.stored, journal.members().filter(is_member(list(key), [list(key.values())])), fields)
    for kind in ("rows", "entries"):
        _blank_undo(table, kind, key, fields)
    erase_rejects(work, table.name, typed, sources)
    stamp, erased = work.stamp, {"key": dict(key), "blank": fields[:-1], "typed": list(typed)}
    work.finish(Load(stamp.load_id, table.name, "", "erased", stamp.time, stamp.time, erased=erased))
    return count


def _stored_keys(table: Table, key: Key) -> pl.DataFrame:
    member, fields = is_member(list(key), [list(key.values())]), list(key)
    keys = pl.concat(chunk.unique() for chunk in table.stored.stream(fields))
    return keys.filter(table.anchored(keys).select(member).to_series()).unique()


def _blank(table: FieldTable, keys: pl.DataFrame, fields: Sequence[str]) -> int:
    return table.move(keys, table.empty(field for field in fields if field in table.types).clear(keys.height))


def _blank_undo(table: Table, kind: BlobKind, key: Key, fields: Sequence[str]) -> None:
    def blank(load_id: int, rows: pl.DataFrame) -> pl.DataFrame:
        today = rows.rename(table.history.renamer(load_id, table.design.renamed))
        if not set(key) <= set(today.columns):
            return rows
        today = blanked(today, list(key), [list(key.values())], fields)
        today.columns = rows.columns
        return today

    table.blobs.rewrite(kind, blank)


def erase_rejects(work: Work, table: str, typed: Sequence[str], sources: Collection[str]) -> None:
    rejects = work.warehouse.read(REJECTS, COLUMNS[REJECTS], [of_table(table)])
    if not (clean := blanked_rejects(rejects, [typed], sources)).equals(rejects):
        work.warehouse.delete(REJECTS, [of_table(table)])
        work.warehouse.insert(REJECTS, clean)
