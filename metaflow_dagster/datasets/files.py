"""One or more files of a dataset as one reading."""

from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from types import TracebackType
from typing import Self

import polars as pl

from metaflow_dagster.datasets.formats.base import LINES_PER_FILE, ORIGIN, SKIPPED, Part, chunk_rows, numbers
from metaflow_dagster.datasets.formats.content import Content
from metaflow_dagster.datasets.formats.csv.part import CsvPart
from metaflow_dagster.datasets.formats.csv.skipping import RecordFilter
from metaflow_dagster.datasets.formats.footers import Footers
from metaflow_dagster.datasets.formats.joining import Joined, join_columns
from metaflow_dagster.datasets.formats.names import format_of, is_zip
from metaflow_dagster.datasets.formats.opening import open_parts
from metaflow_dagster.datasets.formats.path_columns import path_columns
from metaflow_dagster.datasets.formats.places import Places
from metaflow_dagster.datasets.formats.rows import with_nulls
from metaflow_dagster.datasets.formats.shelf import Shelf
from metaflow_dagster.datasets.formats.zips import Archives
from metaflow_dagster.datasets.stores.base import SourceFile, Store
from metaflow_dagster.delimited.headers import FirstRows
from metaflow_dagster.frames.dtypes import dtype_of
from metaflow_dagster.frames.names import FINGERPRINT, PROBLEM, RECORD, UNPARSED, source_field
from metaflow_dagster.frames.reading import SourceColumn
from metaflow_dagster.metadata.column_types import TEXT
from metaflow_dagster.metadata.path_patterns import PathPattern
from metaflow_dagster.metadata.specs import DatasetSpec, FileFormat


def read_files(
    store: Store,
    files: Sequence[SourceFile],
    dataset: DatasetSpec,
    expected: Collection[str] = (),
    sensitive: bool = False,
) -> "FileReading":
    """`expected` are names that the seeds map: they help to find a header under a title.

    If the files are `sensitive`, no message shows a line of them.
    """
    return FileReading(store, files, dataset, expected, sensitive)


@dataclass(frozen=True)
class FileEnding:
    """How one file ends, which tells whether it may have been cut short."""

    place: str
    has_line_end: bool | None  # None for a format without lines, and for an empty file
    footer: pl.DataFrame  # the records that `skip_footer` dropped, as a chunk, if any; its RECORD cannot be located


class FileReading:
    """Entering reads the headers. Leaving raises `StillChanging` if a file changed, so leave before committing.

    Records are numbered from 0 with no gaps. A file that shows no columns, such as `[]`, lacks none.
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
        self._places = Places()
        self._resources = ExitStack()
        self._read = False  # to the end

    def __enter__(self) -> Self:
        with ExitStack() as resources:
            contents = self._open_files(resources)
            self._parts = open_parts(contents, self._dataset, self._expected, Shelf(resources))
            self._footers = [Footers(part, self._dataset) for part in self._parts]
            self._joined = join_columns(self._parts)
            self._from_paths = path_columns(self._owners, self._dataset, self._joined.columns)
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

    @property
    def record_grammar(self) -> str | None:
        """For one delimited file, how its records are parsed. None for any other delivery."""
        part = self._parts[0] if self._as_read and len(self._contents) == 1 else None
        return part.grammar if isinstance(part, CsvPart) else None

    def chunks(self, known: RecordFilter | None = None) -> Iterator[pl.DataFrame]:
        """Given a `record_grammar`, it can leave out `known` records. The others keep their numbers, and have
        FINGERPRINT."""
        first = 0
        for frame in _gathered(self._frames(known), chunk_rows(len(self.columns)) // 5):
            if not (known and frame[SKIPPED][-1]):
                self._places.note(first, frame[ORIGIN])
            yield self._chunk(frame, first)
            first += frame.height
        self._read = True
        if not first:
            yield self._no_records()

    def locate(self, records: Sequence[int]) -> list[str]:
        if len(records) and max(records) >= self._places.count:
            deque(self.chunks(), maxlen=0)
        return [f"{self._contents[index].place}:{line}" for index, line in self._places.find(records)]

    def digests(self) -> dict[str, str]:
        """Each path's SHA-256. It costs nothing once the chunks have been read."""
        return {path: content.digest() for path, content in self._on_disk.items()}

    def heads(self) -> list[tuple[str, FirstRows]]:
        """The place and the first rows of each text file or sheet, but for files that start like the one before."""
        return [(part.contents[0].place, head) for part in self._parts if (head := part.head)]

    def respelt(self) -> set[int]:
        """The columns in which the chunks so far had a value that release 0.1.0 read differently."""
        parts = zip(self._parts, self._joined.places, strict=True)
        found = {places[at] for part, places in parts for at in part.respelt if 0 <= at < len(places)}
        hive = PathPattern(self._dataset.path).hive_parameters
        values = ((name, value, file.path) for file in self._files for name, value in file.parameters.items())
        decoded = {name.casefold() for name, value, path in values if name in hive and f"={value}/" not in path}
        parameters = (at for at, column in enumerate(self.columns) if column.origin == "parameter")
        return found | {at for at in parameters if self.columns[at].name.casefold() in decoded}

    def separators(self) -> set[str]:
        """What the files have between their values."""
        return {part.separator for part in self._parts}

    def endings(self) -> list[FileEnding]:
        """One for each file, or each file in a zip. It costs nothing once the chunks have been read."""
        self._read_to_end()
        endings, nothing = [], pl.DataFrame()
        for index, (part, footers) in enumerate(zip(self._parts, self._footers, strict=True)):
            for content in part.contents:
                dropped = footers.dropped(content)
                footer = nothing if dropped is None else self._chunk(self._arranged(dropped, index, part), 0)
                endings.append(FileEnding(content.place, content.has_line_end, footer))
        return endings

    def _open_files(self, resources: ExitStack) -> list[tuple[Content, FileFormat]]:
        """Gives what there is to read, with its format: each file, or the files in it if it is a zip."""
        self._on_disk: dict[str, Content] = {}
        self._owners: list[SourceFile] = []  # for each content, its file
        contents: list[tuple[Content, FileFormat]] = []
        archives = Archives()
        for file in self._files:
            path, place = resources.enter_context(self._store.local(file)), self._store.place(file.path)
            content = Content(path, place, file.size, len(contents), self._dataset.encoding, self._sensitive)
            named = archives.members(content, file.path) if is_zip(file.path) else [(content, file.path)]
            contents += [(each, format_of(name, self._dataset, each.place)) for each, name in named]
            self._owners += [file] * len(named)
            self._on_disk[file.path] = content
        resources.callback(archives.close)
        self._contents = [content for content, _ in contents]
        return contents

    def _read_to_end(self) -> None:
        for _ in () if self._read else self.chunks():
            pass

    def _no_records(self) -> pl.DataFrame:
        fields = {source_field(place): dtype_of(each.type or TEXT) for place, each in enumerate(self.columns)}
        return pl.DataFrame(schema={RECORD: pl.Int64(), **fields})

    def _presumed(self) -> tuple[SourceColumn, ...]:
        """Files with no records, in a format with no header, cannot be said to lack a column."""
        taken = {column.name.casefold() for column, _ in self._from_paths}
        names = {name.casefold(): name for name in sorted(self._expected) if name.casefold() not in taken}
        return tuple(map(SourceColumn, names.values()))

    def _frames(self, known: RecordFilter | None) -> Iterator[pl.DataFrame]:
        for index, part in enumerate(self._parts):
            frames = part.frames(known) if isinstance(part, CsvPart) else part.frames()
            for frame in self._footers[index].data(frames):
                yield self._arranged(frame, index, part)

    def _arranged(self, frame: pl.DataFrame, index: int, part: Part) -> pl.DataFrame:
        """A frame of one part, with the fields of the whole delivery and with `null_values` applied."""
        frame = frame if self._as_read else self._joined.arrange(frame, index, part, self._dataset)
        return frame if isinstance(part, CsvPart) else with_nulls(frame, self._dataset.null_values)

    def _chunk(self, frame: pl.DataFrame, first: int) -> pl.DataFrame:
        fields = [frame[source_field(place)] for place in range(len(self._joined.columns))]
        if self._from_paths:
            files = frame[ORIGIN] // LINES_PER_FILE
            for _, values in self._from_paths:
                fields.append(values.gather(files).alias(source_field(len(fields))))
        if PROBLEM in frame.columns and frame[PROBLEM].null_count() < frame.height:
            fields += [frame[PROBLEM], frame[UNPARSED]]
        records = numbers(first, frame.height, RECORD)
        if SKIPPED in frame.columns:
            return pl.DataFrame([records + frame[SKIPPED], *fields, frame[FINGERPRINT]])
        return pl.DataFrame([records, *fields])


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
