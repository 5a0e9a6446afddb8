"""Results that are read in chunks: the size of a chunk, and the one result that a connection may have open."""

from collections.abc import Generator, Iterator

import polars as pl

Chunks = Generator[pl.DataFrame, None, None]

_MOST_ROWS = 250_000
_MOST_CELLS = 4_000_000


def chunk_rows(width: int) -> int:
    """Gives the number of rows in a chunk of `width` columns."""
    return min(_MOST_ROWS, _MOST_CELLS // width)


class OpenStream:
    """Tracks the result that a connection is streaming.

    A connection can do nothing else while a result is open, so any other use of it first closes that result.
    """

    def __init__(self) -> None:
        self._paused: Chunks | None = None

    def track(self, chunks: Chunks) -> Iterator[pl.DataFrame]:
        """Yields the chunks, and raises if the caller asks for more after the stream was abandoned."""
        try:
            for chunk in chunks:
                self._paused = chunks
                yield chunk
                if self._paused is not chunks:
                    raise RuntimeError("The warehouse connection was used for something else during this stream.")
                self._paused = None
        finally:
            if self._paused is chunks:
                self.abandon()

    def abandon(self) -> None:
        """Closes the open result, if there is one."""
        paused, self._paused = self._paused, None
        if paused is not None:
            paused.close()
