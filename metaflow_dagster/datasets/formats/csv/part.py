"""Delimited files that share a header, read a block at a time. Small files are read many to a block."""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate

import polars as pl

from metaflow_dagster.datasets.formats import rows
from metaflow_dagster.datasets.formats.base import CHUNK_CELLS, ORIGIN, origin
from metaflow_dagster.datasets.formats.content import Content
from metaflow_dagster.datasets.formats.csv.block import parse
from metaflow_dagster.datasets.formats.csv.fast import count_lines
from metaflow_dagster.delimited.dialect import LINE_END
from metaflow_dagster.delimited.headers import HEAD_ROWS
from metaflow_dagster.delimited.layout import Layout, Options, find_layout, no_header
from metaflow_dagster.delimited.limits import MAX_RECORD_BYTES, too_long
from metaflow_dagster.delimited.lines import count_line_ends
from metaflow_dagster.frames.ahead import ahead
from metaflow_dagster.frames.names import PROBLEM, UNPARSED
from metaflow_dagster.frames.reading import SourceColumn
from metaflow_dagster.metadata.specs import DatasetSpec

HEAD_BYTES = 2**14
SMALL_BYTES = 2**20  # on disk
BATCH_BYTES = 8 * 2**20
_FILLED_LINE = re.compile(rb"[^\s,;|][^\r\n]*")
_LINE_END = re.compile(LINE_END.encode())


@dataclass
class CsvPart:
    contents: list[Content]
    dataset: DatasetSpec
    layout: Layout
    top: bytes  # everything above the first record, which all the files have in common

    @classmethod
    def open(cls, content: Content, dataset: DatasetSpec, expected: Collection[str]) -> "CsvPart":
        options = Options(
            dataset.delimiter, dataset.quote, dataset.header, dataset.skip_rows, dataset.decimal, expected
        )
        text = _head(content, HEAD_ROWS + (dataset.skip_rows or 0))
        layout = find_layout(text, content.place, options)
        if dataset.header and not layout.names:
            raise no_header(content.place)
        return cls([content], dataset, layout, text[: layout.start].encode())

    def adopt(self, content: Content) -> bool:
        """Takes in the next file, if it starts with the same header."""
        if not (self.dataset.header and self.layout.names and self.top.endswith(b"\n")):
            return False
        if not next(content.lines(HEAD_BYTES), b"").startswith(self.top):
            return False
        self.contents.append(content)
        return True

    @property
    def columns(self) -> tuple[SourceColumn, ...]:
        return tuple(map(SourceColumn, self.layout.names))

    def frames(self) -> Iterator[pl.DataFrame]:
        if not self.layout.names:
            return iter(())
        return rows.without_footers(map(self._data, self._records()), self.dataset.skip_footer)

    def _data(self, frame: pl.DataFrame) -> pl.DataFrame:
        frame = rows.without_empty(frame)
        if self.dataset.header:
            frame = rows.mark_headers(frame, self.layout.names, self.layout.dialect.delimiter)
        return frame

    def _records(self) -> Iterator[pl.DataFrame]:
        batch: list[tuple[Content, bytes]] = []
        size = 0
        for content in self.contents:
            body = self._small_body(content)
            if body is None or size + len(body) > BATCH_BYTES:
                yield from self._batch(batch)
                batch, size = [], 0
            if body is None:
                yield from self._stream(content, ahead(self._body(content)))
            elif body:
                batch.append((content, body))
                size += len(body)
        yield from self._batch(batch)

    def _small_body(self, content: Content) -> bytes | None:
        if content.size > SMALL_BYTES:
            return None
        body = b""
        for block in self._body(content):
            body += block
            if len(body) > BATCH_BYTES:
                return None
        return body

    def _body(self, content: Content) -> Iterator[bytes]:
        skip = len(self.top)
        for block in content.lines():
            if len(block) > skip:
                yield from _narrowed(block[skip:], self.layout.width)
            skip = max(0, skip - len(block))

    def _batch(self, batch: list[tuple[Content, bytes]]) -> Iterator[pl.DataFrame]:
        if len(batch) > 1 and (frame := self._together(batch)) is not None:
            yield frame
            return
        for content, body in batch:
            yield from self._stream(content, _narrowed(body, self.layout.width))

    def _together(self, batch: list[tuple[Content, bytes]]) -> pl.DataFrame | None:
        """None if that is too much at once, or if a quote left open in one file would run into the next."""
        *starts, lines = accumulate((count_line_ends(body) for _, body in batch), initial=0)
        if lines * self.layout.width > 2 * CHUNK_CELLS:
            return None
        frame = parse(b"".join(body for _, body in batch), self.layout, final=True).frame
        firsts = pl.Series(starts)
        if frame.height < lines and not firsts.is_in(frame[ORIGIN].implode()).all():
            return None
        shifts = pl.Series([origin(content, self.layout.line) for content, _ in batch]) - firsts
        return frame.with_columns(frame[ORIGIN] + shifts.gather(firsts.search_sorted(frame[ORIGIN], "right") - 1))

    def _stream(self, content: Content, blocks: Iterable[bytes]) -> Iterator[pl.DataFrame]:
        line, rest = self.layout.line, b""
        for data in _and_end(blocks):
            if not data and not rest:
                return
            block = parse(rest + data, self.layout, final=not data)
            if len(rest) + len(data) > MAX_RECORD_BYTES and (long := _first_long(block.frame)) is not None:
                raise too_long(f"{content.place}:{line + long}")
            yield block.frame.with_columns(block.frame[ORIGIN] + origin(content, line))
            line, rest = line + block.lines, block.rest
            if len(rest) > MAX_RECORD_BYTES:
                raise too_long(f"{content.place}:{line}")


def _and_end(blocks: Iterable[bytes]) -> Iterator[bytes]:
    yield from blocks
    yield b""


def _head(content: Content, records: int) -> str:
    """Enough of the top to tell the layout by."""
    pieces, size, filled = [], 0, 0
    for block in content.lines(HEAD_BYTES):
        pieces.append(block)
        size, filled = size + len(block), filled + len(_FILLED_LINE.findall(block))
        if filled > 2 * records or size > MAX_RECORD_BYTES:
            break
    return b"".join(pieces).decode()


def _narrowed(data: bytes, width: int) -> Iterator[bytes]:
    """Cuts a block whose lines are so short, for so many columns, that its frame would be too large."""
    most = CHUNK_CELLS // max(width, 4)
    if len(data) <= most or count_lines(data) <= most:
        yield data
        return
    middle = len(data) // 2
    end = _LINE_END.search(data, middle, len(data) - 2) and _LINE_END.search(data, middle)
    cut = end.end() if end else max(data.rfind(b"\n", 0, middle), data.rfind(b"\r", 0, middle)) + 1
    yield from _narrowed(data[:cut], width)
    yield from _narrowed(data[cut:], width)


def _first_long(frame: pl.DataFrame) -> int | None:
    size = pl.sum_horizontal(pl.exclude(ORIGIN, PROBLEM, UNPARSED).str.len_bytes())
    long = frame.select(pl.col(ORIGIN).filter(size > MAX_RECORD_BYTES)).to_series()
    return long[0] if len(long) else None
