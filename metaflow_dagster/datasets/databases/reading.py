"""One read of a database table or query."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Self

import polars as pl

from metaflow_dagster.datasets.databases.base import Rows
from metaflow_dagster.datasets.databases.settling import Settler, as_settled
from metaflow_dagster.frames.names import RECORD, source_field
from metaflow_dagster.frames.reading import SourceColumn
from metaflow_dagster.frames.spool import Spool, regrouped

_MOST_ROWS = 500_000
_MOST_CELLS = 4_000_000


class DatabaseReading:
    """Fetches all rows at once, to disk past a memory budget.

    The source's statement therefore ends before the load begins, every pass over the chunks sees the same rows, and a
    type that only the values can tell comes from all of them.
    """

    def __init__(self, place: str, rows: Rows, primary_key: tuple[str, ...], null_values: Sequence[str] = ()) -> None:
        self.place = place
        self.primary_key = tuple(name.strip() for name in primary_key)
        self.read_at = datetime.now(UTC)
        self.uncommitted_from, self.open_writes = rows.uncommitted_from, rows.open_writes
        self._padded = {position for position, field in enumerate(rows.fields) if field.padded}
        self._spool = Spool()
        settlers = [Settler(field, null_values) for field in rows.fields]
        try:
            for batch in rows.batches:
                self._keep(batch, settlers)
        except BaseException:
            self._spool.close()
            raise
        settled = [settler.settle() for settler in settlers]
        self.columns: tuple[SourceColumn, ...] = tuple(column for column, _ in settled)
        self._schema = {RECORD: pl.Int64()} | {source_field(n): dtype for n, (_, dtype) in enumerate(settled)}

    def _keep(self, batch: Sequence[pl.Series], settlers: Sequence[Settler]) -> None:
        first = self._spool.rows
        records = pl.int_range(first, first + len(batch[0]), dtype=pl.Int64, eager=True)
        fields = {source_field(n): settler.take(batch[n]) for n, settler in enumerate(settlers)}
        self._spool.append(pl.DataFrame({RECORD: records, **fields}))

    def chunks(self) -> Iterator[pl.DataFrame]:
        if not self._spool.rows:
            return iter([pl.DataFrame(schema=self._schema)])
        return regrouped(map(self._settled, self._spool), min(_MOST_ROWS, _MOST_CELLS // len(self._schema)))

    def _settled(self, frame: pl.DataFrame) -> pl.DataFrame:
        if frame.dtypes == list(self._schema.values()):
            return frame
        return pl.DataFrame([as_settled(values, self._schema[values.name]) for values in frame])

    def respelt(self) -> set[int]:
        """The positions of the columns that release 0.1.0 read differently: with the driver's trailing spaces."""
        return self._padded

    def locate(self, records: Sequence[int]) -> list[str]:
        return [f"{self.place}, row {record + 1}" for record in records]

    def close(self) -> None:
        self._spool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
