"""What the merge needs to know of a table and of the deliveries that it has had."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

import polars as pl

from metaflow_dagster.frames.text import key_text
from metaflow_dagster.merge.fields import DELIVERY, RANK


@dataclass(frozen=True)
class MergeSpec:
    """The fields of a table, and the part that each plays in a merge."""

    table: str
    dtypes: Mapping[str, pl.DataType]  # every mapped field, the business key's too
    key: tuple[str, ...]
    fixed: tuple[str, ...] = ()  # type 0
    tracked: tuple[str, ...] = ()  # type 2
    versioned: bool = False
    has_changed_at: bool = False  # rows carry their own effective time
    hashed: bool = False  # the table has ROW_HASH

    dropped: tuple[str, ...] = ()  # stored fields that are no longer mapped, whose past the journal goes on keeping

    @cached_property
    def event_values(self) -> tuple[str, ...]:
        """The fields whose values an event carries: `values`, and those that are no longer mapped."""
        return (*self.values, *self.dropped)

    @cached_property
    def values(self) -> tuple[str, ...]:
        """The mapped fields outside the business key."""
        return tuple(field for field in self.dtypes if field not in self.key)


@dataclass(frozen=True)
class Stamp:
    """What a load writes into the audit columns."""

    load_id: int
    time: datetime


@dataclass(frozen=True)
class DeliveryInfo:
    """One delivery, as far as the merge cares."""

    id: int
    at: datetime
    absent: frozenset[str] = frozenset()  # fields of which it says nothing
    scope: Mapping[str, str] | None = None  # if it is complete: for the members whose key has these values
    source: str = ""  # empty for the table's first source, which alone deletes members and brings them back
    never_preceded: bool = False  # no late delivery of its source can come, so what it only repeats needs no entry


@dataclass(frozen=True)
class Timeline:
    """A table's deliveries, in the order that breaks ties in time. `current` is the one being merged."""

    deliveries: tuple[DeliveryInfo, ...]
    current: DeliveryInfo
    corrected: frozenset[int] = frozenset()  # those that the one in hand replaces
    alongside: frozenset[int] = frozenset()  # the others that are merged with it, none of which is earlier

    @cached_property
    def in_hand(self) -> frozenset[int]:
        """The ids of the deliveries that are being merged now."""
        return self.alongside | {self.current.id}

    def with_current(self, current: DeliveryInfo) -> "Timeline":
        """The same order, with more known of the delivery in hand."""
        deliveries = tuple(current if info.id == current.id else info for info in self.deliveries)
        return Timeline(deliveries, current, self.corrected, self.alongside)

    @cached_property
    def snapshots(self) -> tuple[DeliveryInfo, ...]:
        """The other complete deliveries that still stand."""
        gone = self.corrected | self.in_hand
        return tuple(info for info in self.deliveries if info.scope is not None and info.id not in gone)

    @cached_property
    def complete(self) -> list[int]:
        """The ids of all the snapshots."""
        return [info.id for info in self.deliveries if info.scope is not None]

    @cached_property
    def later(self) -> list[int]:
        """The other deliveries that are not older than the one in hand. Empty when it arrives in order."""
        others = (info for info in self.deliveries if info.id not in self.in_hand)
        return [info.id for info in others if info.at >= self.current.at or info.id in self.corrected]

    @cached_property
    def of_later_sources(self) -> list[list[int]]:
        """The deliveries of each source but the first."""
        ids = defaultdict(list)
        for info in (info for info in self.deliveries if info.source):
            ids[info.source].append(info.id)
        return list(ids.values())

    def lacking(self, field: str) -> tuple[int, ...]:
        """Lists the deliveries that had no column for this field."""
        return tuple(info.id for info in self._partial if field in info.absent)

    @cached_property
    def _partial(self) -> list[DeliveryInfo]:
        return [info for info in self.deliveries if info.absent]

    @cached_property
    def ids(self) -> pl.Series:
        return pl.Series([info.id for info in self.deliveries], dtype=pl.Int64)

    @cached_property
    def times(self) -> pl.Series:
        return pl.Series([info.at for info in self.deliveries], dtype=pl.Datetime("us"))

    def rank(self) -> pl.Expr:
        """Gives each event its delivery's place in the order, as RANK."""
        ranks = pl.Series(range(len(self.deliveries)), dtype=pl.Int32)
        return pl.col(DELIVERY).replace_strict(self.ids, ranks, default=-1).alias(RANK)


def in_scope(scope: Mapping[str, str], spec: MergeSpec) -> pl.Expr:
    """Is true for the members that a snapshot with this scope speaks for."""
    matches = (key_text(pl.col(field), spec.dtypes[field]).eq_missing(text) for field, text in scope.items())
    return pl.all_horizontal(True, *matches)
