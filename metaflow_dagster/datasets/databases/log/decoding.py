"""Turns wal2json's lines into frames of text, and finds the large values that the log left out.

The server keeps a large value out of line (TOAST), and logs it only when it changes.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import datetime
from itertools import accumulate

import polars as pl

from metaflow_dagster.datasets.databases.log.backlog import LINE, NUMBER, FrameFile
from metaflow_dagster.datasets.databases.log.logged_table import LoggedTable, TableStructure
from metaflow_dagster.datasets.databases.log.position import COMMIT_LSN, COMMIT_TIME

ACTION = "action"
IS_INSERT, IS_UPDATE, IS_DELETE = (pl.col(ACTION) == letter for letter in "IUD")

_VALUES = pl.List(pl.Struct({"name": pl.String, "value": pl.String}))
_CHANGE = pl.Struct({ACTION: pl.String, "columns": _VALUES, "identity": _VALUES})
_UNQUOTED = r',"value":([^"n][^}]*)\}'  # a JSON reader would take a number for a double, and lose digits


def new(position: int) -> str:
    """Names the field for a column's value after a change."""
    return f"new{position}"


def old(position: int) -> str:
    """Names the field for a key column's value before a change."""
    return f"old{position}"


def first(position: int) -> str:
    """Names the field for a key column's value before the row's first change among those at hand."""
    return f"first{position}"


def left_out(position: int) -> str:
    """Names the field that says whether a column's value is unchanged and was left out of the log."""
    return f"left_out{position}"


class Changes:
    """A table's changes in order, each with ACTION, NUMBER, COMMIT_TIME and the fields above."""

    def __init__(
        self, table: LoggedTable, key: Sequence[int], before: TableStructure, begun: Collection[str], time: datetime
    ) -> None:
        """Starts with no changes. `before` is the table as it was last loaded.

        `begun` are the columns added since then that the log has shown already.
        """
        self._table, self.key, self._frames = table, key, FrameFile()
        former = {number: name for number, name, *_ in before["columns"]}
        self._positions = {former[c.number]: at for at, c in enumerate(table.columns) if c.number in former}
        self._positions |= {column.name: at for at, column in enumerate(table.columns)}
        self._known = {at for at, c in enumerate(table.columns) if c.number in former or c.name in begun}
        self._added = {at: column.name for at, column in enumerate(table.columns) if column.number not in former}
        self._heights: list[int] = []
        self._lsn, self.time = 0, time  # of the last change
        self.incomplete: set[int] = set()  # the columns that some change leaves out

    @property
    def begun(self) -> list[str]:
        """The columns added since the last load that the log has shown so far."""
        return [name for at, name in self._added.items() if at in self._known]

    def add(self, lines: pl.DataFrame) -> None:
        """Parses lines of the log, and keeps their changes."""
        lines = lines.with_columns(self._rising_times(lines))
        self._lsn, self.time = lines[COMMIT_LSN][-1], lines[COMMIT_TIME][-1]
        quoted = lines[LINE].str.replace_all(_UNQUOTED, ',"value":"$1"}')
        parsed = quoted.str.json_decode(_CHANGE).struct.unnest()
        after, before = self._by_column(parsed["columns"]), self._by_column(parsed["identity"])
        fields = [field for at in range(len(after)) for field in self._fields(at, after[at], before[at])]
        changes = parsed.select(ACTION, lines[NUMBER], lines[COMMIT_TIME], *fields).filter(pl.col(ACTION) != "T")
        self.incomplete.update(at for at in range(len(after)) if changes[left_out(at)].any())
        self._frames.append(changes)
        self._heights.append(changes.height)

    def _rising_times(self, lines: pl.DataFrame) -> pl.Expr:
        """Puts each transaction at least a microsecond after the one before, as the server's clock may step back."""
        count = (pl.col(COMMIT_LSN) != pl.col(COMMIT_LSN).shift(fill_value=self._lsn)).cum_sum().cast(pl.Int64)
        floor = pl.lit(self.time, pl.Datetime("us")).cast(pl.Int64)
        rising = pl.max_horizontal((pl.col(COMMIT_TIME).cast(pl.Int64) - count).cum_max(), floor) + count
        return rising.cast(pl.Datetime("us")).alias(COMMIT_TIME)

    def _by_column(self, lists: pl.Series) -> list[tuple[pl.Series, pl.Series]]:
        """Gives for each column its values, and which of the lists name it."""
        cells = lists.rename("cell").to_frame().with_row_index("row").explode("cell").unnest("cell").drop_nulls("name")
        nowhere = pl.repeat(None, len(lists), dtype=pl.UInt32, eager=True)
        found = [(nowhere.cast(pl.String), nowhere.is_not_null())] * len(self._table.columns)
        for (name,), own in cells.partition_by("name", as_dict=True, include_key=False).items():
            if (at := self._positions.get(str(name))) is not None:
                places = nowhere.clone().scatter(own["row"], pl.int_range(own.height, dtype=pl.UInt32, eager=True))
                values, named = own["value"].gather(places), places.is_not_null()
                found[at] = values.zip_with(named, found[at][0]), named | found[at][1]
        return found

    def _fields(
        self, at: int, after: tuple[pl.Series, pl.Series], before: tuple[pl.Series, pl.Series]
    ) -> Iterator[pl.Expr]:
        """Yields one column's fields. An update's old row has what the new one leaves out, if it is logged whole."""
        (value, is_named), (old_value, was_named) = after, before
        exists = pl.lit(True) if at in self._known else pl.lit((is_named | was_named).cum_max())
        if is_named.any() or was_named.any():
            self._known.add(at)
        is_large = IS_UPDATE & exists & self._table.columns[at].can_be_large
        yield pl.when(is_named).then(value).when(IS_UPDATE).then(old_value).alias(new(at))
        yield (is_large & pl.lit(~is_named & ~was_named)).alias(left_out(at))
        if at in self.key:
            yield pl.when(was_named).then(old_value).otherwise(value).alias(old(at))

    def __iter__(self) -> Iterator[pl.DataFrame]:
        """Gives the changes. A value that was left out comes from an earlier change of its row, if one has it."""
        if not self.incomplete:
            yield from (self._frames[number] for number in range(len(self._frames)))
            return
        starts, earlier = list(accumulate(self._heights, initial=0)), self._earlier_changes()
        rows_with_value = {at: self._last_with_value(at, earlier) for at in self.incomplete}
        firsts = _chain_ends(earlier, earlier.is_not_null())
        for number, (start, height) in enumerate(zip(starts, self._heights, strict=False)):
            changes = self._frames[number]
            for at, rows in rows_with_value.items():
                if changes[left_out(at)].any():
                    changes = changes.with_columns(self._rows(rows.slice(start, height), [new(at), left_out(at)]))
            keys = self._rows(firsts.slice(start, height), [old(at) for at in self.key])
            yield changes.hstack(keys.rename({old(at): first(at) for at in self.key}))

    def _select_from_all(self, *columns: pl.Expr | str) -> pl.DataFrame:
        return pl.concat(self._frames[number].select(columns) for number in range(len(self._frames)))

    def _earlier_changes(self) -> pl.Series:
        """Gives for each update the row of the change before it to the same source row, through any change of key."""
        names = {"new": new, "old": old}
        hashes = (_hash([name(at) for at in self.key]).alias(side) for side, name in names.items())
        keys = self._select_from_all(*hashes, IS_UPDATE.alias("updates")).with_row_index("row")
        written = keys.select(pl.col("row") + 1, key="new", earlier="row")
        found = keys.join_asof(written, on="row", by_left="old", by_right="key", check_sortedness=False)
        return found.select(pl.when("updates").then("earlier")).to_series()

    def _last_with_value(self, at: int, earlier: pl.Series) -> pl.Series:
        """Gives for each change the last one of its row, up to itself, that has this column's value."""
        return _chain_ends(earlier, self._select_from_all(left_out(at)).to_series() & earlier.is_not_null())

    def _rows(self, rows: pl.Series, fields: Sequence[str]) -> pl.DataFrame:
        """Fetches these rows, counted over all frames, and reads only the frames that have one."""
        starts = pl.Series(list(accumulate(self._heights, initial=0)), dtype=pl.UInt32)
        wanted = pl.DataFrame({"row": rows, "frame": starts.search_sorted(rows, side="right") - 1}).with_row_index()
        groups: Mapping[tuple[int, ...], pl.DataFrame] = wanted.partition_by("frame", as_dict=True)
        found = (
            self._frames[number].select(fields)[own["row"] - starts[number]].with_columns(own["index"])
            for (number,), own in groups.items()
        )
        return pl.concat(found).sort("index").drop("index") if groups else self._frames[0].select(fields).clear()

    def close(self) -> None:
        self._frames.close()


def _hash(fields: Sequence[str]) -> pl.Expr:
    """Hashes a key to 128 bits, so that no two keys can be taken for one."""
    values = pl.struct(pl.col(field).alias(str(number)) for number, field in enumerate(fields))
    return values.hash(1).cast(pl.UInt128) * 2**64 + values.hash(2).cast(pl.UInt128)


def _chain_ends(earlier: pl.Series, goes_on: pl.Series) -> pl.Series:
    """Follows `earlier` from each row for as long as it `goes_on`. Each round doubles the distance covered."""
    ends = earlier.zip_with(goes_on, pl.int_range(len(earlier), dtype=pl.UInt32, eager=True))
    while not (further := ends.gather(ends)).equals(ends):
        ends = further
    return ends
