"""Temporary storage for readers: frames whose columns are known only at the file's end, and unpacked copies."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

from metaflow_dagster.datasets.formats.content import FileContent
from metaflow_dagster.delimited.headers import FirstRows
from metaflow_dagster.frames.reading import SourceColumn
from metaflow_dagster.frames.spool import Spool


class DeliverySpool:
    """One spool for all the files of a delivery, so that they share its memory budget."""

    def __init__(self, resources: ExitStack) -> None:
        self._resources = resources
        self._spool = resources.enter_context(Spool())
        self._count = 0
        self._cursor, self._next = iter(self._spool), 0

    def unpacked(self, content: FileContent) -> Path:
        """Gives a path for a reader that seeks: the file's own, or that of an unpacked copy."""
        if not content.is_packed():
            return content.path
        path = Path(self._resources.enter_context(TemporaryDirectory()), "unpacked")
        with path.open("wb") as copy:
            copy.writelines(content.blocks())
        return path

    def put(self, frames: Iterable[pl.DataFrame]) -> range:
        """Keeps the frames, and gives their numbers."""
        start = self._count
        for frame in frames:
            self._spool.append(frame)
            self._count += 1
        return range(start, self._count)

    def take(self, number: int) -> pl.DataFrame:
        """Gives a frame by its number. This is quick if they are asked for in order."""
        if number < self._next:
            self._cursor, self._next = iter(self._spool), 0
        while True:
            frame, self._next = next(self._cursor), self._next + 1
            if self._next > number:
                return frame


@dataclass
class SpooledReader:
    """The reader of a file that has been read to its end already, such as JSON or a workbook."""

    contents: list[FileContent]
    columns: tuple[SourceColumn, ...]
    spool: DeliverySpool
    numbers: range
    fields: dict[str, str]  # for each of the reader's fields, the spooled one; a frame may lack it
    head: FirstRows | None = None
    respelt: Collection[int] = ()
    separator: str = ""

    def frames(self) -> Iterator[pl.DataFrame]:
        for frame in map(self.spool.take, self.numbers):
            have = {values.name: values for values in frame}
            nothing = pl.Series(dtype=pl.String).clear(frame.height)
            own = {name: values for name, values in have.items() if name.startswith("_")}
            yield pl.DataFrame({field: have.get(spooled, nothing) for field, spooled in self.fields.items()} | own)
