"""Finds a parent's members by business key, and the version of a member that a reference should hold."""

from collections.abc import Iterator
from datetime import datetime
from typing import Protocol

import polars as pl

from metaflow_dagster.frames.dtypes import dtype_of
from metaflow_dagster.frames.text import as_text
from metaflow_dagster.merge.change_set import as_new, opened
from metaflow_dagster.merge.fields import (
    BEGINNING,
    IS_DELETED,
    IS_INFERRED,
    KEY,
    KIND,
    UNKNOWN_KEY,
    VALID_FROM,
    VALID_TO,
    Kind,
)
from metaflow_dagster.merge.row_hash import with_row_hash
from metaflow_dagster.merge.spec import Stamp
from metaflow_dagster.merge.stored_events import KEEPS_PLACE
from metaflow_dagster.metadata.specs import ColumnSpec
from metaflow_dagster.tables.journal import Journal
from metaflow_dagster.tables.table import Table

DURABLE_KEY = "durable_key"


class Ancestors(Protocol):
    """What `Members` needs of the transaction, to follow the references within a business key."""

    stamp: Stamp

    def members(self, table: str) -> "Members": ...

    def journal(self, table: str) -> Journal: ...

    def key_parts(self, table: str) -> list[ColumnSpec]: ...

    def with_hash_keys(self, table: str, rows: pl.DataFrame) -> pl.DataFrame: ...


class Members:
    """Looks up a parent's members. It reads only those that are asked for, each once.

    A member's durable key is the first key that it was ever given, retired or not, so it is the same for all its
    versions and for all time. In a table with no surrogate key it is the business key.
    """

    def __init__(self, table: Table, ancestors: Ancestors) -> None:
        self.table, self._ancestors = table, ancestors
        self.inferred = 0
        self.key = [field for field, column in table.columns.items() if column.key == "business"] or table.layout.key
        self._held = KEY if table.layout.surrogate else self.key[0]
        self._dtype = pl.Int64() if table.layout.has_numbered_key else dtype_of(table.schema.types[self._held])
        self._known = table.stored.empty(self.key).with_columns(pl.lit(None, self._dtype).alias(DURABLE_KEY))
        self._undelivered = self._known.select(self.key)  # those found that are inferred, or were corrected away
        self._found_deleted = self._known.select(self.key)  # those that may have been, and are yet to be looked at
        self._has_unknown = False
        self._reserved: pl.DataFrame | None = None
        self.forget_versions()

    def forget_versions(self) -> None:
        """Drops what was read of the versions, which have changed. There, VALID_FROM is NULL for a retired key."""
        self._versions = pl.DataFrame(schema={KEY: pl.Int64, DURABLE_KEY: pl.Int64, VALID_FROM: pl.Datetime("us")})
        self._starts: tuple[pl.DataFrame, pl.DataFrame] | None = None

    def business_keys(self, parts: pl.DataFrame, infer: bool = False) -> tuple[pl.DataFrame, pl.Series]:
        """The keys that these parts spell, and which of them name an ancestor that is not there."""
        rest, key = parts.get_columns(), []
        lacking = pl.repeat(False, parts.height, eager=True)
        for field in self.key:
            column = self.table.columns.get(field)
            if column and column.references:
                parent = self._ancestors.members(column.references)
                width = len(self._ancestors.key_parts(column.references))
                own, rest = pl.DataFrame(rest[:width]), rest[width:]
                values = parent.resolve(own, infer, unknown=column.on_missing == "unknown")
                lacking |= values.is_null() & is_named(own)
            else:
                values, *rest = rest
            key.append(values.cast(self.table.merge_spec.dtypes[field]).alias(field))
        return pl.DataFrame(key), lacking

    def parts_of(self, keys: pl.DataFrame) -> pl.DataFrame:
        """Does the reverse of `business_keys`: gives each reference in the keys as its parent's parts, by position."""
        parts: list[pl.Series] = []
        for field in self.key:
            column = self.table.columns.get(field)
            if column and column.references:
                parent = self._ancestors.members(column.references)
                parts += parent.parts_of(parent._business_keys_of(keys[field])).get_columns()
            else:
                parts.append(keys[field])
        return pl.DataFrame([part.alias(str(position)) for position, part in enumerate(parts)])

    def _business_keys_of(self, durable_keys: pl.Series) -> pl.DataFrame:
        held = durable_keys.cast(self._dtype).to_frame(DURABLE_KEY)
        if not self.table.layout.surrogate:
            return held.rename({DURABLE_KEY: self._held})
        new = held.drop_nulls().unique().join(self._known, on=DURABLE_KEY, how="anti").rename({DURABLE_KEY: KEY})
        if self.table.layout.has_numbered_key and self.table.layout.versioned:
            self._learn_keys(new[KEY])
        elif new.height:
            rows = self.table.to_durable_keys(self.table.stored.read([KEY, *self.key], keys=new))
            self._learn(rows.select(self.key).filter(is_named(rows.select(self.key))).unique())
        return held.join(self._known, on=DURABLE_KEY, how="left", maintain_order="left").select(self.key)

    def every_key(self) -> Iterator[pl.DataFrame]:
        """Gives the parts of each member's key, in chunks. A member may come more than once."""
        stored = self.table.to_durable_keys(self.table.stored.distinct(self.key)).select(self.key)
        return (self.parts_of(keys) for keys in (stored, self._reserved) if keys is not None)

    def resolve(self, parts: pl.DataFrame, infer: bool = False, unknown: bool = False) -> pl.Series:
        """Finds each member's durable key: NULL if it is not there, unless it is to be inferred or taken as unknown."""
        keys, lacking = self.business_keys(parts, infer and not unknown)
        durable_keys = self.find(keys)
        if lacking.any():
            durable_keys = durable_keys.scatter(lacking.arg_true(), None)
        if unknown and durable_keys.has_nulls():
            self.add_unknown()
            return durable_keys.fill_null(self.table.unknown_key)
        if infer and (missing := durable_keys.is_null() & is_named(parts)).any():
            self.infer(keys.filter(missing).unique(maintain_order=True))
            return self.find(keys)
        return durable_keys

    def resolve_delivered(self, parts: pl.DataFrame, unknown: bool) -> pl.Series:
        """Do as `resolve`, but take a member that no standing delivery has as not there."""
        durable_keys = self.resolve(parts)
        if self._found_deleted.height:
            self._undelivered = pl.concat([self._undelivered, self._corrected_away(self._found_deleted.unique())])
            self._found_deleted = self._found_deleted.clear()
        undelivered = durable_keys.is_in(self._look_up(self._undelivered).implode())
        durable_keys = durable_keys.scatter(undelivered.arg_true(), None)
        if unknown and durable_keys.has_nulls():
            self.add_unknown()
            return durable_keys.fill_null(self.table.unknown_key)
        return durable_keys

    def _corrected_away(self, deleted: pl.DataFrame) -> pl.DataFrame:
        """Picks the deleted members that a correction or a reload took back, and whose row only keeps their key."""
        if self.table.layout.versioned:
            rows = self.table.fetch(deleted, [*self.key, IS_INFERRED, VALID_FROM, VALID_TO])
            return deleted.join(rows.filter(~KEEPS_PLACE), on=self.key, how="anti", nulls_equal=True)
        if not (journal := self._ancestors.journal(self.table.name)).exists:
            return deleted.clear()
        entries = journal.stored.read([*self.key, KIND], keys=deleted)
        emptied, real = (entries.filter(pl.col(KIND) == int(kind)) for kind in (Kind.NOTHING, Kind.ROW))
        return emptied.select(self.key).join(real, on=self.key, how="anti", nulls_equal=True)

    def find(self, keys: pl.DataFrame) -> pl.Series:
        """Gives the durable key of each business key, or NULL."""
        durable_keys = self._look_up(keys)
        if durable_keys.has_nulls():
            missing = keys.filter(durable_keys.is_null() & is_named(keys)).unique()
            if not missing.is_empty() and self._learn(missing):
                return self._look_up(keys)
        return durable_keys

    def _look_up(self, keys: pl.DataFrame) -> pl.Series:
        if self._known.is_empty():
            return pl.repeat(None, keys.height, dtype=self._dtype, eager=True)
        return keys.join(self._known, on=self.key, how="left", nulls_equal=True, maintain_order="left")[DURABLE_KEY]

    def _learn(self, keys: pl.DataFrame) -> bool:
        """Reads these members from the table, and remembers their durable keys. False if none is there."""
        versioned = self.table.layout.has_numbered_key and self.table.layout.versioned
        fields = dict.fromkeys([self._held, *self.key, IS_INFERRED, IS_DELETED, *([VALID_FROM] if versioned else [])])
        rows = self.table.fetch(keys, fields)
        self._undelivered = pl.concat([self._undelivered, rows.filter(IS_INFERRED).select(self.key)])
        self._found_deleted = pl.concat([self._found_deleted, rows.filter(IS_DELETED).select(self.key)])
        rows = rows.with_columns(pl.col(self._held).cast(self._dtype).alias(DURABLE_KEY))
        if versioned:
            rows = self._learn_versions(rows.select(pl.col(KEY).cast(pl.Int64), *self.key, VALID_FROM))
        self._remember(rows)
        return not rows.is_empty()

    def _remember(self, rows: pl.DataFrame) -> None:
        self._known = pl.concat([self._known, rows.select(*self.key, DURABLE_KEY)]).unique(DURABLE_KEY)

    def _learn_versions(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Remembers these versions and their members' retired keys. Gives all of them, with DURABLE_KEY."""
        retired = self.table.keys.retired.select(KEY, *self.key)
        if not retired.is_empty():
            retired = retired.join(rows, on=self.key, how="semi", nulls_equal=True).join(rows, on=KEY, how="anti")
            rows = pl.concat([rows, retired.unique(KEY)], how="diagonal")
        rows = rows.with_columns(pl.col(KEY).min().over(self.key).alias(DURABLE_KEY))
        self._versions = pl.concat([self._versions, rows.select(KEY, DURABLE_KEY, VALID_FROM)]).unique(KEY)
        self._starts = None
        return rows

    def _learn_keys(self, keys: pl.Series) -> bool:
        """Reads the members that have or had these surrogate keys. False if all the keys were known."""
        new = keys.filter(~keys.is_in(self._versions[KEY].implode()) & (keys != UNKNOWN_KEY)).unique().to_frame(KEY)
        if not new.is_empty():
            stored = self.table.to_durable_keys(self.table.stored.read(self.key, keys=new)).select(self.key)
            retired = self.table.keys.retired.join(new, on=KEY, how="semi").select(self.key)
            self._learn(pl.concat([stored, retired]).unique())
        return not new.is_empty()

    def durable_keys(self, keys: pl.Series) -> pl.Series:
        """Gives the durable key for each key of a version."""
        keys = keys.cast(pl.Int64)
        self._learn_keys(keys)
        return keys.replace(self._versions[KEY], self._versions[DURABLE_KEY])

    def keys_of(self, durable_keys: pl.Series) -> pl.DataFrame:
        """Lists every key that these members have or had, as DURABLE_KEY and KEY."""
        durable_keys = durable_keys.cast(pl.Int64)
        self._learn_keys(durable_keys)
        return self._versions.filter(pl.col(DURABLE_KEY).is_in(durable_keys.implode())).select(DURABLE_KEY, KEY)

    def version_keys(self, durable_keys: pl.Series, as_of: pl.Series | None) -> pl.Series:
        """Finds the last version to start by `as_of`; the first if none had, and the latest for no time."""
        durable_keys = durable_keys.cast(pl.Int64)
        first, last = self._spans_of(durable_keys)
        if first.null_count() > durable_keys.null_count() and self._learn_keys(durable_keys.filter(first.is_null())):
            first, last = self._spans_of(durable_keys)
        versions, _ = self._sorted_versions()
        if as_of is None or first.null_count() == first.len():
            return versions[KEY].gather(last).fill_null(durable_keys)
        times, starts = as_of.cast(pl.Datetime("us")).fill_null(datetime.max), versions[VALID_FROM]
        # A binary search within each member's own versions, for all the rows at once
        for bit in reversed(range(int((last - first).max()).bit_length())):  # type: ignore[arg-type]
            further = (first + 2**bit).zip_with(first + 2**bit <= last, last)
            first = further.zip_with(starts.gather(further) <= times, first)
        return versions[KEY].gather(first).fill_null(durable_keys)

    def _spans_of(self, durable_keys: pl.Series) -> list[pl.Series]:
        """Gives the places of each member's first and last version, or NULL if none is known."""
        _, spans = self._sorted_versions()
        found = durable_keys.to_frame(DURABLE_KEY).join(spans, on=DURABLE_KEY, how="left", maintain_order="left")
        return found.get_columns()[1:]

    def _sorted_versions(self) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Gives the versions by member and start, and for each member its first and last place among them."""
        if self._starts is None:
            live = self._versions.drop_nulls(VALID_FROM).sort(DURABLE_KEY, VALID_FROM).with_row_index("place")
            spans = live.group_by(DURABLE_KEY).agg(first=pl.col("place").min(), last=pl.col("place").max())
            self._starts = live, spans
        return self._starts

    def reserve(self, keys: pl.DataFrame) -> None:
        """Makes known those of a delivery's own members that are not stored yet."""
        new = keys.filter(self.find(keys).is_null()).unique(maintain_order=True)
        if self.table.layout.hashed:
            durable_keys = self._ancestors.with_hash_keys(self.table.name, new)[KEY]
        else:
            durable_keys = self.table.keys.reserve(new) if self.table.layout.has_numbered_key else new[self._held]
        self._remember(new.with_columns(durable_keys.alias(DURABLE_KEY)))
        self._reserved = new

    def infer_unused_reservations(self) -> None:
        """Infers the reserved members that got no row: one that is deleted as it appears may yet be referred to."""
        if self._reserved is not None:
            stored = self.table.fetch(self._reserved, self.key)
            self.infer(self._reserved.join(stored, on=self.key, how="anti", nulls_equal=True))

    def infer(self, keys: pl.DataFrame) -> None:
        """Inserts members that have nothing but their business key."""
        rows = self._bare(keys, inferred=True)
        self.table.insert(self.table.keys.assign(rows) if self.table.layout.has_numbered_key else rows)
        self.inferred += rows.height

    def add_unknown(self) -> None:
        """Inserts the unknown member, unless it is there."""
        row = pl.DataFrame({self._held: [self.table.unknown_key]}).cast(dtype_of(self.table.schema.types[self._held]))
        if not self._has_unknown and self.table.stored.read([self._held], keys=row).is_empty():
            self.table.insert(self._bare(row, inferred=False))
        self._has_unknown = True

    def _bare(self, keys: pl.DataFrame, inferred: bool) -> pl.DataFrame:
        """Rows that have nothing but a key."""
        merge_spec = self.table.merge_spec
        rows = keys.with_columns(
            pl.lit(None, kind).alias(f) for f, kind in merge_spec.dtypes.items() if f not in keys.columns
        )
        rows = with_row_hash(rows, merge_spec).with_columns(opened(pl.lit(BEGINNING)) if merge_spec.versioned else ())
        unmapped = [field for field in merge_spec.values if field not in keys.columns]
        return as_new(rows.drop(unmapped), self._ancestors.stamp, inferred)


def shown_key(parts: pl.DataFrame, hidden: bool) -> str:
    """Gives the first of these keys for a message. A character that cannot be seen is written as its code."""
    first = parts.head(1).select(as_text(pl.nth(n), dtype).alias(str(n)) for n, dtype in enumerate(parts.dtypes))
    return "(hidden)" if hidden else " + ".join("NULL" if text is None else repr(text) for text in first.row(0))


def is_named(parts: pl.DataFrame) -> pl.Series:
    """Whether any part has a value."""
    return parts.select(pl.any_horizontal(pl.all().is_not_null())).to_series()
