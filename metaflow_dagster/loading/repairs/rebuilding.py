"""A rebuilt table's children may hold keys that no delivery brought back, mostly those of inferred members."""

import polars as pl

from metaflow_dagster.loading.tables.children import children_of, correct_references
from metaflow_dagster.loading.tables.members import Members
from metaflow_dagster.loading.tables.work import Work
from metaflow_dagster.merge.fields import BEGINNING, KEY, UNKNOWN_KEY, VALID_FROM
from metaflow_dagster.metadata.specs import TableSpec


def reconnect_children(work: Work, spec: TableSpec) -> None:
    table = work.table(spec.name)
    for child, field in children_of(work, spec.name):
        held = pl.concat(chunk.unique() for chunk in child.stored.stream([field]))[field].drop_nulls().unique()
        _restore(work.members(spec.name), held)
    if table.has_surrogate and table.layout.versioned:
        table.keys.retire(table.keys.unused())
        correct_references(work, spec.name, table.keys.given())


def _restore(members: Members, held: pl.Series) -> None:
    if held.dtype.is_integer() and UNKNOWN_KEY in held:
        members.add_unknown()
        held = held.filter(held != UNKNOWN_KEY)
    if members.table.has_surrogate:
        _infer_again(members, held)
    else:
        members.resolve(held.to_frame(), infer=True)


def _infer_again(members: Members, held: pl.Series) -> None:
    keys = members.table.keys
    unused = keys.unused().filter(pl.col(KEY).is_in(held.cast(pl.Int64).implode())).unique(KEY)
    absent = unused.filter(members.find(unused.select(members.key)).is_null()).sort(KEY)
    first = absent.unique(members.key, keep="first", maintain_order=True)
    keys.offer(first.with_columns(pl.lit(BEGINNING).alias(VALID_FROM)))
    members.infer(first.select(members.key))
