"""Keeps frames for a second pass, in memory or on disk, and cuts a stream of frames into equal sizes."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

import polars as pl

MEMORY_BUDGET = 160 * 2**20
_VIEW_BYTES = 16  # what a text takes besides its characters, which Polars' estimate leaves out


class Spool:
    """A list of frames that can be iterated many times. Past `budget` bytes, new frames go to temporary files."""

    def __init__(self, folder: Path | None = None) -> None:
        self.rows = 0
        self.budget = MEMORY_BUDGET
        self._folder = folder
        self._chunks: list[pl.DataFrame | Path] = []
        self._bytes = 0
        self._overflow: tempfile.TemporaryDirectory[str] | None = None

    def append(self, frame: pl.DataFrame) -> None:
        self.rows += frame.height
        self._bytes += int(frame.estimated_size()) + _VIEW_BYTES * frame.height * frame.dtypes.count(pl.String())
        self._chunks.append(frame if self._bytes <= self.budget else self._spill(frame))

    def _spill(self, frame: pl.DataFrame) -> Path:
        if self._overflow is None:
            if self._folder:
                self._folder.mkdir(parents=True, exist_ok=True)
            self._overflow = tempfile.TemporaryDirectory(prefix="spool-", dir=self._folder, ignore_cleanup_errors=True)
        path = Path(self._overflow.name, f"{len(self._chunks)}.arrow")
        frame.write_ipc(path)
        return path

    def __iter__(self) -> Iterator[pl.DataFrame]:
        for chunk in self._chunks:
            if isinstance(chunk, Path):
                with chunk.open("rb") as file:
                    yield pl.read_ipc(file)
            else:
                yield chunk

    def clear(self) -> None:
        """Empties the spool, so that it can be filled again."""
        self.close()
        self.rows, self._bytes, self._overflow = 0, 0, None

    def close(self) -> None:
        self._chunks.clear()
        if self._overflow:
            self._overflow.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def regrouped(frames: Iterable[pl.DataFrame], rows: int, least: int = 0) -> Iterator[pl.DataFrame]:
    """Yields the same rows in frames of exactly `rows` rows. No frame is empty.

    The last frame may be shorter. It may also be longer, to take in a remainder of fewer than `least` rows.
    """
    waiting: list[pl.DataFrame] = []
    count = 0
    for frame in filter(len, frames):
        waiting.append(frame)
        count += frame.height
        while count >= rows + least:
            joined = _concat(waiting)
            waiting, count = [joined.slice(rows)] if count > rows else [], count - rows
            yield joined.head(rows)
    if count:
        yield _concat(waiting)


def _concat(frames: list[pl.DataFrame]) -> pl.DataFrame:
    return frames[0] if len(frames) == 1 else pl.concat(frames, how="diagonal")
