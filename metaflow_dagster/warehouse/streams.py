"""Results that come in chunks."""

from collections.abc import Generator, Iterator

import polars as pl

Chunks = Generator[pl.DataFrame, None, None]

_MOST_ROWS = 250_000
_MOST_CELLS = 4_000_000


def chunk_rows(width: int) -> int:
    return min(_MOST_ROWS, _MOST_CELLS // width)


class OpenStream:
    """A connection does nothing else while a result is open, so any other use of it gives that result up."""

    def __init__(self) -> None:
        self._paused: Chunks | None = None

    def track(self, chunks: Chunks) -> Iterator[pl.DataFrame]:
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
        paused, self._paused = self._paused, None
        if paused is not None:
            paused.close()
