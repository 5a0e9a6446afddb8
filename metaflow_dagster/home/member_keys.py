"""Finds a member's key: from what an operator typed, and as the tables upstream of it spell it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import polars as pl

from metaflow_dagster.conform.mapping import Conformed, bind
from metaflow_dagster.errors import Held, UsageError
from metaflow_dagster.frames.names import RECORD, source_field, value_field
from metaflow_dagster.frames.reading import SourceColumn
from metaflow_dagster.loading.rebinding import empty_reading
from metaflow_dagster.metadata.specs import ColumnSpec, Selector, TableSpec
from metaflow_dagster.metadata.type_names import parse_type
from metaflow_dagster.tables.erasures import Member, is_member, key_text
from metaflow_dagster.tables.transaction import LoadTransaction


def typed_member(txn: LoadTransaction, spec: TableSpec, typed: Sequence[str]) -> tuple[list[str], Member]:
    """The business key's fields, and the values that were typed, converted as a delivery's would be."""
    parts = txn.key_parts(spec.name)
    if len(parts) != len(typed):
        wanted = ", ".join(part.name for part in parts) or "none is declared in columns.csv"
        raise UsageError(f"Give one value for each part of the business key of {spec.name}: {wanted}.")
    converted = _converted(parts, typed)
    if converted.bad.height:
        raise UsageError(f"That is no key of {spec.name}: {converted.bad['reason'][0]}")
    keys, lacking = txn.members(spec.name).business_keys(converted.rows.drop(RECORD))
    if lacking.any():
        raise UsageError(f"{spec.name} has no member {' '.join(typed)}: its key names a missing parent.")
    return keys.columns, _texts(keys)[0]


@dataclass(frozen=True)
class Trail:
    """What is known of a member in one table, by which to find it in that table's sources."""

    key: Sequence[ColumnSpec]
    members: Sequence[Member]
    values: Sequence[Member]  # as a source would give them
    fields: Sequence[str]  # of the source, which feed the key

    def members_in(self, txn: LoadTransaction, spec: TableSpec) -> list[Member]:
        types = (txn.ledger.history(spec.name).layout or {}).get("types", {})
        if not self.fields or not set(self.fields) <= set(types):
            return []
        parts = [ColumnSpec(field[1:], parse_type(types[field])) for field in self.fields]
        return sorted({*self._as_given(parts), *self._as_stored(txn, spec, parts)}, key=str)

    def _as_given(self, parts: Sequence[ColumnSpec]) -> Iterator[Member]:
        for values in () if any(column.expression for column in self.key) else self.values:
            if len(values) == len(parts):
                yield from _texts(_converted(parts, values).rows.drop(RECORD))

    def _as_stored(self, txn: LoadTransaction, spec: TableSpec, parts: Sequence[ColumnSpec]) -> Iterator[Member]:
        """The source's values that the mapping turns into the member, such as '0081' for 81."""
        if spec.target or any(column.references for column in self.key):
            return
        specs, columns = [replace(c, key=None) for c in self.key], [SourceColumn(p.name, p.type) for p in parts]
        for values in _stored_values(txn, spec, list(self.fields)):
            with suppress(Held):  # the key is found by position, or needs more than these columns
                rows = _conformed(specs, columns, values).rows
                matches = is_member(rows, [value_field(column.name) for column in self.key], self.members)
                yield from _texts(values[rows.filter(matches)[RECORD]])


def _stored_values(txn: LoadTransaction, spec: TableSpec, fields: list[str]) -> Iterator[pl.DataFrame]:
    """Those in its undo data too: a `replace` table may have had the member only before its last load."""
    table = txn.table(spec.name)
    if set(fields) <= set(table.schema.names):
        yield from [chunk.unique() for chunk in table.stored.stream(fields)]
        dtypes = table.stored.empty(fields).schema
        yield from (rows[fields].cast(dtypes) for rows in table.blobs.get("rows") if set(fields) <= set(rows.columns))
    txn.finish()


def _converted(parts: Sequence[ColumnSpec], typed: Member) -> Conformed:
    numbered = list(enumerate(parts, 1))
    specs = [
        ColumnSpec(f"{part.name} {n}", part.type, source=((Selector("position", str(n)),),)) for n, part in numbered
    ]
    row = pl.DataFrame(
        [
            pl.Series(spec.name, [(value or "").strip() or None], pl.String)
            for spec, value in zip(specs, typed, strict=True)
        ]
    )
    return _conformed(specs, [SourceColumn(name) for name in row.columns], row)


def _conformed(specs: Sequence[ColumnSpec], columns: Sequence[SourceColumn], values: pl.DataFrame) -> Conformed:
    chunk = values.rename(dict(zip(values.columns, map(source_field, range(values.width)), strict=True)))
    table = TableSpec("the.key", load="append", columns=tuple(specs))
    mapping = bind(table, empty_reading("the key", columns), {}, {}, ())
    return mapping.conform(chunk.with_row_index(RECORD).cast({RECORD: pl.Int64}))


def _texts(keys: pl.DataFrame) -> list[Member]:
    return list(zip(*(key_text(column).to_list() for column in keys), strict=True))
