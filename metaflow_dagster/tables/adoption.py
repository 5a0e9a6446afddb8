"""Takes over a table that something else made, and starts the history of one that becomes versioned."""

from dataclasses import replace
from datetime import datetime

import polars as pl

from metaflow_dagster.errors import Held
from metaflow_dagster.frames.names import FINGERPRINT, value_field
from metaflow_dagster.merge.fields import (
    BEGINNING,
    INSERTED,
    IS_CURRENT,
    IS_DELETED,
    IS_INFERRED,
    KEY,
    LOAD_ID,
    NO_DELIVERY,
    UNKNOWN_KEY,
    VALID_FROM,
    VALID_TO,
)
from metaflow_dagster.tables.layout import StoredLayout
from metaflow_dagster.tables.table import Table
from metaflow_dagster.warehouse.base import Condition, Warehouse

_OPEN = datetime(9999, 1, 1)


def adopt(table: Table) -> None:
    """Makes the rows of a table that the ledger does not know fit for loading, or holds it."""
    for flag in (IS_DELETED, IS_INFERRED):
        if flag not in table.schema.added:
            _replace_nulls(table, flag, False)
    if LOAD_ID not in table.schema.added:
        _disown_loads(table)
    if table.spec.load == "merge":
        table.layout = replace(table.layout, adopted=table.rows > 0)
        if table.layout.versioned:
            _adopt_versions(table)
        _refuse_duplicates(table)
    if table.layout.has_numbered_key:
        adopt_keys(table)


def not_from_loads(warehouse: Warehouse, table: str, layout: StoredLayout) -> list[str]:
    """Describes what a stored table holds that no load gave it: adopted rows, and the user's own columns."""
    columns = {value_field(column.name): column.name for column in warehouse.describe(table) or ()}
    load_id = columns.get(value_field(layout.audit["load_id"]))
    adopted = layout.adopted or layout.adopted_until
    foreign = adopted or (load_id and warehouse.count(table, [Condition(load_id, "in", [NO_DELIVERY, None])]))
    known = {*layout.types, *map(value_field, layout.audit.values())}
    own = (name for field, name in columns.items() if field not in known)
    filled = [name for name in own if warehouse.count(table, [Condition(name, "!=", None)])]
    return ["the rows that no load gave it"] * bool(columns and foreign) + [
        f"the values of '{name}', which no load wrote" for name in filled
    ]


def _replace_nulls(table: Table, field: str, value: object) -> None:
    new = pl.DataFrame({field: [value]})
    table.stored.move(new.clear(1), new)


def _disown_loads(table: Table) -> None:
    """Clears load ids from another ledger, which could be taken for this one's, and their rows undone or replaced."""
    foreign = table.stored.distinct([LOAD_ID])
    disowned = foreign.with_columns(pl.repeat(NO_DELIVERY, pl.len()).alias(LOAD_ID), pl.lit(None).alias(FINGERPRINT))
    table.stored.move(foreign, disowned)


def _adopt_versions(table: Table) -> None:
    """Makes the adopted versions' starts, ends and current flags agree, and notes how far their history runs."""
    _replace_nulls(table, VALID_FROM, BEGINNING)
    if VALID_TO in table.schema.added:
        deleted = pl.DataFrame({IS_DELETED: [True]})
        table.stored.move(deleted, pl.DataFrame({VALID_TO: [BEGINNING]}))
    spans = table.stored.distinct([VALID_FROM, VALID_TO, IS_CURRENT])
    is_open = pl.col(VALID_TO).fill_null(_OPEN) >= _OPEN
    wrong = spans.filter(pl.col(IS_CURRENT).ne_missing(is_open)).select(VALID_TO, IS_CURRENT).unique()
    table.stored.move(wrong, wrong.select(is_open.alias(IS_CURRENT)))
    until = spans.select(pl.max_horizontal(VALID_FROM, pl.when(~is_open).then(VALID_TO)).max()).item()
    table.layout = replace(table.layout, adopted_until=until and until.isoformat())


def _refuse_duplicates(table: Table) -> None:
    """Holds a table in which a member has more than one row, or versions that overlap."""
    key, versioned = table.layout.key, table.layout.versioned
    rows = table.to_durable_keys(table.stored.read([*key, *([VALID_FROM, VALID_TO] if versioned else [])]))
    rows = rows.filter(pl.any_horizontal(pl.col(key).is_not_null()))
    if versioned:
        end = pl.col(VALID_TO).fill_null(datetime.max)
        overlaps = (pl.col(VALID_FROM) < end.shift().over(key)) | (end < pl.col(VALID_FROM))
        same_start = pl.col(VALID_FROM) == pl.col(VALID_FROM).shift().over(key)
        wrong, fault = rows.sort(VALID_FROM).filter(overlaps | same_start), "versions that overlap"
    else:
        wrong, fault = rows.filter(rows.select(key).is_duplicated()), "more than one row"
    if not wrong.is_empty():
        hidden = any(column.sensitive for column in table.columns.values() if column.key)
        member = "one member" if hidden else ", ".join(map(repr, map(str, wrong.select(key).row(0))))
        raise Held(f"{table.name} cannot be adopted: it has {fault} for {member}. Mend its rows, and run again.")


def adopt_unknown_member(table: Table) -> None:
    """In a table that gains a surrogate key, gives the unknown member's to the row whose business key is -1."""
    if len(key := table.layout.key) == 1 and table.merge_spec.dtypes[key[0]].is_integer():
        unknown = pl.DataFrame({KEY: [table.unknown_key], key[0]: [None]})
        table.stored.move(pl.DataFrame({key[0]: [UNKNOWN_KEY]}), unknown)


def adopt_keys(table: Table) -> None:
    """Notes the keys that the rows have, and gives keys to rows that have none."""
    if table.spec.load != "merge":
        if KEY in table.schema.added and table.spec.load == "append" and table.stored.count():
            raise Held(
                f"{table.spec.place}: {table.name} has rows, and nothing in them to hang a new surrogate key on."
            )
        return
    identity = [*table.layout.key, *([VALID_FROM] if table.layout.versioned else [])]
    stored = table.stored.read([KEY, *identity])
    if (repeated := stored.drop_nulls(KEY).filter(pl.col(KEY).is_duplicated())).height:
        raise Held(f"{table.name} cannot be adopted: more than one row has the key {repeated[KEY][0]}. Mend its rows.")
    table.keys.note(table.to_durable_keys(stored.drop_nulls(KEY)))
    keyless = stored.filter(pl.col(KEY).is_null()).drop(KEY)
    table.stored.update(keyless.with_columns(table.keys.assign(table.to_durable_keys(keyless))[KEY]), on=identity)


def start_versions(table: Table) -> None:
    """Turns each row into one version, from the delivery that inserted it to the one that deleted it."""
    loads = [load for load in table.history.records if load.outcome == "loaded"]
    times = pl.DataFrame(
        [(load.id, load.loaded_at, load.at) for load in loads],
        schema={LOAD_ID: pl.Int64, INSERTED: pl.Datetime("us"), "at": pl.Datetime("us")},
        orient="row",
    )
    real = times.with_columns(pl.lit(False).alias(IS_INFERRED))
    table.stored.move(real.select(INSERTED, IS_INFERRED), real.select(pl.col("at").alias(VALID_FROM)))
    deleted = table.stored.read([LOAD_ID, VALID_FROM, IS_DELETED], keys=pl.DataFrame({IS_DELETED: [True]})).unique()
    ends = deleted.join(times, on=LOAD_ID, how="left", maintain_order="left")
    closed = ends.select(pl.max_horizontal(VALID_FROM, "at").alias(VALID_TO))
    table.stored.move(deleted, closed.with_columns(pl.lit(False).alias(IS_CURRENT)))
