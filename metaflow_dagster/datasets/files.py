"""One or more files of a dataset as one reading."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack
from types import TracebackType
from typing import Self

import polars as pl

from metaflow_dagster.datasets.formats.base import LINES_PER_FILE, ORIGIN, chunk_rows, numbers
from metaflow_dagster.datasets.formats.content import Content
from metaflow_dagster.datasets.formats.joining import Joined, join_columns
from metaflow_dagster.datasets.formats.names import format_of
from metaflow_dagster.datasets.formats.opening import open_parts
from metaflow_dagster.datasets.formats.path_columns import path_columns
from metaflow_dagster.datasets.formats.places import Places
from metaflow_dagster.datasets.formats.shelf import Shelf
from metaflow_dagster.datasets.stores.base import SourceFile, Store
from metaflow_dagster.frames.dtypes import dtype_of
from metaflow_dagster.frames.names import PROBLEM, RECORD, UNPARSED, source_field
from metaflow_dagster.frames.reading import SourceColumn
from metaflow_dagster.frames.spool import Spool
from metaflow_dagster.metadata.column_types import TEXT
from metaflow_dagster.metadata.specs import DatasetSpec


def read_files(
    store: Store, files: Sequence[SourceFile], dataset: DatasetSpec, expected: Collection[str] = ()
) -> "FileReading":
    """`expected` are names that the seeds map: they help to find a header under a title."""
    return FileReading(store, files, dataset, expected)


class FileReading:
    """Entering reads the headers. Leaving raises `StillChanging` if a file changed, so leave before committing.

    Records are numbered from 0 with no gaps. A file that shows no columns, such as `[]`, lacks none.
    """

    def __init__(self, store: Store, files: Sequence[SourceFile], dataset: DatasetSpec, expected: Collection[str]):
        self._store, self._files, self._dataset, self._expected = store, files, dataset, expected
        self._places = Places()
        self._resources = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as resources:
            self._contents = [self._content(resources, index) for index in range(len(self._files))]
            formats = [format_of(file.path, self._dataset, self._store.place(file.path)) for file in self._files]
            contents = list(zip(self._contents, formats, strict=True))
            self._parts = open_parts(contents, self._dataset, self._expected, Shelf(resources.enter_context(Spool())))
            self._joined = join_columns(self._parts)
            self._from_paths = path_columns(self._files, self._dataset, self._joined.columns)
            self._as_read = len(self._parts) == 1 and bool(self._joined.columns)
            if not self._joined.columns:
                self._joined = Joined(self._presumed(), self._joined.places)
            self._resources = resources.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._resources.__exit__(kind, error, trace)

    @property
    def place(self) -> str:
        if not self._files:
            return self._dataset.name
        others = len(self._files) - 1
        return self._store.place(self._files[0].path) + (f" and {others:,} more" if others else "")

    @property
    def columns(self) -> tuple[SourceColumn, ...]:
        return (*self._joined.columns, *(column for column, _ in self._from_paths))

    def chunks(self) -> Iterator[pl.DataFrame]:
        first = 0
        for frame in _gathered(self._frames(), chunk_rows(len(self.columns)) // 5):
            self._places.note(first, frame[ORIGIN])
            yield self._chunk(frame, first)
            first += frame.height
        if not first:
            fields = {source_field(place): dtype_of(each.type or TEXT) for place, each in enumerate(self.columns)}
            yield pl.DataFrame(schema={RECORD: pl.Int64(), **fields})

    def locate(self, records: Sequence[int]) -> list[str]:
        if len(records) and max(records) >= self._places.count:
            for _ in self.chunks():
                pass
        return [f"{self._contents[index].place}:{line}" for index, line in self._places.find(records)]

    def digests(self) -> dict[str, str]:
        """Each path's SHA-256. It costs nothing once the chunks have been read."""
        return {file.path: content.digest() for file, content in zip(self._files, self._contents, strict=True)}

    def _content(self, resources: ExitStack, index: int) -> Content:
        file = self._files[index]
        path = resources.enter_context(self._store.local(file))
        return Content(path, self._store.place(file.path), file.size, index, self._dataset.encoding)

    def _presumed(self) -> tuple[SourceColumn, ...]:
        """Files with no records, in a format with no header, cannot be said to lack a column."""
        taken = {column.name.casefold() for column, _ in self._from_paths}
        names = {name.casefold(): name for name in sorted(self._expected) if name.casefold() not in taken}
        return tuple(map(SourceColumn, names.values()))

    def _frames(self) -> Iterator[pl.DataFrame]:
        for index, part in enumerate(self._parts):
            for frame in part.frames():
                yield frame if self._as_read else self._joined.arrange(frame, index, part, self._dataset)

    def _chunk(self, frame: pl.DataFrame, first: int) -> pl.DataFrame:
        if self._dataset.null_values:
            text = pl.col(pl.String).exclude(PROBLEM, UNPARSED)
            frame = frame.with_columns(pl.when(~text.is_in(self._dataset.null_values)).then(text))
        fields = [frame[source_field(place)] for place in range(len(self._joined.columns))]
        if self._from_paths:
            files = frame[ORIGIN] // LINES_PER_FILE
            for _, values in self._from_paths:
                fields.append(values.gather(files).alias(source_field(len(fields))))
        if PROBLEM in frame.columns and frame[PROBLEM].null_count() < frame.height:
            fields += [frame[PROBLEM], frame[UNPARSED]]
        return pl.DataFrame([numbers(first, frame.height, RECORD), *fields])


def _gathered(frames: Iterable[pl.DataFrame], rows: int) -> Iterator[pl.DataFrame]:
    """Joins small frames until they have `rows` rows or 32 MiB, where their types agree."""
    waiting: list[pl.DataFrame] = []
    height = size = 0
    for frame in filter(len, frames):
        if waiting and not _agree(waiting[-1], frame):
            yield _joined(waiting)
            waiting, height, size = [], 0, 0
        waiting.append(frame)
        height += frame.height
        size += 0 if height >= rows else int(frame.estimated_size())
        if height >= rows or size >= 2**25:
            yield _joined(waiting)
            waiting, height, size = [], 0, 0
    if waiting:
        yield _joined(waiting)


def _agree(one: pl.DataFrame, other: pl.DataFrame) -> bool:
    dtypes = one.schema
    return all(dtypes.get(name, dtype) == dtype for name, dtype in other.schema.items())


def _joined(frames: list[pl.DataFrame]) -> pl.DataFrame:
    return frames[0] if len(frames) == 1 else pl.concat(frames, how="diagonal", rechunk=len(frames) > 16)
