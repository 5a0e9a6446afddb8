"""Reads only a database's new rows, losing none and repeating none."""

from dataclasses import dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Any

import polars as pl

from metaflow_dagster.conform.mapping import source_position
from metaflow_dagster.errors import Held
from metaflow_dagster.frames.names import RECORD, source_field
from metaflow_dagster.frames.reading import Reading
from metaflow_dagster.frames.spool import Spool
from metaflow_dagster.loading.deliveries.readings import Spooled
from metaflow_dagster.loading.ledger.blobs import Blobs
from metaflow_dagster.loading.ledger.records import Load
from metaflow_dagster.merge.row_hash import encoded, stable_hashes
from metaflow_dagster.metadata.specs import TableSpec

_PARSERS: dict[str, Any] = {
    "int": int,
    "float": float,
    "Decimal": Decimal,
    "str": str,
    "bytes": bytes.fromhex,
    "date": date.fromisoformat,
    "datetime": datetime.fromisoformat,
}
_OCCURRENCE = "_occurrence"


@dataclass(frozen=True)
class Watermark:
    """The next read starts at `since`: the mark less the lookback. The rows from there on, and those with no value,
    are the window. The ledger keeps a hash of each of their values, by which they are known when read again."""

    spec: TableSpec
    last: Load | None  # the load that left the mark

    @property
    def since(self) -> tuple[str, object] | None:
        start = self._stored("since")
        return None if start is None else (self.spec.watermark or "", start)

    def _stored(self, name: str) -> Any:
        mark = self.last.mark if self.last else None
        if mark and mark["column"] != (self.spec.watermark or "").casefold():
            raise Held(
                f"{self.spec.place}: the watermark of {self.spec.name} was '{mark['column']}' and is now "
                f"'{self.spec.watermark}'. Change it back, or read all again with `mfd reload {self.spec.name}`."
            )
        return _PARSERS[mark[name][0]](mark[name][1]) if mark and mark.get(name) else None

    def new_rows(self, reading: Reading, spool: Spool, blobs: Blobs) -> tuple[Reading, dict[str, Any]]:
        """The reading without the rows that were loaded before, and the mark to store."""
        column = pl.col(source_field(source_position(reading, self.spec.watermark or "")))
        old, old_start = self._stored("mark"), self._stored("since")
        mark = max(filter(_is_value, [old, *(c.select(column.max()).item() for c in reading.chunks())]), default=None)
        start = None if mark is None else max(filter(_is_value, [old_start, self._looked_back(mark)]))
        repeats = self._repeats(reading, column.is_null() if old is None else column.is_null() | (column <= old), blobs)
        blobs.put("window", _hashes(reading, column.is_null() | (column >= start if start is not None else False)))
        for chunk in reading.chunks():
            spool.append(chunk.filter(~pl.col(RECORD).is_in(repeats.implode())) if repeats.len() else chunk)
        stored = {"column": (self.spec.watermark or "").casefold(), "mark": _text(mark), "since": _text(start)}
        return Spooled(reading.place, reading.columns, spool), stored

    def _looked_back(self, mark: Any) -> Any:
        lookback = self.spec.lookback
        if not lookback:
            return mark
        if isinstance(lookback, timedelta) and isinstance(mark, date):
            whole_days = timedelta(days=-(-lookback // timedelta(days=1)))
            return mark - (lookback if isinstance(mark, datetime) else whole_days)
        if isinstance(lookback, Decimal) and isinstance(mark, int | float | Decimal):
            return mark - type(mark)(lookback)
        raise Held(
            f"{self.spec.place}: a lookback of {lookback} cannot be taken from '{self.spec.watermark}', which holds "
            f"{type(mark).__name__} values. Use a number for numbers, and a span such as 10m for dates and times."
        )

    def _repeats(self, reading: Reading, candidate: pl.Expr, blobs: Blobs) -> pl.Series:
        window = list(blobs.get("window", self.last.id)) if self.last else []
        if not window:
            return pl.Series(RECORD, [], pl.Int64)
        before, again = pl.concat(window), _hashes(reading, candidate)
        shared = [name for name in again.columns if name != RECORD and name in before.columns]
        numbered = pl.int_range(pl.len()).over(shared).alias(_OCCURRENCE)
        return again.with_columns(numbered).join(before.with_columns(numbered), [*shared, _OCCURRENCE], "semi")[RECORD]


def _hashes(reading: Reading, wanted: pl.Expr) -> pl.DataFrame:
    """Column by column, so that the rows can still be known after a column is added or dropped."""
    names = {source_field(position): f".{column.name}" for position, column in enumerate(reading.columns)}
    return pl.concat(
        rows.select(
            RECORD, *(stable_hashes(_plain(rows, field)).cast(pl.String).alias(name) for field, name in names.items())
        )
        for rows in (chunk.filter(wanted) for chunk in reading.chunks())
    )


def _plain(rows: pl.DataFrame, field: str) -> pl.Series:
    """A decimal without its trailing zeros, since its scale may differ from one read to the next."""
    if not isinstance(rows.schema[field], pl.Decimal):
        return encoded(rows, [field])
    return encoded(rows.select(pl.col(field).cast(pl.String).str.replace(r"(\.\d*[1-9])0+$|\.0+$", "$1")), [field])


def _is_value(value: object) -> bool:
    return value is not None and value == value  # NaN is no mark


def _text(value: object) -> list[str] | None:
    if value is None:
        return None
    return [type(value).__name__, value.hex() if isinstance(value, bytes) else str(value)]
