"""One read of a database table or query, with one type for each column across all its batches."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from typing import Self

import polars as pl

from metaflow_dagster.datasets.databases.base import ResultColumn, ResultSet
from metaflow_dagster.datasets.databases.casting import as_database_text, cast_or_text, declared_dtype
from metaflow_dagster.frames.dtypes import dtype_of, type_of
from metaflow_dagster.frames.names import RECORD, source_field
from metaflow_dagster.frames.reading import SourceColumn
from metaflow_dagster.frames.spool import Spool, regrouped
from metaflow_dagster.metadata.column_types import BIGINT, DOUBLE, MAX_PRECISION, TEXT, ColumnType

_LEAST_WHOLE_DIGITS = 18  # whole digits for a number of no declared size, so that its type seldom changes between reads
_EXACT_IN_A_DOUBLE = 15


class _ColumnTyper:
    """Decides one column's type from all of its batches, so that every chunk has the same."""

    def __init__(self, field: ResultColumn, null_values: Sequence[str] = ()) -> None:
        self._field = field
        # Some drivers send numbers and times as text. A value that fits such a column is no text, whoever sends it.
        self._null_values = [text for text in null_values if cast_or_text(pl.Series([text]), field).dtype == pl.String]
        self._dtypes: set[pl.DataType] = set()
        self._whole_digits = 0

    def take(self, values: pl.Series) -> pl.Series:
        """Casts a batch, applies `null_values`, and notes the type that it has."""
        values = cast_or_text(values, self._field)
        if self._null_values and values.dtype == pl.String:
            values = cast_or_text(values.set(values.is_in(self._null_values).fill_null(False), None), self._field)
        if values.null_count() < len(values):
            self._dtypes.add(values.dtype)
            if self._field.type is None and (values.dtype.is_decimal() or values.dtype.is_integer()):
                ends = (Decimal(str(end)).adjusted() + 1 for end in (values.min(), values.max()))
                self._whole_digits = max(self._whole_digits, *ends)
        return values

    def decide(self) -> tuple[SourceColumn, pl.DataType]:
        """Gives the source column, and the dtype that its chunks will have."""
        column_type = self._field.type or self._seen_type()
        if column_type is None:
            dtype: pl.DataType = pl.String()
        elif len(self._dtypes) == 1 and column_type.kind != "decimal":
            dtype = next(iter(self._dtypes))
        elif pl.String in self._dtypes or (self._dtypes and column_type.kind == "timestamp"):
            dtype = pl.String()
        else:
            dtype = declared_dtype(self._field) if self._field.type else dtype_of(column_type)
        canonical = dtype == pl.String and (column_type is None or column_type.kind != "text" or self._field.numeric)
        name = self._field.name.strip()
        return SourceColumn(name, column_type, canonical=canonical, numeric=self._field.numeric), dtype

    def _seen_type(self) -> ColumnType | None:
        """Gives the type of a column that declares none, from its values. None if all were NULL."""
        dtypes = self._dtypes
        if not dtypes:
            return None
        if all(dtype.is_integer() or dtype.is_decimal() for dtype in dtypes):
            return self._exact_type()
        if dtypes == {pl.Int64(), pl.Float64()} and self._whole_digits <= _EXACT_IN_A_DOUBLE:
            return DOUBLE
        return type_of(next(iter(dtypes))) if len(dtypes) == 1 else TEXT

    def _exact_type(self) -> ColumnType:
        if self._dtypes == {pl.Int64()} and not self._field.numeric:
            return BIGINT
        scale = max(getattr(dtype, "scale", 0) for dtype in self._dtypes)
        if self._whole_digits + scale > MAX_PRECISION:
            return TEXT
        return ColumnType(
            "decimal", precision=min(max(self._whole_digits, _LEAST_WHOLE_DIGITS) + scale, MAX_PRECISION), scale=scale
        )


def _as_final_dtype(values: pl.Series, dtype: pl.DataType) -> pl.Series:
    if values.dtype == dtype:
        return values
    if values.null_count() == len(values):
        return pl.Series(values.name, dtype=dtype).extend_constant(None, len(values))
    return as_database_text(values) if dtype == pl.String else values.cast(dtype)


_MOST_ROWS = 500_000
_MOST_CELLS = 4_000_000


class DatabaseReading:
    """A `Reading` that fetches all its rows at once, to disk past a memory budget.

    The source's statement therefore ends before the load begins, every pass over the chunks sees the same rows, and a
    type that only the values can tell comes from all of them.
    """

    def __init__(
        self, place: str, rows: ResultSet, primary_key: tuple[str, ...], null_values: Sequence[str] = ()
    ) -> None:
        self.place = place
        self.primary_key = tuple(name.strip() for name in primary_key)
        self.read_at = datetime.now(UTC)
        self.uncommitted_from, self.open_writes = rows.uncommitted_from, rows.open_writes
        self._padded = {position for position, field in enumerate(rows.fields) if field.padded}
        self._spool = Spool()
        typers = [_ColumnTyper(field, null_values) for field in rows.fields]
        try:
            for batch in rows.batches:
                self._keep(batch, typers)
        except BaseException:
            self._spool.close()
            raise
        decided = [typer.decide() for typer in typers]
        self.columns: tuple[SourceColumn, ...] = tuple(column for column, _ in decided)
        self._schema = {RECORD: pl.Int64()} | {source_field(n): dtype for n, (_, dtype) in enumerate(decided)}

    def _keep(self, batch: Sequence[pl.Series], typers: Sequence[_ColumnTyper]) -> None:
        first = self._spool.rows
        records = pl.int_range(first, first + len(batch[0]), dtype=pl.Int64, eager=True)
        fields = {source_field(n): typer.take(batch[n]) for n, typer in enumerate(typers)}
        self._spool.append(pl.DataFrame({RECORD: records, **fields}))

    def chunks(self) -> Iterator[pl.DataFrame]:
        if not self._spool.rows:
            return iter([pl.DataFrame(schema=self._schema)])
        return regrouped(map(self._with_final_dtypes, self._spool), min(_MOST_ROWS, _MOST_CELLS // len(self._schema)))

    def _with_final_dtypes(self, frame: pl.DataFrame) -> pl.DataFrame:
        if frame.dtypes == list(self._schema.values()):
            return frame
        return pl.DataFrame([_as_final_dtype(values, self._schema[values.name]) for values in frame])

    def respelt(self) -> set[int]:
        """Gives the columns that release 0.1.0 read differently, with the driver's trailing spaces."""
        return self._padded

    def locate(self, records: Sequence[int]) -> list[str]:
        return [f"{self.place}, row {record + 1}" for record in records]

    def close(self) -> None:
        self._spool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
