"""A table of the seeds, open for one transaction."""

from collections.abc import Iterable, Sequence
from functools import cached_property, reduce
from operator import and_
from typing import Protocol

import polars as pl

from metaflow_dagster.frames.dtypes import dtype_of
from metaflow_dagster.frames.names import value_field
from metaflow_dagster.ledger.blobs import Blobs
from metaflow_dagster.ledger.copies import TableWrites
from metaflow_dagster.ledger.history import History
from metaflow_dagster.merge.fields import (
    IS_CURRENT,
    IS_DELETED,
    IS_INFERRED,
    KEY,
    ROW_HASH,
    UNKNOWN_HASH,
    UNKNOWN_KEY,
    VALID_FROM,
    VALID_TO,
)
from metaflow_dagster.merge.spec import MergeSpec
from metaflow_dagster.metadata.specs import ColumnSpec, TableSpec
from metaflow_dagster.tables.field_table import FieldTable
from metaflow_dagster.tables.keys import Keys
from metaflow_dagster.tables.schema import SchemaPlan
from metaflow_dagster.warehouse.base import Condition, Warehouse

_OPEN_YEAR = 9999


class Versions(Protocol):
    """What a table needs of a versioned parent. A member's durable key is the first key that it was ever given."""

    def durable_keys(self, keys: pl.Series) -> pl.Series: ...

    def keys_of(self, durable_keys: pl.Series) -> pl.DataFrame: ...

    def version_keys(self, durable_keys: pl.Series, as_of: pl.Series | None) -> pl.Series: ...


class Parents(Protocol):
    """What a table needs of the transaction, to turn its references into stored keys and back."""

    def versions(self, table: str) -> Versions | None:
        """None if references to the table do not choose between versions."""

    def with_hash_keys(self, table: str, rows: pl.DataFrame) -> pl.DataFrame: ...


def as_stored(field: str) -> str:
    """Where fetched rows keep a value as it is stored, beside the value as the merge sees it."""
    return f"@{field}"


def _with_far_ends(rows: pl.DataFrame) -> pl.DataFrame:
    """Gives an adopted open version back its end in the year 9999, for as long as it stays open."""
    return rows.with_columns(pl.coalesce(VALID_TO, as_stored(VALID_TO))) if as_stored(VALID_TO) in rows else rows


def live_rows(versioned: bool) -> list[Condition]:
    """Gives the conditions for rows that are current, not deleted and not inferred."""
    flags = {IS_DELETED: False, IS_INFERRED: False} | ({IS_CURRENT: True} if versioned else {})
    return [Condition(field, "=", value) for field, value in flags.items()]


def is_live(rows: pl.DataFrame, versioned: bool) -> pl.Series:
    """Tells which of these fetched rows meet `live_rows`. On few rows, series are much quicker than a query."""
    return reduce(and_, (rows[flag.column] if flag.value else ~rows[flag.column] for flag in live_rows(versioned)))


class Table:
    """Reads and writes a table's rows.

    A reference to a versioned parent is stored as the key of one version. In frames it is the member's durable key,
    so that rows compare by parent member, and a parent's new version is no change to its children.
    """

    def __init__(
        self,
        spec: TableSpec,
        columns: Sequence[ColumnSpec],
        schema: SchemaPlan,
        history: History,
        parents: Parents,
        warehouse: Warehouse,
        blobs: Blobs,
    ) -> None:
        self.spec, self.schema, self.history = spec, schema, history
        self.name, self.layout = spec.name, schema.layout
        self.columns = {value_field(column.name): column for column in columns}
        self.stored = FieldTable(warehouse, spec.name, schema.names, schema.types, TableWrites(warehouse, spec.name))
        self.blobs = blobs
        self.created = False
        self.undo_floor = 0  # set by a change that earlier loads' undo data would not fit
        self.rows = 0  # as the ledger has counted them; for reports and estimates only
        self.referrers: list[str] | None = None  # the children whose references were kept right, once that mattered
        self.moved_references = 0  # rows whose references a migration has corrected
        self._parents = parents
        self._references = {field: column.references for field, column in self.columns.items() if column.references}

    @cached_property
    def merge_spec(self) -> MergeSpec:
        values = {field: column for field, column in self.columns.items() if not column.key}
        return MergeSpec(
            self.name,
            dtypes={field: dtype_of(self.schema.types[field]) for field in (*self.columns, *self.layout.key)},
            key=tuple(self.layout.key),
            fixed=tuple(field for field, column in values.items() if column.scd == 0),
            tracked=tuple(field for field, column in values.items() if column.scd == 2),
            versioned=self.layout.versioned,
            has_changed_at=self.spec.changed_at is not None,
            hashed=ROW_HASH in self.schema.names,
            dropped=tuple(
                f for f in self.layout.types if f in self.schema.types and f not in (*self.columns, *self.layout.key)
            ),
        )

    @cached_property
    def keys(self) -> Keys:
        merge_spec = self.merge_spec if self.spec.load == "merge" else None
        return Keys(self.stored, merge_spec, self.blobs, self.history.last_key, self.created)

    @property
    def unknown_key(self) -> int | str:
        """What a reference to the unknown member holds."""
        return UNKNOWN_HASH if self.layout.hashed else UNKNOWN_KEY

    def fetch(self, members: pl.DataFrame, fields: Iterable[str] | None = None) -> pl.DataFrame:
        """Reads all the rows of the members with these business keys."""
        for field, versions in self._versioned_references(members.columns):
            keys = versions.keys_of(members[field]).cast(members.schema[field])
            members = members.join(keys, left_on=field, right_on="durable_key", how="left")
            members = members.with_columns(pl.coalesce(KEY, field).alias(field)).drop(KEY)
        return self.to_durable_keys(self.stored.read(fields or self.schema.names, keys=members))

    def to_durable_keys(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Turns each reference from the key of a version into its member's durable key."""
        for field, versions in self._versioned_references(rows.columns):
            kept = [rows[field].alias(as_stored(field))] if field in self.layout.key else []
            rows = rows.with_columns(versions.durable_keys(rows[field]).cast(rows.schema[field]).alias(field), *kept)
        if VALID_TO in rows.columns and self.layout.adopted_until:
            end, far = pl.col(VALID_TO), pl.col(VALID_TO).dt.year() >= _OPEN_YEAR
            rows = rows.with_columns(pl.when(~far).then(end), pl.when(far).then(end).alias(as_stored(VALID_TO)))
        return rows

    def to_version_keys(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Turns each reference from a durable key into the key of the version that `as_of` chooses."""
        for field, versions in self._versioned_references(rows.columns):
            keys = versions.version_keys(rows[field], rows.get_column(self.as_of(field) or "", default=None))
            rows = rows.with_columns(keys.cast(rows.schema[field]).alias(field))
        return _with_far_ends(rows)

    def keep_for_undo(self, fetched: pl.DataFrame) -> None:
        """Stores fetched rows as undo data, before they are changed or removed."""
        self.blobs.put("rows", _with_far_ends(fetched)[list(self.schema.names)])

    def as_of(self, field: str) -> str | None:
        """The field whose time chooses the version for a reference; None for the latest."""
        name = self.columns[field].as_of
        return None if name in (None, "current") else value_field(name or "")

    def _versioned_references(self, fields: Sequence[str]) -> list[tuple[str, Versions]]:
        parents = ((field, parent) for field, parent in self._references.items() if field in fields)
        return [(field, found) for field, parent in parents if (found := self._parents.versions(parent))]

    def identities(self, fetched: pl.DataFrame) -> pl.DataFrame:
        """The stored values that single out each of these rows."""
        if self.layout.has_numbered_key:
            return fetched[[KEY]]
        key = (pl.col(as_stored(f) if as_stored(f) in fetched.columns else f).alias(f) for f in self.layout.key)
        return fetched.select(*key, *([VALID_FROM] if self.layout.versioned else []))

    def insert(self, rows: pl.DataFrame) -> None:
        if self.layout.hashed and KEY not in rows.columns and rows.height:
            rows = self._parents.with_hash_keys(self.name, rows)
        self.stored.insert(self.to_version_keys(rows))
        self.rows += rows.height

    def empty_again(self) -> None:
        """Takes back all that this load has written to a table that it created."""
        self.rows -= self.stored.delete()
        self.blobs.discard("hashed" if self.layout.hashed else "keys")
        vars(self).pop("keys", None)

    def update(self, before: pl.DataFrame, after: pl.DataFrame) -> None:
        """Writes `after` over the fetched rows `before`. Given the same frame twice, it writes all of it."""
        old, new = self.identities(before), self.to_version_keys(after)
        if old.equals(new[old.columns]):
            self.stored.overwrite(new, old.columns, new.columns if before is after else self._changed(before, after))
        else:
            self.stored.move(old, new)

    def _changed(self, before: pl.DataFrame, after: pl.DataFrame) -> list[str]:
        """Lists the fields to write. References always count, since one may have to point at another version."""
        differing = (new.name for new in after.get_columns() if new.name in before and not new.equals(before[new.name]))
        return list({*differing, *self._references})

    def remove(self, fetched: pl.DataFrame) -> None:
        """Deletes fetched rows, and retires the keys of those that were versions."""
        if not fetched.is_empty():
            self.rows -= self.stored.delete(keys=self.identities(fetched))
            if self.layout.has_numbered_key and self.layout.versioned:
                self.keys.retire(fetched)
