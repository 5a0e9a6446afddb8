"""Reads only a database's new rows, losing none and repeating none."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import cached_property
from typing import Any
from zoneinfo import ZoneInfo

import polars as pl

from metaflow_dagster.conform.mapping import source_position
from metaflow_dagster.datasets.databases import DatabaseReading
from metaflow_dagster.datasets.databases.base import longer_than
from metaflow_dagster.datasets.databases.casting import as_database_text, comparable
from metaflow_dagster.errors import Held, command
from metaflow_dagster.frames.names import RECORD, source_field
from metaflow_dagster.frames.reading import Reading, SourceColumn, SpooledReading
from metaflow_dagster.frames.spool import Spool
from metaflow_dagster.ledger.blobs import Blobs
from metaflow_dagster.ledger.records import Load, now
from metaflow_dagster.merge.row_hash import stable_hashes
from metaflow_dagster.metadata.column_types import DATE, TIMESTAMP
from metaflow_dagster.metadata.secrets import MASK
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.sources.base import Delivery
from metaflow_dagster.sources.future import latest_allowed
from metaflow_dagster.sources.repeats import encoded

_PARSERS: dict[str, Callable[[str], object]] = {
    "int": int,
    "float": float,
    "Decimal": Decimal,
    "str": str,
    "bytes": bytes.fromhex,
    "datetime": datetime.fromisoformat,
}
# With no `lookback`, how far behind a row may be that a transaction had not committed when the source was read.
_LATE_TIME = timedelta(minutes=15)
_LATE_NUMBERS = 10_000


@dataclass(frozen=True)
class Watermark:
    """Picks the new rows of one read, and works out the mark that the next read starts from.

    The mark is the highest value so far. The next read starts at `since`: the mark less the lookback, or earlier where
    a row may yet commit. The rows from there on, and those with no mark, are the *window*. Their hashes are stored, so
    that they are known when they come again.
    """

    spec: TableSpec
    loads: Sequence[Load]  # the standing ones that read today's source
    delivery: Delivery
    parameters: Mapping[str, str]  # those of the run that the source uses
    by_load_id: bool = False  # its values are load ids. A load's rows commit together, so none can tie with the mark

    @cached_property
    def _last(self) -> Load | None:
        """The load that left the mark. A merge can afford to read everything again, so it starts afresh in doubt."""
        reread = {load.id for load in self.delivery.rereads}
        earlier = [load for load in self.loads if load.id not in reread]
        if self.spec.load != "append":
            return next((load for load in reversed(earlier) if not self._mismatch(load)), None)
        if earlier and (mismatch := self._mismatch(earlier[-1])):
            raise self._held(f"has rows that were read {mismatch}. Change that back")
        return earlier[-1] if earlier else None

    def _mismatch(self, load: Load) -> str | None:
        """Says why a load's mark does not hold for this read, or gives None if it does."""
        if not load.mark:
            return "with no watermark"
        if load.mark["column"] != self._column.casefold():
            return f"by the watermark '{load.mark['column']}', not '{self._column}'"
        if (used := load.mark.get("parameters", {})) != self.parameters:
            return "with " + (" ".join(f"--param {name}={value}" for name, value in used.items()) or "no --param")
        return None

    @property
    def is_first_read(self) -> bool:
        return self._last is None

    def _clock(self, form: str | None) -> datetime:
        """The time now, as the watermark's column would have it."""
        return self._as_in_column(now().replace(tzinfo=UTC), form)

    def _as_in_column(self, time: datetime, form: str | None) -> datetime:
        """Converts a time with a zone to the clock that the watermark's column goes by."""
        assert self.spec.dataset
        zone = UTC if form == "zoned" else ZoneInfo(self.spec.dataset.timezone)
        return time.astimezone(zone).replace(tzinfo=None)

    def _ahead(self, marks: pl.Series, form: str | None) -> pl.Series:
        """Finds the times that lie past `max_ahead`. Text counts as a time if it is written like one, year first."""
        limit = latest_allowed(self.spec, self._clock(form))
        if marks.dtype == pl.String:
            later = marks.str.contains(r"^\d{4}-\d\d-\d\d(?:$|[ T])") & (marks.str.replace("T", " ") > str(limit))
            return later.fill_null(False)
        return (marks > limit).fill_null(False) if marks.dtype == pl.Datetime else marks.is_null() & False

    def too_far_ahead(self, reading: Reading, form: str | None) -> str | None:
        """Describes the first row whose watermark lies past `max_ahead`."""
        for chunk, marks in _marked(reading, source_position(reading, self._column)):
            if (ahead := self._ahead(marks, form)).any():
                (place,) = reading.locate(chunk[RECORD].filter(ahead).head(1).to_list())
                hidden = any(column.sensitive for column in (*self.spec.columns, *self.spec.rules))
                return f"{place}: the watermark '{self._column}' is {MASK if hidden else marks.filter(ahead)[0]}"
        return None

    def check_format_1_mark(
        self, reading: Reading, all_rows: Callable[[Sequence[int]], Iterator[pl.DataFrame]], guard: str
    ) -> None:
        """Holds a table whose mark release 0.1.0 left, if going on from it could lose or repeat rows.

        `all_rows` reads some columns of the whole source. The next load leaves a mark of its own, so this happens once.
        """
        if self._last is None or self._last.definition is not None:
            return
        mark, position = self.stored("mark"), source_position(reading, self._column)
        is_padded = isinstance(reading, DatabaseReading) and reading.respelt()
        texts = (chunk[source_field(position)].cast(pl.String) for chunk in all_rows([position]))
        if is_padded and self.spec.load == "append":
            fault = "with trailing spaces in CHAR columns, so the rows at the mark would be added again"
        elif longer_than(mark) and any((each.str.len_chars() != len(mark)).any() for each in texts):
            fault = f"as if the text 10 came before 9 in '{self._column}', so rows may be missing or be added again"
        else:
            return
        name = self.spec.name
        raise Held(
            f"{reading.place}: release 0.1.0 loaded {name} {fault}. Run `{command('reload', name)}`. To go on from "
            f"the mark all the same, run `{command('accept', name)}`.",
            guard,
        )

    def _held(self, fault: str) -> Held:
        name = self.spec.name
        return Held(f"{self.spec.place}: {name} {fault}, or read all again with `{command('reload', name)}`.")

    @property
    def _column(self) -> str:
        return self.spec.watermark or ""

    def stored(self, name: str) -> Any:
        """Gives one part of the mark that the last load left."""
        return _part(self._last, name)

    @property
    def since(self) -> tuple[str, object]:
        """The column, and the value to start at in the form that the column has. A first read has no value."""
        start, form = self.stored("since"), self.stored("form")
        if start is None:
            return self._column, None
        return self._column, start.date() if form == "date" else start.replace(tzinfo=UTC) if form else start

    def new_rows(self, reading: Reading, spool: Spool, blobs: Blobs) -> tuple[Reading, dict[str, Any]]:
        """The reading without the rows that were loaded before, and the mark to store."""
        position = source_position(reading, self._column)
        form = _form(reading, position) or self.stored("form")
        mark = self._highest([each.filter(~self._ahead(each, form)).max() for _, each in _marked(reading, position)])
        start = self._next_start(mark, reading, form)
        blobs.put("window", _value_hashes(_from(start, reading, position), reading.columns))
        repeats = self._repeats(reading, position, blobs).implode()
        for chunk in _from(self.stored("since"), reading, position):
            spool.append(chunk.filter(~pl.col(RECORD).is_in(repeats)))
        return SpooledReading(reading.place, reading.columns, spool), {
            "column": self._column.casefold(),
            "parameters": dict(self.parameters),
            "mark": _text(mark),
            "since": _text(start),
            "form": form,
        }

    def unmoved(self, blobs: Blobs) -> dict[str, Any]:
        """For a read that gave no rows at all: keeps the last window, and gives the mark to store."""
        for part in list(blobs.get("window", self._last.id)) if self._last else ():
            blobs.put("window", part)
        last = self._last.mark if self._last else None
        return dict(last or {"column": self._column.casefold(), "parameters": dict(self.parameters)})

    def newer(self, reading: Reading, blobs: Blobs) -> int:
        """In a reload: how many of the rows lie past the mark that the loads which it makes again had reached.

        Rows from the future that those loads took lie past it as well, and do not count.
        """
        mark = next((_part(load, "mark") for load in self.delivery.rereads[-1:] if not self._mismatch(load)), None)
        if mark is None:
            return 0
        position = source_position(reading, self._column)
        past = [chunk.filter(each > mark) for chunk, each in _marked(reading, position) if each.count()]
        window = list(blobs.get("window", self.delivery.rereads[-1].id))
        had = _read_before(past, reading.columns, position, pl.concat(window)).len() if past and window else 0
        return sum(rows.height for rows in past) - had

    def _highest(self, highest: list[Any]) -> Any:
        """The new mark, which never goes back."""
        found = [value for value in (self.stored("mark"), *highest) if value is not None]
        if not found:
            return None
        kinds = {_kind(value) for value in found}
        if len(kinds) > 1 or type(found[0]).__name__ not in _PARSERS:
            raise self._held(f"cannot order '{self._column}' by its {' and '.join(sorted(kinds))} values. Mend them")
        return max(found)

    def _next_start(self, mark: Any, reading: Reading, form: str | None) -> Any:
        """Where the next read starts, which is never before this one did."""
        if mark is None:
            return None
        if self.by_load_id and isinstance(mark, int):
            return mark + 1
        reached = min(mark, self._clock(form)) if isinstance(mark, datetime) else mark
        start, last = self._looked_back(reached), self.stored("since")
        if isinstance(reading, DatabaseReading):
            start = min(start, self._lowest_uncommitted(mark, reading, form))
        return start if last is None else max(start, last)

    def _lowest_uncommitted(self, mark: Any, reading: DatabaseReading, form: str | None) -> Any:
        """The lowest value that a transaction which was open during the read is expected to commit."""
        if reading.uncommitted_from is not None:
            return reading.uncommitted_from
        if self.spec.lookback is not None:
            return mark
        if isinstance(mark, datetime):
            return self._as_in_column(reading.read_at - _LATE_TIME, form)
        return mark - _LATE_NUMBERS if reading.open_writes and _kind(mark) == "number" else mark

    def _looked_back(self, mark: Any) -> Any:
        lookback = self.spec.lookback
        if not lookback:
            return mark
        if isinstance(lookback, timedelta) and isinstance(mark, datetime):
            return mark - min(lookback, mark - datetime.min)
        if isinstance(lookback, Decimal) and _kind(mark) == "number":
            return mark - type(mark)(lookback)
        raise Held(
            f"{self.spec.place}: a lookback of {lookback} cannot be taken from '{self._column}', which holds "
            f"{_kind(mark)} values. Use a number for numbers, and a span such as 10m for dates and times."
        )

    def _repeats(self, reading: Reading, position: int, blobs: Blobs) -> pl.Series:
        """Finds the records of this read that the last load has taken already."""
        parts = list(blobs.get("window", self._last.id)) if self._last else []
        if not parts:
            return pl.Series(RECORD, [], pl.Int64)
        window = pl.concat(parts)
        repeats = _read_before(reading.chunks(), reading.columns, position, window)
        if self.spec.load != "append" or self.spec.lookback:
            return repeats
        # Behind the mark, rows are read again only to find late ones. One that was updated must not be added twice.
        behind = (chunk.filter(_before(each, self.stored("mark"))) for chunk, each in _marked(reading, position))
        return pl.concat([repeats, _with_no_new_row(behind, reading.columns, position, window)])


def _part(load: Load | None, name: str) -> Any:
    value = load.mark.get(name) if load and load.mark else None
    return _PARSERS[value[0]](value[1]) if isinstance(value, list) else value


def _marked(reading: Reading, position: int) -> Iterator[tuple[pl.DataFrame, pl.Series]]:
    """Gives each chunk with its values of the watermark, converted for ordering."""
    column = reading.columns[position]
    return ((chunk, as_marks(chunk[source_field(position)], column)) for chunk in reading.chunks())


def _from(start: object, reading: Reading, position: int) -> Iterator[pl.DataFrame]:
    """Keeps the rows from `start` on. A warehouse query gives all its rows, and a database may give too many."""
    if isinstance(start, datetime) and reading.columns[position].type == DATE:
        start = datetime.combine(start, datetime.min.time())
    return (chunk.filter(~_before(each, start)) for chunk, each in _marked(reading, position))


def _form(reading: Reading, position: int) -> str | None:
    """Tells whether the watermark's column holds dates, times with a zone, or (None) anything else."""
    column = reading.columns[position]
    if column.type == DATE:
        return "date"
    zoned = column.type == TIMESTAMP and any(is_zoned(rows[source_field(position)]) for rows in reading.chunks())
    return "zoned" if zoned else None


def _kind(value: object) -> str:
    name = type(value).__name__
    return {"int": "number", "float": "number", "Decimal": "number", "str": "text"}.get(name, name)


def _text(value: object) -> list[str] | None:
    if value is None:
        return None
    return [type(value).__name__, value.hex() if isinstance(value, bytes) else str(value)]


_OFFSET = r":\d\d(?:\.\d+)?(?:Z|[+-]\d\d:\d\d)$"


def is_zoned(values: pl.Series) -> bool:
    if isinstance(values.dtype, pl.Datetime):
        return values.dtype.time_zone is not None
    return values.dtype == pl.String and values.str.contains(_OFFSET).any()


def as_marks(values: pl.Series, column: SourceColumn) -> pl.Series:
    """Converts a column's values for ordering: times to UTC microseconds, and what has no place in the order to NULL.

    One odd value, such as a zero date, makes a read give its whole column as text.
    """
    typed = comparable(values, column)
    if isinstance(typed.dtype, pl.Date | pl.Datetime):
        return typed.cast(pl.Datetime("us"))
    return typed.set(~typed.is_finite().fill_null(True), None) if typed.dtype.is_float() else typed


def _window_text(values: pl.Series, column: SourceColumn) -> pl.Series:
    """Gives the text by which a value is known when it is read again. The ledger keeps hashes of it."""
    typed = comparable(values, column)
    text = as_database_text(typed.cast(pl.Datetime("us")) if isinstance(typed.dtype, pl.Datetime) else typed)
    if values.dtype == pl.String:
        text = text.fill_null(values)
    numeric = typed.dtype.is_numeric() or (typed.dtype == pl.String and column.canonical)
    return text.str.replace(r"(\.\d*[1-9])0+$|\.0+$", "$1") if numeric else text


def _before(marks: pl.Series, start: object) -> pl.Series:
    """Which marks come before `start` for certain. Databases agree on the order of texts only if just digits differ."""
    if start is None or marks.null_count() == marks.len():
        return pl.repeat(False, marks.len(), eager=True)
    mark, limit = pl.col("mark"), pl.lit(start)
    earlier = mark < limit
    if isinstance(start, str):
        earlier &= mark.str.replace_all("[0-9]", "0") == limit.str.replace_all("[0-9]", "0")
    return marks.to_frame("mark").select(earlier.fill_null(False)).to_series()


_OCCURRENCE = "_occurrence"


def _value_hashes(chunks: Iterable[pl.DataFrame], columns: Sequence[SourceColumn]) -> pl.DataFrame:
    """Hashes the rows column by column, so that they can still be known after a column is added or dropped."""
    return pl.concat(rows.select(RECORD, *(_hashed(rows, columns, n) for n in range(len(columns)))) for rows in chunks)


def _read_before(
    chunks: Iterable[pl.DataFrame], columns: Sequence[SourceColumn], mark: int, window: pl.DataFrame
) -> pl.Series:
    """Finds the records that the last window had, counting duplicates. `mark` is the watermark column's position."""
    marks = window[_name(columns[mark])].unique().implode()
    again = _value_hashes((rows.filter(_hashed(rows, columns, mark).is_in(marks)) for rows in chunks), columns)
    shared = [name for name in again.columns if name != RECORD and name in window.columns]
    numbered = pl.int_range(pl.len()).over(shared).alias(_OCCURRENCE)
    return again.with_columns(numbered).join(window.with_columns(numbered), [*shared, _OCCURRENCE], "semi")[RECORD]


def _with_no_new_row(
    chunks: Iterable[pl.DataFrame], columns: Sequence[SourceColumn], mark: int, window: pl.DataFrame
) -> pl.Series:
    """Finds the records whose value of the watermark has no more rows than it had in the last window."""
    name = _name(columns[mark])
    marks = pl.concat(rows.select(RECORD, _hashed(rows, columns, mark)) for rows in chunks)
    return marks.join(window.group_by(name).len(), name).filter(pl.len().over(name) <= pl.col("len"))[RECORD]


def _hashed(rows: pl.DataFrame, columns: Sequence[SourceColumn], position: int) -> pl.Series:
    values = _window_text(rows[source_field(position)], columns[position]).to_frame("value")
    is_repeated = any(_name(other) == _name(columns[position]) for other in columns[:position])
    name = f"{position}{_name(columns[position])}" if is_repeated else _name(columns[position])
    return stable_hashes(encoded(values, ["value"])).cast(pl.String).alias(name)


def _name(column: SourceColumn) -> str:
    return f".{column.name.casefold()}"
