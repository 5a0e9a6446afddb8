"""The filter that drops a delivery's unchanged rows: those whose fingerprint a live, current row has."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import polars as pl

from metaflow_dagster.frames.names import FINGERPRINT
from metaflow_dagster.frames.reading import Reading
from metaflow_dagster.frames.spool import Spool
from metaflow_dagster.loading.fingerprints import Fingerprinter, Stage
from metaflow_dagster.merge.unchanged import StoredFingerprints
from metaflow_dagster.tables.table import Table, is_live, live_rows
from metaflow_dagster.warehouse.base import Condition

# Reading every stored fingerprint pays once the delivery has this share of the table's rows.
_WORTH_READING = 1 / 16
FEW_ROWS = 2000


@dataclass(frozen=True)
class _NothingKnown:
    """A `RecordFilter` that finds nothing, so that a reader fingerprints every record and skips none."""

    fingerprints: Callable[[pl.Series], pl.Series]

    def find(self, fingerprints: pl.Series) -> pl.Series:
        return pl.repeat(None, fingerprints.len(), dtype=pl.UInt32, eager=True)

    def note_skipped(self, found: pl.Series) -> None:
        raise AssertionError("No record was found, so none can be skipped.")


class UnchangedRows:
    """Finds the unchanged rows of one delivery, and the live members for which none came.

    Once `prepare` has read the stored fingerprints, a row is dropped as soon as it has its own. Any row that gets past
    that, such as those of a small delivery, is dropped by `without_stored` when its member has been fetched. So the
    result is the same at every size.
    """

    def __init__(
        self,
        table: Table,
        reading: Reading,
        fingerprinter: Fingerprinter | None,
        changed_later: pl.DataFrame,
        unknown: str | None,
        spool: Callable[[], Spool],
        trusted: bool,
    ) -> None:
        """`changed_later` are the members with changes from the delivery's time on, whose rows say nothing of it.

        `unknown` is the field that holds -1 in the unknown member's row. Unless the stored fingerprints are `trusted`,
        rows get new ones and none is dropped.
        """
        self._table, self._reading, self._fingerprinter, self._unknown = table, reading, fingerprinter, unknown
        self._changed_later, self._trusted = changed_later, trusted and fingerprinter is not None
        self._stored: StoredFingerprints | None = None
        self._live, self._fetched_same = spool(), spool()  # business keys
        self._live.budget = self._fetched_same.budget = self._live.budget // 8
        self._has_read = False
        self._found: list[pl.Series] = []  # places in `_live`, one for each row that was dropped

    def prepare(self, rows: int) -> None:
        """Reads the stored fingerprints, if that pays for a delivery of so many rows."""
        if self._trusted and rows >= max(FEW_ROWS, _WORTH_READING * self._table.rows):
            self.read_live_members()

    def read_live_members(self) -> None:
        """Reads the keys of the live members once, with their fingerprints if those are trusted."""
        if self._has_read:
            return
        self._has_read, key, stored = True, self._table.layout.key, []
        where = live_rows(self._table.layout.versioned)
        where += [Condition(self._unknown, "!=", self._table.unknown_key)] if self._unknown else []
        for rows in self._table.stored.stream([*key, *[FINGERPRINT] * self._trusted], where):
            stored += [rows.drop_in_place(FINGERPRINT)] if self._trusted else []
            self._live.append(rows)
        if self._trusted and self._changed_later.height:
            later = self._changed_later.hash_rows().implode()
            doubts = (self._durable(keys).hash_rows().is_in(later).arg_true() for keys in self._live)
            stored = [chunk.scatter(rows, None) for chunk, rows in zip(stored, doubts, strict=True)]
        if stored:
            fingerprints = pl.concat(stored).rechunk()
            stored.clear()  # frees the chunks before the look-up takes its own memory
            self._stored = StoredFingerprints(fingerprints)

    def _durable(self, keys: pl.DataFrame) -> pl.DataFrame:
        return self._table.to_durable_keys(keys).select(self._table.layout.key)

    def fingerprints(self, records: pl.Series) -> pl.Series:
        assert self._fingerprinter
        return self._fingerprinter.of_records(records)

    def find(self, fingerprints: pl.Series) -> pl.Series:
        return (self._stored or _NothingKnown(self.fingerprints)).find(fingerprints)

    def note_skipped(self, found: pl.Series) -> None:
        self._found.append(found)

    @property
    def unconverted(self) -> int:
        """Counts the rows that were dropped before they were converted."""
        late = not self._fingerprinter or self._fingerprinter.stage == Stage.VALUES
        return 0 if late else sum(map(len, self._found))

    def chunks(self, whole: bool) -> Iterator[pl.DataFrame]:
        """Gives the reading's chunks, less what is known to be unchanged unless they are to be `whole`."""
        if not self._fingerprinter:
            return self._reading.chunks()
        if whole:
            return self._fingerprinter.chunks(_NothingKnown(self.fingerprints))
        return map(self._without_matches, self._fingerprinter.chunks(self))

    def fingerprinted(self, rows: pl.DataFrame, chunk: pl.DataFrame) -> pl.DataFrame:
        return self._fingerprinter.converted(rows, chunk) if self._fingerprinter else rows

    def changed(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Drops the unchanged ones of the converted rows, where that could not be done before."""
        late = self._fingerprinter and self._fingerprinter.stage == Stage.VALUES
        return self._without_matches(rows) if late else rows

    def _without_matches(self, rows: pl.DataFrame) -> pl.DataFrame:
        if self._stored is None or FINGERPRINT not in rows:
            return rows
        found = self._stored.find(rows[FINGERPRINT])
        self._found.append(found.drop_nulls())
        if found.count() < rows.height // 2:
            return rows.filter(found.is_null())
        # The texts are copied, or a few rows would keep all the chunk's alive.
        return rows.filter(found.is_null()).with_columns(pl.col(pl.String) + "")

    @cached_property
    def _times(self) -> pl.Series:
        """For each live member, whether 0, 1 or more of its rows were dropped. Ask once reading is over."""
        self._stored, times = None, pl.zeros(self._live.rows, pl.UInt8, eager=True)
        for found in self._found:
            times.scatter(found, 1)
        if times.sum() < sum(map(len, self._found)):
            found = pl.concat(self._found)
            times.scatter(found.filter(found.is_duplicated()), 2)
        return times

    def _members(self) -> Iterator[tuple[pl.DataFrame, pl.Series]]:
        """Gives the live members in chunks, each with its part of `_times`."""
        first = 0
        for keys in self._live:
            yield keys, self._times.slice(first, keys.height)
            first += keys.height

    def take_back_repeated(self, key_hash: Callable[[pl.DataFrame], pl.Series], others: pl.Series) -> pl.Series:
        """Takes back the matches of members that the delivery has more than once, and gives their keys' hashes.

        `others` are the hashes of the keys of the rows that were not dropped.
        """
        if not any(map(len, self._found)):
            return others.clear()
        hashes, times = pl.concat(key_hash(self._durable(keys)) for keys in self._live), self._times
        again = (times > 1) | ((times == 1) & hashes.is_in(others.implode()))
        times.scatter(again.arg_true(), 0)
        return hashes.filter(again)

    def without_stored(self, events: pl.DataFrame, stored: pl.DataFrame) -> pl.DataFrame:
        """Drops the events whose fingerprint is in their member's fetched row."""
        if not self._trusted or FINGERPRINT not in events:
            return events
        key, may_match = self._table.layout.key, is_live(stored, self._table.layout.versioned)
        if self._changed_later.height:
            may_match &= ~stored[key].hash_rows().is_in(self._changed_later.hash_rows().implode())
        known = stored[FINGERPRINT].to_physical().filter(may_match)
        same = events[FINGERPRINT].to_physical().is_in(known.implode())
        if not same.any():
            return events
        same = same.fill_null(False) if same.has_nulls() else same
        self._fetched_same.append(pl.DataFrame([events[field].filter(same) for field in key]))
        return events.filter(~same)

    @property
    def count(self) -> int:
        """Counts the members that have been found unchanged."""
        return (int(self._times.sum() or 0) if self._found else 0) + self._fetched_same.rows

    def same(self) -> Iterator[pl.DataFrame]:
        """Gives the keys of the members that have been found unchanged."""
        yield from (self._durable(keys.filter(times > 0)) for keys, times in self._members())
        yield from self._fetched_same

    def unmatched(self) -> pl.DataFrame:
        """Gives the keys of the live members for which no row was dropped while the delivery was read."""
        return self._durable(pl.concat(keys.filter(times == 0) for keys, times in self._members()))
