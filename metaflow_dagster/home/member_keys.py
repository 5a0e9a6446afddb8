"""Finds a member's key: from what an operator typed, and as the tables upstream of it spell it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import polars as pl

from metaflow_dagster.conform.mapping import Conformed, bind
from metaflow_dagster.errors import Held, UsageError
from metaflow_dagster.frames.names import RECORD, source_field, value_field
from metaflow_dagster.frames.reading import SourceColumn
from metaflow_dagster.loading.rebinding import empty_reading
from metaflow_dagster.loading.tables.work import Work
from metaflow_dagster.loading.writing.erasures import Member, is_member, key_text
from metaflow_dagster.metadata.specs import ColumnSpec, Selector, TableSpec


def typed_member(work: Work, spec: TableSpec, typed: Sequence[str]) -> tuple[list[str], Member]:
    """The business key's fields, and the values that were typed, converted as a delivery's would be."""
    parts = work.key_parts(spec.name)
    if len(parts) != len(typed):
        wanted = ", ".join(part.name for part in parts) or "none is declared in columns.csv"
        raise UsageError(f"Give one value for each part of the business key of {spec.name}: {wanted}.")
    converted = _converted(parts, typed)
    if converted.bad.height:
        raise UsageError(f"That is no key of {spec.name}: {converted.bad['reason'][0]}")
    keys, lacking = work.members(spec.name).business_keys(converted.rows.drop(RECORD))
    if lacking.any():
        raise UsageError(f"{spec.name} has no member {' '.join(typed)}: its key names a missing parent.")
    return keys.columns, _texts(keys)[0]


def typed_key(parts: Sequence[ColumnSpec], typed: Sequence[str]) -> Member | None:
    """None if the values do not fit these columns."""
    if len(parts) != len(typed):
        return None
    return next(iter(_texts(_converted(parts, typed).rows.drop(RECORD))), None)


def upstream_members(
    work: Work, spec: TableSpec, parts: Sequence[ColumnSpec], key: Sequence[ColumnSpec], members: Sequence[Member]
) -> list[Member]:
    """The values of a source table's columns `parts` that its dependent's `key` turns into one of the members."""
    if spec.target or any(column.references for column in key):
        return []
    columns, found = [SourceColumn(part.name, part.type) for part in parts], set()
    for values in _stored_values(work, spec, [value_field(part.name) for part in parts]):
        try:
            rows = _conformed([replace(column, optional=True, key=None) for column in key], columns, values).rows
        except Held:  # the mapping needs more than these columns
            return []
        matches = is_member(rows, [value_field(column.name) for column in key], members)
        found.update(_texts(values[rows.filter(matches)[RECORD]]))
    return sorted(found, key=str)


def _stored_values(work: Work, spec: TableSpec, fields: list[str]) -> Iterator[pl.DataFrame]:
    """Those in its undo data too: a `replace` table may have had the member only before its last load."""
    table = work.table(spec.name)
    if set(fields) <= set(table.design.names):
        yield from [chunk.unique() for chunk in table.stored.stream(fields)]
        dtypes = table.stored.empty(fields).schema
        yield from (rows[fields].cast(dtypes) for rows in table.blobs.get("rows") if set(fields) <= set(rows.columns))
    work.finish()


def _converted(parts: Sequence[ColumnSpec], typed: Sequence[str]) -> Conformed:
    numbered = list(enumerate(parts, 1))
    specs = [
        ColumnSpec(f"{part.name} {n}", part.type, source=((Selector("position", str(n)),),)) for n, part in numbered
    ]
    row = pl.DataFrame(
        [pl.Series(spec.name, [value.strip() or None], pl.String) for spec, value in zip(specs, typed, strict=True)]
    )
    return _conformed(specs, [SourceColumn(name) for name in row.columns], row)


def _conformed(specs: Sequence[ColumnSpec], columns: Sequence[SourceColumn], values: pl.DataFrame) -> Conformed:
    chunk = values.rename(dict(zip(values.columns, map(source_field, range(values.width)), strict=True)))
    table = TableSpec("the.key", load="append", columns=tuple(specs))
    mapping = bind(table, empty_reading("the key", columns), {}, {}, ())
    return mapping.conform(chunk.with_row_index(RECORD).cast({RECORD: pl.Int64}))


def _texts(keys: pl.DataFrame) -> list[Member]:
    return list(zip(*(key_text(column).to_list() for column in keys), strict=True))
