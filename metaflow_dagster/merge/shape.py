"""What the merge needs to know of a table and of the deliveries that it has had."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

import polars as pl

from metaflow_dagster.merge.fields import DELIVERY, RANK


@dataclass(frozen=True)
class Shape:
    table: str
    dtypes: Mapping[str, pl.DataType]  # every mapped field, the business key's too
    key: tuple[str, ...]
    fixed: tuple[str, ...] = ()  # type 0
    tracked: tuple[str, ...] = ()  # type 2
    versioned: bool = False
    own_times: bool = False  # rows carry their own effective time

    @cached_property
    def values(self) -> tuple[str, ...]:
        return tuple(field for field in self.dtypes if field not in self.key)


@dataclass(frozen=True)
class Stamp:
    """What a load writes into the audit columns."""

    load_id: int
    time: datetime


@dataclass(frozen=True)
class Moment:
    """One delivery, as far as the merge cares."""

    id: int
    at: datetime
    absent: frozenset[str] = frozenset()  # fields of which it says nothing
    scope: Mapping[str, str] | None = None  # if it is complete: for the members whose key has these values


@dataclass(frozen=True)
class Timeline:
    """The deliveries in the order that breaks ties in time, the one in hand among them."""

    moments: tuple[Moment, ...]
    current: Moment
    corrected: frozenset[int] = frozenset()  # those that the one in hand replaces

    def with_current(self, current: Moment) -> "Timeline":
        """The same order, with more known of the delivery in hand."""
        moments = tuple(current if moment.id == current.id else moment for moment in self.moments)
        return Timeline(moments, current, self.corrected)

    @cached_property
    def snapshots(self) -> tuple[Moment, ...]:
        """The other complete deliveries that still stand."""
        gone = {*self.corrected, self.current.id}
        return tuple(moment for moment in self.moments if moment.scope is not None and moment.id not in gone)

    @cached_property
    def complete(self) -> list[int]:
        return [moment.id for moment in self.moments if moment.scope is not None]

    @cached_property
    def later(self) -> list[int]:
        """The other deliveries that are not older than the one in hand. Empty when it arrives in order."""
        others = (moment for moment in self.moments if moment.id != self.current.id)
        return [moment.id for moment in others if moment.at >= self.current.at or moment.id in self.corrected]

    def lacking(self, field: str) -> tuple[int, ...]:
        return tuple(moment.id for moment in self._partial if field in moment.absent)

    @cached_property
    def _partial(self) -> list[Moment]:
        return [moment for moment in self.moments if moment.absent]

    @cached_property
    def ids(self) -> pl.Series:
        return pl.Series([moment.id for moment in self.moments], dtype=pl.Int64)

    @cached_property
    def times(self) -> pl.Series:
        return pl.Series([moment.at for moment in self.moments], dtype=pl.Datetime("us"))

    def rank(self) -> pl.Expr:
        ranks = pl.Series(range(len(self.moments)), dtype=pl.Int32)
        return pl.col(DELIVERY).replace_strict(self.ids, ranks, default=-1).alias(RANK)


def in_scope(scope: Mapping[str, str]) -> pl.Expr:
    return pl.all_horizontal(True, *(pl.col(field).cast(pl.String).eq_missing(text) for field, text in scope.items()))
