"""For `mfd erase`: finds a member's rows, in its own table, in related tables and in written files.

The key may be spelt differently in each, such as `0081` in staging and 81 in the dimension.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

import polars as pl

from metaflow_dagster.conform.conversion import Conversion
from metaflow_dagster.conform.converter import convert
from metaflow_dagster.conform.mapping import bind
from metaflow_dagster.conform.rows import Conformed
from metaflow_dagster.datasets.files import read_files
from metaflow_dagster.errors import Held, UsageError
from metaflow_dagster.frames.names import PROBLEM, RECORD, part_field, source_field, value_field
from metaflow_dagster.frames.reading import Reading, SourceColumn
from metaflow_dagster.ledger.records import Erasure
from metaflow_dagster.loading.loader import Loader
from metaflow_dagster.loading.rebinding import empty_reading
from metaflow_dagster.merge.fields import KEY
from metaflow_dagster.metadata.column_types import TEXT, ColumnType, parse_type
from metaflow_dagster.metadata.specs import ColumnSpec, Selector, TableSpec
from metaflow_dagster.sources.targets import with_original_text
from metaflow_dagster.tables.erasures import Member, is_member, key_texts
from metaflow_dagster.tables.transaction import LoadTransaction


def parse_member(txn: LoadTransaction, spec: TableSpec, typed: Sequence[str]) -> tuple[list[str], Member]:
    """Converts the key that the user typed as a delivery's would be. Returns the key's fields and the member."""
    parts = txn.key_parts(spec.name)
    if len(parts) != len(typed):
        wanted = ", ".join(part.name for part in parts) or "none is declared in columns.csv"
        raise UsageError(f"Give one value for each part of the business key of {spec.name}: {wanted}.")
    converted = _convert_key(parts, _trimmed(typed))
    if converted.bad.height:
        raise UsageError(f"That is no key of {spec.name}: {converted.bad['reason'][0]}")
    keys, lacking = txn.members(spec.name).business_keys(converted.rows.drop(RECORD))
    if lacking.any():
        raise UsageError(f"{spec.name} has no member {' '.join(typed)}: its key names a missing parent.")
    return keys.columns, _texts(keys)[0]


@dataclass(frozen=True)
class UpstreamKey:
    """What is known of a member in one table, by which to find it in that table's sources."""

    key: Sequence[ColumnSpec]
    members: Sequence[Member]
    values: Sequence[Member]  # as a source would give them
    names: Sequence[str]  # of the source columns that feed the key

    def members_in(self, txn: LoadTransaction, spec: TableSpec, fields: list[str]) -> list[Member] | None:
        """Finds the member in a table whose `fields` hold the columns in `names`. None if it cannot be told."""
        types = (txn.ledger.history(spec.name).layout or {}).get("types", {})
        if not fields or len(fields) != len(self.names):
            return None
        parts = [ColumnSpec(name, parse_type(types[field])) for name, field in zip(self.names, fields, strict=True)]
        given, stored = set(self._from_typed_values(parts)), self._from_stored_values(txn, spec, fields, parts)
        return None if stored is None and not given else sorted(given.union(stored or ()), key=str)

    def _from_typed_values(self, parts: Sequence[ColumnSpec]) -> Iterator[Member]:
        """Converts the values that the user typed to the types of the source's columns."""
        for values in () if any(column.expression for column in self.key) else self.values:
            if len(values) == len(parts):
                yield from _texts(_convert_key(parts, _trimmed(values)).rows.drop(RECORD))

    def _from_stored_values(
        self, txn: LoadTransaction, spec: TableSpec, fields: list[str], parts: Sequence[ColumnSpec]
    ) -> list[Member] | None:
        """Finds the source's stored values that map to the member, such as '0081' for 81. None if it cannot tell."""
        if spec.target or any(column.references for column in self.key):
            return None
        specs, columns = [replace(c, key=None) for c in self.key], [SourceColumn(p.name, p.type) for p in parts]
        found = []
        for values in list(_stored_values(txn, spec, fields)):
            try:
                rows = _map_values(specs, columns, values).rows
            except Held:  # the key is found by position, or needs more than these columns
                return None
            matches = is_member(rows, [value_field(column.name) for column in self.key], self.members)
            found += _texts(values[rows.filter(matches)[RECORD]])
        return found


def has_member(txn: LoadTransaction, spec: TableSpec, fields: list[str], members: Sequence[Member]) -> bool:
    """Whether the table or its undo data has a row of the member. A file target may always have one."""
    if spec.target:
        return True
    stored = list(_stored_values(txn, spec, fields))
    return any(is_member(values, fields, members).any() for values in stored)


@dataclass(frozen=True)
class DownstreamKey:
    """One way in which a dependent table may identify a member: some fields, and their values."""

    fields: Sequence[str]
    types: Sequence[ColumnType]
    members: Sequence[Member]

    def converted(
        self, txn: LoadTransaction, key: Sequence[ColumnSpec], carriers: Mapping[str, str]
    ) -> "DownstreamKey":
        """Converts the member to a dependent's `key` columns.

        `carriers` has the field that each source column equals.
        """
        parts = [ColumnSpec(field, kind) for field, kind in zip(self.fields, self.types, strict=True)]
        places = {name: self.fields.index(field) for name, field in carriers.items()}
        columns = [SourceColumn(name, self.types[place]) for name, place in places.items()]
        key_parts = {column.name: txn.key_parts(column.references) for column in key if column.references}
        members = []
        for member in self.members:
            typed = _convert_key(parts, member).rows.drop(RECORD)
            values = pl.DataFrame({name: typed.to_series(place) for name, place in places.items()})
            rows = _map_values([replace(column, key=None) for column in key], columns, values, key_parts).rows
            members += _texts(pl.DataFrame([_as_stored(txn, column, rows) for column in key]))
        txn.finish()
        named = [member for member in dict.fromkeys(members) if any(part is not None for part in member)]
        return DownstreamKey([value_field(column.name) for column in key], [c.type or TEXT for c in key], named)


def downstream_keys(txn: LoadTransaction, spec: TableSpec, erasure: Erasure) -> list[DownstreamKey]:
    """Lists the keys by which a dependent may know an erased member: the erasure's own, and its surrogate keys."""
    types = (txn.ledger.history(spec.name).layout or {})["types"]
    parents = {value_field(column.name): txn.versions(column.references or "") for column in spec.references}

    def stored_as(field: str, part: str | None) -> Sequence[str | None]:
        """The ledger has a versioned parent's durable key, and a dependent may have the key of any version."""
        if part is None or not (versions := parents.get(field)):
            return [part]
        return key_texts(versions.keys_of(pl.Series([int(part)]))[[KEY]])[KEY].to_list()

    members = [each for member in erasure.members for each in product(*map(stored_as, erasure.key, member))]
    found = [DownstreamKey(erasure.key, [parse_type(types[field]) for field in erasure.key], members)]
    if spec.surrogate_key and not spec.target:
        table = txn.table(spec.name)
        rows = table.to_durable_keys(pl.concat(table.stored.stream([KEY, *erasure.key])))
        keys = _texts(rows.filter(is_member(rows, erasure.key, erasure.members)).select(KEY))
        found.append(DownstreamKey([value_field(spec.surrogate_key.name)], [table.schema.types[KEY]], keys))
    txn.finish()
    return found


def _as_stored(txn: LoadTransaction, column: ColumnSpec, rows: pl.DataFrame) -> pl.Series:
    """Returns a converted column as its table stores it. A reference becomes its parents' durable keys."""
    if not column.references:
        return rows[value_field(column.name)]
    parts = [part_field(column.name, number) for number in range(len(txn.key_parts(column.references)))]
    return txn.members(column.references).resolve(rows.select(parts)).alias(value_field(column.name))


def _stored_values(txn: LoadTransaction, spec: TableSpec, fields: list[str]) -> Iterator[pl.DataFrame]:
    """Yields the values of these fields in the table and in its undo data.

    A `replace` table may have had the member only before its last load.
    """
    table = txn.table(spec.name)
    if set(fields) <= set(table.schema.names):
        yield from [chunk.unique() for chunk in table.stored.stream(fields)]
        dtypes = table.stored.empty(fields).schema
        yield from (rows[fields].cast(dtypes) for rows in table.blobs.get("rows") if set(fields) <= set(rows.columns))
    txn.finish()


def _trimmed(typed: Member) -> Member:
    return [(value or "").strip() or None for value in typed]


def _convert_key(parts: Sequence[ColumnSpec], typed: Member) -> Conformed:
    """Converts one key's text values to the types of its `parts`."""
    numbered = list(enumerate(parts, 1))
    specs = [
        ColumnSpec(f"{part.name} {n}", part.type, source=((Selector("position", str(n)),),), normalize=part.normalize)
        for n, part in numbered
    ]
    row = pl.DataFrame([pl.Series(spec.name, [value], pl.String) for spec, value in zip(specs, typed, strict=True)])
    return _map_values(specs, [SourceColumn(name) for name in row.columns], row)


def _map_values(
    specs: Sequence[ColumnSpec],
    columns: Sequence[SourceColumn],
    values: pl.DataFrame,
    key_parts: Mapping[str, Sequence[ColumnSpec]] | None = None,
) -> Conformed:
    """Puts a frame of source values through the mapping of these columns, as a load would."""
    chunk = values.rename(dict(zip(values.columns, map(source_field, range(values.width)), strict=True)))
    table = TableSpec("the.key", load="append", columns=tuple(specs))
    mapping = bind(table, empty_reading("the key", columns), {}, key_parts or {}, ())
    return mapping.conform(chunk.with_row_index(RECORD).cast({RECORD: pl.Int64}))


def _texts(keys: pl.DataFrame) -> list[Member]:
    return list(key_texts(keys).rows())


def files_with_values(loader: Loader, spec: TableSpec, erasure: Erasure | None, erased_at: int) -> list[str]:
    """Lists the files from before the load `erased_at` that have the values, or in which that cannot be told.

    `erasure` is None for a table that lacks the member's key.
    """
    assert spec.target
    history, target = loader.ledger.history(spec.name), spec.target
    written = {load.output: load.id for load in history.records if load.output}
    store, files = loader.targets.find(spec, [path for path, load_id in written.items() if load_id < erased_at])
    if not erasure:
        return [store.place(file.path) for file in files]
    types = (history.layout or {})["types"]
    key = {field: Conversion(parse_type(types[field]), (), target.decimal, target.timezone) for field in erasure.key}
    found = []
    for file in (replace(file, parameters={}, date=None) for file in files):
        try:
            with read_files(store, [file], target) as reading:
                is_clean = _lacks_member(with_original_text(reading, target, [file]), key, erasure)
        except Held:
            is_clean = False
        found += [] if is_clean else [store.place(file.path)]
    return found


def _lacks_member(reading: Reading, key: dict[str, Conversion], erasure: Erasure) -> bool:
    """Whether the file certainly has no row of the member."""
    fields = {value_field(column.name): source_field(at) for at, column in enumerate(reading.columns)}
    if not key.keys() <= fields.keys():
        return not reading.columns
    members = [[part and part.strip() for part in member] for member in erasure.members]  # as text files are read
    for chunk in reading.chunks():
        parts = {field: convert(chunk[fields[field]], conversion) for field, conversion in key.items()}
        if any(part.failures is not None for part in parts.values()) or (PROBLEM in chunk and chunk[PROBLEM].count()):
            return False
        keys = pl.DataFrame({field: part.values for field, part in parts.items()})
        if is_member(keys, erasure.key, [*erasure.members, *members]).any():
            return False
    return True
