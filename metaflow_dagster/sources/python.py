"""A Python function as a source. It is polled like a database, and its watermark is the ledger's."""

import re
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any

import polars as pl

from metaflow_dagster.conform.mapping import source_position
from metaflow_dagster.datasets.databases import DatabaseReading
from metaflow_dagster.datasets.databases.casting import as_database_text, comparable
from metaflow_dagster.datasets.python import calling, failures
from metaflow_dagster.datasets.python.results import frames_of, read_frames
from metaflow_dagster.errors import MetaflowError, Unavailable
from metaflow_dagster.frames.dtypes import type_of
from metaflow_dagster.frames.names import RECORD, source_field
from metaflow_dagster.frames.reading import Reading, SourceColumn, SpooledReading
from metaflow_dagster.ledger.records import schema_of
from metaflow_dagster.metadata.column_types import TEXT, TIMESTAMP
from metaflow_dagster.metadata.placeholders import fill_known
from metaflow_dagster.metadata.python_sources import function_name, source_file
from metaflow_dagster.metadata.specs import DatasetSpec
from metaflow_dagster.sources.base import OpenDelivery
from metaflow_dagster.sources.databases import PolledSource, SpooledRemainder
from metaflow_dagster.sources.watermark import Watermark
from metaflow_dagster.tables.sensitivity import sensitivity

_ISO_TIME = r"^\d{4}-\d\d-\d\d([ T])\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)?$"
_EXAMPLE = "written_as"  # in the mark: the latest time, if the function gave it as text


class PythonSource(PolledSource):
    """Calls the dataset's function, and reads all that it gives before the load begins."""

    @property
    def _dataset(self) -> DatasetSpec:
        assert self.spec.dataset
        return self.spec.dataset

    @property
    def _parameters(self) -> dict[str, str]:
        return {**self.connections.parameters, **self.spec.parameters}

    @property
    def _delivery_name(self) -> str:
        return fill_known(self._dataset.path, self._parameters)

    def open(self, opened: OpenDelivery) -> Reading:
        since = _since(self._watermark(opened.delivery)) if self.spec.watermark else None
        reading = self._read(opened, since)
        opened.primary_key = reading.primary_key
        return reading

    def new_rows(self, opened: OpenDelivery, reading: Reading) -> Reading:
        if not self.spec.watermark:
            return reading
        assert isinstance(reading, DatabaseReading)
        watermark = self._watermark(opened.delivery)
        if any(chunk.height for chunk in reading.chunks()):
            new = self._past_the_mark(opened, reading, watermark)
        else:
            opened.record.mark = watermark.unmoved(opened.txn.blobs(self.spec.name))
            new = SpooledReading(reading.place, reading.columns, opened.spool())
            new.spool.append(next(reading.chunks()))
        if reading.columns and not watermark.is_first_read:
            opened.remainder = SpooledRemainder(_AllRows(partial(self._read, opened, None), reading), new.spool)
        return new

    def _past_the_mark(self, opened: OpenDelivery, reading: DatabaseReading, watermark: Watermark) -> SpooledReading:
        """Keeps the rows past the watermark, and stores the new mark.

        Times that come as ISO 8601 text, as most APIs give them, are compared as times and loaded as they came.
        """
        position, columns = source_position(reading, self.spec.watermark or ""), reading.columns
        example = (
            _latest_time(reading, position) if watermark.stored(_EXAMPLE) or not watermark.stored("mark") else None
        )
        example = example or watermark.stored(_EXAMPLE)
        if example and columns[position].type == TEXT:
            reading.columns = (
                *columns[:position],
                replace(columns[position], type=TIMESTAMP),
                *columns[position + 1 :],
            )
        new = super().new_rows(opened, reading)
        assert isinstance(new, SpooledReading) and opened.record.mark
        if example:
            opened.record.mark = {**opened.record.mark, _EXAMPLE: example}
        reading.columns = new.columns = columns
        return new

    def _used_parameters(self) -> Mapping[str, str]:
        """The run's parameters that the function takes, and the table's own name if it takes that."""
        own = self.spec.parameters.keys() - {"schema", "table"}  # the definition has these
        with self._function() as function:
            used = {**calling.accepted_arguments(function, self._parameters), **super()._used_parameters()}
        return {name: value for name, value in used.items() if name not in own}

    def _read(self, opened: OpenDelivery, since: object) -> DatabaseReading:
        place, key = self._delivery_name, list[str]()

        def frames() -> Generator[pl.DataFrame, None, None]:
            with self._function() as function:
                result = calling.call(function, self._parameters, since, place)
                key.extend(calling.dlt_primary_key(result, place))
                yield from frames_of(result, place)

        known = schema_of(self.history.last_schema(self.spec.source_name) or [])
        with closing(frames()) as given:
            reading = read_frames(given, opened.spool(), place, self._dataset.null_values, known)
        reading.primary_key = tuple(key)
        return opened.resources.enter_context(reading)

    @contextmanager
    def _function(self) -> Iterator[Any]:
        """Gives the function, and turns whatever the user's code raises into a failure of this table."""
        try:
            with self.connections.functions.using(
                self._dataset, function_name(self._dataset, self._parameters)
            ) as found:
                yield found
            return
        except MetaflowError:
            raise
        except (Exception, SystemExit, pl.exceptions.PanicException) as error:
            message = self._failure(error)
        # Raised out here, so that the user's error, which may hold a secret, is not even its context.
        raise Unavailable(message)

    def _failure(self, error: BaseException) -> str:
        sensitive = sensitivity(self.catalog, self.ledger, {}).may_reach(self.spec.name)
        line, raised = failures.describe(error, source_file(self._dataset), self.catalog.settings, not sensitive)
        hidden = " Its message may quote a sensitive value: call the function yourself to see it." * sensitive
        return (
            f"{line or self._dataset.place}: {self._delivery_name} raised {raised.rstrip('.')}.{hidden} "
            "Mend the function or what it reads, and run again."
        )


@dataclass
class _AllRows:
    """Reads all that a function has, to find the members that have left it.

    `Remainder.chunks` for a function, which cannot give its keys alone. It is called once more, with no `since`.
    """

    read: Callable[[], Reading]
    first: Reading
    whole: Reading | None = None

    def __call__(self, positions: Sequence[int] | None = None, only_new: bool = False) -> Iterator[pl.DataFrame]:
        if only_new:  # a row that changed between the two calls is merged now, and again unchanged by the next load
            return
        self.whole = self.whole or self.read()
        fields = {column.name: source_field(at) for at, column in enumerate(self.whole.columns)}
        for chunk in self.whole.chunks():
            columns = (
                _as_in(column, chunk[fields[column.name]] if column.name in fields else None).alias(source_field(at))
                for at, column in enumerate(self.first.columns)
            )
            yield chunk.select(RECORD, *columns)


def _as_in(column: SourceColumn, values: pl.Series | None) -> pl.Expr:
    """Gives values of the second call as the column of the first. Text serves for any type."""
    if values is None:
        return pl.lit(None, pl.String)
    return pl.lit(values if type_of(values.dtype) == column.type else as_database_text(values))


def _latest_time(reading: Reading, position: int) -> str | None:
    """Finds the text of a column's latest time, if the column is text and all of it is ISO 8601 times."""
    if reading.columns[position].type != TEXT:
        return None
    texts = pl.concat(chunk[source_field(position)] for chunk in reading.chunks()).drop_nulls()
    if not texts.str.contains(_ISO_TIME).all():
        return None
    latest = comparable(texts, SourceColumn("", TIMESTAMP)).arg_max()
    return None if latest is None else str(texts[latest])


def _since(watermark: Watermark) -> object:
    """Gives the value to start at in the form that the function gave it, so that the two can be compared."""
    since, example = watermark.since[1], watermark.stored(_EXAMPLE)
    if not (isinstance(since, datetime) and (written := re.match(_ISO_TIME, example or ""))):
        return since
    separator, fraction, offset = written.groups("")
    if offset:
        since = since.replace(tzinfo=UTC).astimezone(datetime.fromisoformat(example).tzinfo)
    digits = f".{since.microsecond:06}".ljust(len(fraction), "0")[: len(fraction)]
    return f"{since:%Y-%m-%d}{separator}{since:%H:%M:%S}{digits}{offset}"
