"""Reads the log once for several tables, and cuts what each one lacks into parts that are loaded one by one."""

import io
import json
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import polars as pl

from metaflow_dagster.datasets.databases.base import TableName
from metaflow_dagster.datasets.databases.log.logged_table import LoggedTable
from metaflow_dagster.datasets.databases.log.position import COMMIT_LSN, COMMIT_TIME, XID, Position
from metaflow_dagster.datasets.databases.log.server import LogServer, SnapshotPoint

LINE, NUMBER = "line", "number"  # wal2json's JSON for one change, and its place among all the lines that were read
# A part ends with the transaction in which it reaches either size.
PART_CHANGES, PART_BYTES = 1_000_000, 512 * 2**20

_TEXT = r'"(?:[^"\\]|\\.)*"'
_TABLE = f'"schema":{_TEXT},"table":{_TEXT}'
_BEGIN = pl.Struct({"timestamp": pl.String, "lsn": pl.String})
_NAMES = pl.Struct({"columns": pl.List(pl.Struct({"name": pl.String}))})


class FrameFile:
    """Frames in a compressed temporary file, to be read again in any order."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - `close` does
        self._places: list[tuple[int, int]] = []

    def append(self, frame: pl.DataFrame) -> None:
        packed = frame.write_ipc(None, compression="lz4").getvalue()
        self._places.append((self._file.seek(0, io.SEEK_END), self._file.write(packed)))

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, number: int) -> pl.DataFrame:
        start, size = self._places[number]
        self._file.seek(start)
        return pl.read_ipc(io.BytesIO(self._file.read(size)))

    def close(self) -> None:
        self._file.close()


class _FrameSummary(NamedTuple):
    """The range of commits and the size of one frame of a backlog."""

    first_lsn: int
    last_lsn: int
    changes: int
    size: int


@dataclass(frozen=True)
class BacklogPart:
    """The transactions that committed from `start` to before `end`."""

    start: int
    end: int
    is_last: bool
    truncated_at: int | None = None  # the NUMBER of the TRUNCATE, if the part is one transaction that has one


@dataclass
class Backlog:
    """The changes that one table lacked at `position`, as far as the snapshot of `moment` saw them."""

    table: LoggedTable
    position: Position
    moment: SnapshotPoint
    complete_before: int = 0  # the snapshot saw every transaction that committed before this LSN
    _lines: FrameFile | None = None
    _summaries: list[_FrameSummary] = field(default_factory=list)
    _truncations: dict[int, int] = field(default_factory=dict)  # by commit LSN: the NUMBER of the last one

    def add(self, lines: pl.DataFrame) -> None:
        """Keeps those of the lines that the table lacks."""
        lines, truncates = lines.filter(self.position.lacks()), pl.col(LINE).str.starts_with('{"action":"T"')
        if self.table.has_partitions:  # which rows one of them had is not known, so a new copy follows
            lines = lines.filter(~truncates)
        if lines.is_empty():
            return
        self._truncations.update(lines.filter(truncates).select(COMMIT_LSN, NUMBER).iter_rows())
        self._lines = FrameFile() if self._lines is None else self._lines
        self._lines.append(lines.drop(XID))
        size = int(lines[LINE].str.len_bytes().cast(pl.Int64).sum())
        self._summaries.append(_FrameSummary(lines[COMMIT_LSN][0], lines[COMMIT_LSN][-1], lines.height, size))

    @property
    def has_changes(self) -> bool:
        return bool(self._summaries)

    def names_other_columns(self) -> bool:
        """Whether some change has a column under a name that the table does not have now."""
        known = [column.name for column in self.table.columns]
        names = pl.col(LINE).str.json_decode(_NAMES).struct["columns"].explode().struct["name"]
        whole = BacklogPart(0, self.moment.flushed, is_last=True)
        return any(lines.select((~names.is_in(known)).any()).item() for lines in self.lines(whole))

    def part(self, start: int) -> BacklogPart:
        """Gives the next part from this LSN on. A transaction with a TRUNCATE is one by itself."""
        end, changes, size = self.moment.flushed, 0, 0
        for summary in (summary for summary in self._summaries if summary.last_lsn >= start):
            changes, size = changes + summary.changes, size + summary.size
            if changes >= PART_CHANGES or size >= PART_BYTES:
                end = summary.last_lsn + 1
                break
        truncated_at = None
        if lsn := next((lsn for lsn in self._truncations if start <= lsn < end), None):
            is_next = next(self.lines(BacklogPart(start, lsn, False)), None) is None
            end, truncated_at = (lsn + 1, self._truncations[lsn]) if is_next else (lsn, None)
        is_last = not self._summaries or self._summaries[-1].last_lsn < end
        return BacklogPart(start, self.moment.flushed if is_last else end, is_last, truncated_at)

    def lines(self, part: BacklogPart) -> Iterator[pl.DataFrame]:
        """Yields the lines of one part, from its TRUNCATE on if it has one."""
        wanted = pl.col(COMMIT_LSN).is_between(part.start, part.end, closed="left")
        for number, summary in enumerate(self._summaries):
            if self._lines and summary.last_lsn >= part.start and summary.first_lsn < part.end:
                lines = self._lines[number].filter(wanted, pl.col(NUMBER) >= (part.truncated_at or 0))
                yield from [lines] if lines.height else ()

    def close(self) -> None:
        if self._lines:
            self._lines.close()


def read_log(server: LogServer, slot: str, moment: SnapshotPoint, backlogs: Sequence[Backlog]) -> None:
    """Fills the backlogs. A transaction that the snapshot does not see yet is left for the next read."""
    readers: dict[TableName, list[Backlog]] = defaultdict(list)
    for backlog in backlogs:
        for heap in backlog.table.heaps:
            readers[heap.table].append(backlog)
    complete_before, sees = moment.flushed, moment.snapshot.sees()
    for lines in _with_transactions(server.lines(slot, moment.flushed, readers or [backlogs[0].table.name])):
        complete_before = min([complete_before, *lines.filter(~sees)[COMMIT_LSN].head(1)])
        lines = lines.filter(sees, pl.col(COMMIT_LSN) < moment.flushed)
        for backlog, own in _by_backlog(lines, readers):
            backlog.add(own)
    for backlog in backlogs:
        backlog.complete_before = complete_before


def _with_transactions(batches: Iterator[Sequence[pl.Series]]) -> Iterator[pl.DataFrame]:
    """Gives each line the commit LSN and time from the line that began its transaction."""
    begin = pl.when(pl.col(LINE).str.starts_with('{"action":"B"')).then(LINE).str.json_decode(_BEGIN).struct
    halves = begin.field("lsn").str.split_exact("/", 1).struct
    high, low = (halves[half].str.to_integer(base=16) for half in (0, 1))
    time = begin.field("timestamp").str.strip_suffix("+00").str.to_datetime("%Y-%m-%d %H:%M:%S%.f", time_unit="us")
    count, last = 0, {COMMIT_LSN: 0, COMMIT_TIME: None}
    for xids, texts in batches:
        lines = pl.DataFrame({XID: xids, LINE: texts}).with_columns(
            (high * 2**32 + low).forward_fill().fill_null(last[COMMIT_LSN]).alias(COMMIT_LSN),
            time.forward_fill().fill_null(pl.lit(last[COMMIT_TIME], pl.Datetime("us"))).alias(COMMIT_TIME),
            pl.int_range(count, count + len(texts), dtype=pl.Int64).alias(NUMBER),
        )
        if lines.height:
            count, last = count + lines.height, lines.row(-1, named=True)
            yield lines


def _by_backlog(lines: pl.DataFrame, readers: dict[TableName, list[Backlog]]) -> Iterator[tuple[Backlog, pl.DataFrame]]:
    """Hands each line to the backlogs of the table that it names."""
    named = lines.with_columns(table=pl.col(LINE).str.extract(_TABLE, 0)).drop_nulls("table")
    pieces: dict[int, tuple[Backlog, list[pl.DataFrame]]] = {}
    for (text,), own in named.partition_by("table", as_dict=True, include_key=False).items():
        for backlog in readers.get(TableName(*json.loads(f"{{{text}}}").values()), ()):
            pieces.setdefault(id(backlog), (backlog, []))[1].append(own)
    for backlog, frames in pieces.values():
        yield backlog, frames[0] if len(frames) == 1 else pl.concat(frames).sort(NUMBER)
