"""Gives surrogate keys, and keeps the book of every key that was given or retired."""

from collections.abc import Iterable
from functools import cached_property

import polars as pl

from metaflow_dagster.errors import Held
from metaflow_dagster.frames.dtypes import dtype_of
from metaflow_dagster.frames.names import RECORD
from metaflow_dagster.frames.text import widened
from metaflow_dagster.ledger.blobs import BlobKind, Blobs
from metaflow_dagster.merge.fields import BEGINNING, KEY, UNKNOWN_KEY, VALID_FROM
from metaflow_dagster.merge.spec import MergeSpec
from metaflow_dagster.metadata.column_types import INT, parse_type
from metaflow_dagster.tables.field_table import FieldTable
from metaflow_dagster.tables.layout import StoredLayout


class Keys:
    """Gives surrogate keys, and records whose each is, so that a reload or a rebuild can give the same again.

    A key belongs to a member and a start, or in a table that is not merged to a record of a delivery.
    """

    def __init__(
        self, table: FieldTable, merge_spec: MergeSpec | None, blobs: Blobs, last_given: int, new: bool
    ) -> None:
        """A table that is `new` has no keys but those given here."""
        self._table, self._blobs, self._last_given = table, blobs, last_given
        self._highest_stored: object = 0 if new else None
        self._owner = (
            {field: merge_spec.dtypes[field] for field in merge_spec.key} if merge_spec else {RECORD: pl.Int64()}
        )
        self._versioned = bool(merge_spec and merge_spec.versioned)
        self.spare: pl.DataFrame | None = None  # keys that wait for their owner; BEGINNING stands for any start
        self.last = 0  # the last key that this load gave

    def note_all_stored(self, keys: pl.Series) -> None:
        """Takes the keys of the whole table, which spares a query for the highest."""
        self._highest_stored = keys.max() or 0

    def assign(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Adds KEY to the rows, which are in source order."""
        keys = self._take_spare(rows)
        if keys is None:
            keys = self._fresh(rows.height)
        else:
            keys = keys.scatter(keys.is_null().arg_true(), self._fresh(keys.null_count()))
        rows = rows.hstack([keys.alias(KEY)])
        self.note(rows)
        return rows

    def reserve(self, members: pl.DataFrame) -> pl.Series:
        """Sets keys aside for the first rows of these members, so that references to them can be written first."""
        reserved = self.assign(members.with_columns(pl.lit(BEGINNING).alias(VALID_FROM)))
        self.offer(reserved)
        return reserved[KEY]

    def offer(self, entries: pl.DataFrame) -> None:
        """Lets the owners of these keys, which no row has, take them again. The later of two entries wins."""
        entries = self._entries(entries)
        if not self._versioned:
            entries = entries.with_columns(pl.lit(BEGINNING).alias(VALID_FROM))
        spare = entries if self.spare is None else pl.concat([self.spare, entries])
        spare = spare.unique(KEY, keep="last", maintain_order=True)
        self.spare = spare.unique([*self._owner, VALID_FROM], keep="last", maintain_order=True)

    def note(self, rows: pl.DataFrame) -> None:
        """Records whose these keys are."""
        self._put("keys", self._entries(rows))

    def retire(self, rows: pl.DataFrame) -> None:
        """Records that these versions have vanished."""
        self._put("retired", self._entries(rows))
        vars(self).pop("retired", None)

    @cached_property
    def retired(self) -> pl.DataFrame:
        return self._read(self._blobs.get("retired"))

    def given(self, loads: Iterable[int | None] = (None,)) -> pl.DataFrame:
        return self._read(part for load in loads for part in self._blobs.get("keys", load))

    def unused(self) -> pl.DataFrame:
        """The book's entries for keys that no row has."""
        return self.given().join(self._table.read([KEY]).cast(pl.Int64), on=KEY, how="anti", maintain_order="left")

    def _fresh(self, count: int) -> pl.Series:
        """Gives new keys, above any that is stored or was ever given."""
        if not self.last and count:
            stored = self._highest_stored
            if stored is None:
                stored = self._table.warehouse.maximum(self._table.name, self._table.names[KEY])
            self.last = max(self._last_given, int(stored or 0))  # type: ignore[call-overload]
        self.last += count
        if self._table.types[KEY] == INT and self.last >= 2**31:
            raise Held(f"{self._table.name} has run out of 32-bit keys. Widen '{self._table.names[KEY]}' to bigint.")
        return pl.int_range(self.last - count + 1, self.last + 1, dtype=pl.Int64, eager=True)

    def _take_spare(self, rows: pl.DataFrame) -> pl.Series | None:
        """Gives each row the spare key that waits for it, or NULL. None if no key is spare."""
        if self.spare is None or self.spare.is_empty():
            return None
        owner = list(self._owner)
        start = pl.col(VALID_FROM) if self._versioned else pl.lit(BEGINNING)
        wanted = rows.select(*owner, start.alias(VALID_FROM))
        first = wanted.with_columns(pl.when(pl.struct(owner).is_first_distinct()).then(BEGINNING).alias(VALID_FROM))
        any_start, same_start = (
            frame.join(self.spare, on=[*owner, VALID_FROM], how="left", nulls_equal=True, maintain_order="left")[KEY]
            for frame in (first, wanted)
        )
        keys = any_start.fill_null(same_start)
        self.spare = self.spare.filter(~pl.col(KEY).is_in(keys.drop_nulls().implode()))
        return keys

    def _entries(self, rows: pl.DataFrame) -> pl.DataFrame:
        owners = rows[[*self._owner, *([VALID_FROM] if self._versioned else [])]]
        return owners.insert_column(0, rows[KEY].cast(pl.Int64))

    def _put(self, kind: BlobKind, entries: pl.DataFrame) -> None:
        names = self._stored_names()
        self._blobs.put(
            kind, pl.DataFrame([each.alias(names.get(each.name, each.name)) for each in entries.get_columns()])
        )

    def _stored_names(self) -> dict[str, str]:
        """Names the owner's fields in the book by position, so that renaming a column leaves the book as it is."""
        return {field: _part(number) for number, field in enumerate(self._owner)}

    def _read(self, parts: Iterable[pl.DataFrame]) -> pl.DataFrame:
        schema = {KEY: pl.Int64(), **self._owner, VALID_FROM: pl.Datetime("us")}
        names = {stored: field for field, stored in self._stored_names().items()}
        frames = [widened(part.rename(names), self._owner) for part in parts]
        book = pl.concat([pl.DataFrame(schema=schema), *frames], how="diagonal")
        return book.with_columns(pl.col(VALID_FROM).fill_null(BEGINNING))


def _part(number: int) -> str:
    return f"part{number}"


def keys_for_rebuild(stored: FieldTable | None, blobs: Blobs, old: StoredLayout, new: StoredLayout) -> pl.DataFrame:
    """Lists every key that a table has given, as entries of its book under the business key that it will have.

    If that key has other columns than before, their values are taken from the `stored` rows.
    """
    start = [VALID_FROM] if old.versioned and new.versioned else []
    dtypes = {KEY: pl.Int64(), **{field: dtype_of(parse_type(new.types[field])) for field in new.key}}
    if set(old.key) == set(new.key):
        names = {_part(number): field for number, field in enumerate(old.key)}
        parts = [part.rename(names) for part in blobs.get("keys")]
    else:
        parts = [stored.read([KEY, *new.key, *start]).filter(pl.col(KEY) != UNKNOWN_KEY)] if stored else []
    entries = [pl.DataFrame(schema=dtypes)]
    for part in parts:
        converted = widened(part, dtypes, strict=False)
        fits = pl.all_horizontal(converted[field].is_null() == part[field].is_null() for field in new.key)
        entries.append(converted.filter(fits).select(KEY, *new.key, *(name for name in start if name in part)))
    book = pl.concat(entries, how="diagonal").rename({field: _part(number) for number, field in enumerate(new.key)})
    return book if start else book.sort(KEY, descending=True)  # the later entry wins, so a member has its first key
