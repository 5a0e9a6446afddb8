"""Reads one or more files of a dataset, in any formats, as one `Reading`."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from types import TracebackType
from typing import Self

import polars as pl

from metaflow_dagster.datasets.formats.base import (
    LINES_PER_FILE,
    ORIGIN,
    SKIPPED,
    FormatReader,
    chunk_rows,
    row_numbers,
    with_null_values,
)
from metaflow_dagster.datasets.formats.content import FileContent
from metaflow_dagster.datasets.formats.csv.reader import CsvReader
from metaflow_dagster.datasets.formats.csv.skipping import RecordFilter
from metaflow_dagster.datasets.formats.delivery_columns import JoinedColumns, join_columns, path_columns
from metaflow_dagster.datasets.formats.footers import Footers
from metaflow_dagster.datasets.formats.opening import open_readers
from metaflow_dagster.datasets.formats.spooling import DeliverySpool
from metaflow_dagster.datasets.formats.zips import Archives
from metaflow_dagster.datasets.stores.base import SourceFile, Store
from metaflow_dagster.delimited.headers import FirstRows
from metaflow_dagster.frames.dtypes import dtype_of
from metaflow_dagster.frames.names import FINGERPRINT, PROBLEM, RECORD, UNPARSED, source_field
from metaflow_dagster.frames.reading import SourceColumn
from metaflow_dagster.metadata.column_types import TEXT
from metaflow_dagster.metadata.file_formats import format_of, is_zip
from metaflow_dagster.metadata.path_patterns import PathPattern
from metaflow_dagster.metadata.specs import DatasetSpec, FileFormat


def read_files(
    store: Store,
    files: Sequence[SourceFile],
    dataset: DatasetSpec,
    expected: Collection[str] = (),
    sensitive: bool = False,
) -> "FileReading":
    """Gives a reading of the files, to be used in a `with` block.

    `expected` are the column names that the seeds map, which help to find a header under a title. If the files are
    `sensitive`, no message shows a line of them.
    """
    return FileReading(store, files, dataset, expected, sensitive)


@dataclass(frozen=True)
class FileEnding:
    """How one file ends, which tells whether it may have been cut short."""

    place: str
    has_line_end: bool | None  # None for a format without lines, and for an empty file
    footer: pl.DataFrame  # the records that `skip_footer` dropped, as a chunk, if any; its RECORD cannot be located


class FileReading:
    """The files of one delivery as a `Reading`.

    Entering reads the headers. Leaving raises `StillChanging` if a file changed, so leave before committing. Records
    are numbered from 0 with no gaps. A file that shows no columns, such as `[]`, lacks none.
    """

    def __init__(
        self,
        store: Store,
        files: Sequence[SourceFile],
        dataset: DatasetSpec,
        expected: Collection[str],
        sensitive: bool,
    ):
        self._store, self._files, self._dataset, self._expected = store, files, dataset, expected
        self._sensitive = sensitive
        self._lines = _RecordLines()
        self._resources = ExitStack()
        self._has_read_all = False

    def __enter__(self) -> Self:
        with ExitStack() as resources:
            contents = self._open_files(resources)
            self._readers = open_readers(contents, self._dataset, self._expected, DeliverySpool(resources))
            self._footers = [Footers(reader, self._dataset) for reader in self._readers]
            self._joined = join_columns(self._readers)
            self._from_paths = path_columns(self._owners, self._dataset, self._joined.columns)
            self._has_one_reader = len(self._readers) == 1 and bool(self._joined.columns)
            if not self._joined.columns:
                self._joined = JoinedColumns(self._expected_columns(), self._joined.places)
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

    @property
    def record_grammar(self) -> str | None:
        """For one delimited file, how its records are parsed. None for any other delivery."""
        reader = self._readers[0] if self._has_one_reader and len(self._contents) == 1 else None
        return reader.grammar if isinstance(reader, CsvReader) else None

    def chunks(self, known: RecordFilter | None = None) -> Iterator[pl.DataFrame]:
        """Yields the records, as `Reading.chunks` does.

        If there is a `record_grammar`, the `known` records are left out. The others keep their numbers, and get
        FINGERPRINT.
        """
        first = 0
        for frame in _coalesced(self._frames(known), chunk_rows(len(self.columns)) // 5):
            if not (known and frame[SKIPPED][-1]):
                self._lines.note(first, frame[ORIGIN])
            yield self._chunk(frame, first)
            first += frame.height
        self._has_read_all = True
        if not first:
            yield self._no_records()

    def locate(self, records: Sequence[int]) -> list[str]:
        if len(records) and max(records) >= self._lines.count:
            deque(self.chunks(), maxlen=0)
        return [f"{self._contents[index].place}:{line}" for index, line in self._lines.find(records)]

    def digests(self) -> dict[str, str]:
        """Gives each path's SHA-256. This costs nothing once the chunks have been read."""
        return {path: content.digest() for path, content in self._on_disk.items()}

    def heads(self) -> list[tuple[str, FirstRows]]:
        """Gives the place and first rows of each text file or sheet, but for files that start like the one before."""
        return [(reader.contents[0].place, head) for reader in self._readers if (head := reader.head)]

    def respelt(self) -> set[int]:
        """Gives the columns in which the chunks so far had a value that release 0.1.0 read differently."""
        readers = zip(self._readers, self._joined.places, strict=True)
        found = {places[at] for reader, places in readers for at in reader.respelt if 0 <= at < len(places)}
        hive = PathPattern(self._dataset.path).hive_parameters
        values = ((name, value, file.path) for file in self._files for name, value in file.parameters.items())
        decoded = {name.casefold() for name, value, path in values if name in hive and f"={value}/" not in path}
        parameters = (at for at, column in enumerate(self.columns) if column.origin == "parameter")
        return found | {at for at in parameters if self.columns[at].name.casefold() in decoded}

    def separators(self) -> set[str]:
        """Gives what the files have between their values."""
        return {reader.separator for reader in self._readers}

    def endings(self) -> list[FileEnding]:
        """Tells how each file ends, also within a zip. This costs nothing once the chunks have been read."""
        self._read_to_end()
        endings, nothing = [], pl.DataFrame()
        for index, (reader, footers) in enumerate(zip(self._readers, self._footers, strict=True)):
            for content in reader.contents:
                dropped = footers.dropped(content)
                footer = nothing if dropped is None else self._chunk(self._arranged(dropped, index, reader), 0)
                endings.append(FileEnding(content.place, content.has_line_end, footer))
        return endings

    def _open_files(self, resources: ExitStack) -> list[tuple[FileContent, FileFormat]]:
        """Gives what there is to read, with its format: each file, or the files in it if it is a zip."""
        self._on_disk: dict[str, FileContent] = {}
        self._owners: list[SourceFile] = []  # for each content, its file
        contents: list[tuple[FileContent, FileFormat]] = []
        archives = Archives()
        for file in self._files:
            path, place = resources.enter_context(self._store.local(file)), self._store.place(file.path)
            content = FileContent(path, place, file.size, len(contents), self._dataset.encoding, self._sensitive)
            named = archives.members(content, file.path) if is_zip(file.path) else [(content, file.path)]
            contents += [(each, format_of(name, self._dataset, each.place)) for each, name in named]
            self._owners += [file] * len(named)
            self._on_disk[file.path] = content
        resources.callback(archives.close)
        self._contents = [content for content, _ in contents]
        return contents

    def _read_to_end(self) -> None:
        for _ in () if self._has_read_all else self.chunks():
            pass

    def _no_records(self) -> pl.DataFrame:
        fields = {source_field(place): dtype_of(each.type or TEXT) for place, each in enumerate(self.columns)}
        return pl.DataFrame(schema={RECORD: pl.Int64(), **fields})

    def _expected_columns(self) -> tuple[SourceColumn, ...]:
        """Gives the columns that the seeds expect. Files with no records and no header cannot be said to lack one."""
        taken = {column.name.casefold() for column, _ in self._from_paths}
        names = {name.casefold(): name for name in sorted(self._expected) if name.casefold() not in taken}
        return tuple(map(SourceColumn, names.values()))

    def _frames(self, known: RecordFilter | None) -> Iterator[pl.DataFrame]:
        for index, reader in enumerate(self._readers):
            frames = reader.frames(known) if isinstance(reader, CsvReader) else reader.frames()
            for frame in self._footers[index].data(frames):
                yield self._arranged(frame, index, reader)

    def _arranged(self, frame: pl.DataFrame, index: int, reader: FormatReader) -> pl.DataFrame:
        """Gives one reader's frame the fields of the whole delivery, and applies `null_values`."""
        frame = frame if self._has_one_reader else self._joined.arrange(frame, index, reader, self._dataset)
        return frame if isinstance(reader, CsvReader) else with_null_values(frame, self._dataset.null_values)

    def _chunk(self, frame: pl.DataFrame, first: int) -> pl.DataFrame:
        """Makes a chunk of a frame: numbers its records from `first`, and adds the columns from the paths."""
        fields = [frame[source_field(place)] for place in range(len(self._joined.columns))]
        if self._from_paths:
            files = frame[ORIGIN] // LINES_PER_FILE
            for _, values in self._from_paths:
                fields.append(values.gather(files).alias(source_field(len(fields))))
        if PROBLEM in frame.columns and frame[PROBLEM].null_count() < frame.height:
            fields += [frame[PROBLEM], frame[UNPARSED]]
        records = row_numbers(first, frame.height, RECORD)
        if SKIPPED in frame.columns:
            return pl.DataFrame([records + frame[SKIPPED], *fields, frame[FINGERPRINT]])
        return pl.DataFrame([records, *fields])


def _coalesced(frames: Iterable[pl.DataFrame], rows: int) -> Iterator[pl.DataFrame]:
    """Joins small frames until they have `rows` rows or 32 MiB, where their types agree."""
    waiting: list[pl.DataFrame] = []
    height = size = 0
    for frame in filter(len, frames):
        if waiting and not _same_types(waiting[-1], frame):
            yield _concat(waiting)
            waiting, height, size = [], 0, 0
        waiting.append(frame)
        height += frame.height
        size += 0 if height >= rows else int(frame.estimated_size())
        if height >= rows or size >= 2**25:
            yield _concat(waiting)
            waiting, height, size = [], 0, 0
    if waiting:
        yield _concat(waiting)


def _same_types(one: pl.DataFrame, other: pl.DataFrame) -> bool:
    dtypes = one.schema
    return all(dtypes.get(name, dtype) == dtype for name, dtype in other.schema.items())


def _concat(frames: list[pl.DataFrame]) -> pl.DataFrame:
    return frames[0] if len(frames) == 1 else pl.concat(frames, how="diagonal", rechunk=len(frames) > 16)


class _RecordLines:
    """Remembers the file and line at which each record starts.

    To save memory it keeps only the records that do not start on the line after the one before.
    """

    def __init__(self) -> None:
        self.count = 0
        self._records: list[pl.Series] = []
        self._origins: list[pl.Series] = []

    def note(self, first: int, origins: pl.Series) -> None:
        """Notes the origins of the records from `first` on, unless an earlier pass has."""
        origins = origins.slice(self.count - first)
        if origins.is_empty():
            return
        even = origins[-1] - origins[0] == len(origins) - 1
        jumps = pl.Series([0]) if even else (origins.diff() != 1).fill_null(True).arg_true().cast(pl.Int64)
        self._records.append(jumps + self.count)
        self._origins.append(origins.gather(jumps))
        self.count += len(origins)

    def find(self, records: Sequence[int]) -> list[tuple[int, int]]:
        """Gives the index of each record's file, and its line there."""
        if not len(records):
            return []
        wanted, known = pl.Series(records, dtype=pl.Int64), pl.concat(self._records, rechunk=True)
        nearest = known.search_sorted(wanted, "right") - 1
        origins = pl.concat(self._origins).gather(nearest) + wanted - known.gather(nearest)
        return [divmod(origin, LINES_PER_FILE) for origin in origins]
