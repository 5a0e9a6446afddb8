"""Reads delimited files, a block at a time. Small files with the same header are parsed many to a block."""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import accumulate, islice

import polars as pl

from metaflow_dagster.datasets.formats.base import (
    CHUNK_CELLS,
    NOT_VALUES,
    ORIGIN,
    mark_repeated_headers,
    origin,
    with_null_values,
    without_empty_rows,
)
from metaflow_dagster.datasets.formats.content import FileContent
from metaflow_dagster.datasets.formats.csv.block import parse
from metaflow_dagster.datasets.formats.csv.fast_path import count_lines
from metaflow_dagster.datasets.formats.csv.masking import QUOTED, Masking
from metaflow_dagster.datasets.formats.csv.skipping import RecordFilter, SkippingParser
from metaflow_dagster.datasets.formats.csv.slow_path import without_comments
from metaflow_dagster.datasets.formats.csv.trimming import trimmed
from metaflow_dagster.delimited.dialect import LINE_END, MASKED_LINE_END, regex_literal
from metaflow_dagster.delimited.headers import HEAD_ROWS, FirstRows
from metaflow_dagster.delimited.layout import FileLayout, LayoutOptions, find_layout, no_header_error
from metaflow_dagster.delimited.limits import MAX_RECORD_BYTES, too_long_error
from metaflow_dagster.delimited.lines import count_line_ends
from metaflow_dagster.frames.names import source_field
from metaflow_dagster.frames.prefetch import prefetched
from metaflow_dagster.frames.reading import SourceColumn
from metaflow_dagster.metadata.specs import DatasetSpec

HEAD_BYTES = 2**14
SMALL_BYTES = 2**20  # on disk
BATCH_BYTES = 8 * 2**20
_FILLED_LINE = re.compile(rb"[^\s,;|][^\r\n]*")
_LINE_END = re.compile(LINE_END.encode())
_EXCEL_TEXT = '^="((?:[^"]|"")*)"$'  # how exports keep Excel from dropping leading zeros


@dataclass
class CsvReader:
    """Reads one delimited file, or several in a row that have the same header."""

    contents: list[FileContent]
    dataset: DatasetSpec
    masking: Masking
    layout: FileLayout  # of the masked text
    top: bytes  # everything above the first record, which all the files have in common
    quotes_matter: bool = False  # whether quotes keep a value from being one of the `null_values`
    respelt: set[int] = field(default_factory=set)

    @classmethod
    def open(cls, content: FileContent, dataset: DatasetSpec, expected: Collection[str]) -> "CsvReader":
        """Reads the top of a file, and finds its layout."""
        head = _read_top(content, HEAD_ROWS + (dataset.skip_rows or 0), dataset.comment)
        masking, text, layout = _find_masked_layout(head, content.place, dataset, dataset.delimiter, expected)
        if dataset.escape and dataset.delimiter is None:  # only the separator that was found can be escaped
            masking, text, layout = _find_masked_layout(
                head, content.place, dataset, layout.dialect.delimiter, expected
            )
        if dataset.header and not layout.names:
            raise no_header_error(content.place)
        reader = cls([content], dataset, masking, layout, text[: layout.start].encode())
        reader.quotes_matter = reader._leaves_text_unquoted(text[layout.start :])
        return reader

    def try_add(self, content: FileContent) -> bool:
        """Adds the next file to this reader if it has the same header and is written alike. Tells whether it did."""
        if not (self.dataset.header and self.layout.names and self.top.endswith(b"\n")):
            return False
        lines = _read_top(content, HEAD_ROWS, self.dataset.comment) if self.dataset.null_values else None
        head = self.masking.hide(lines or next(content.lines(HEAD_BYTES), b""))
        if not head.startswith(self.top):
            return False
        body = head[len(self.top) :].decode()
        widths = {len(record.cells) for record in islice(self.layout.dialect.records(body), 2)}
        if not widths <= {self.layout.width} or self._leaves_text_unquoted(body) != self.quotes_matter:
            return False
        self.contents.append(content)
        return True

    @property
    def names(self) -> list[str]:
        return list(map(self._value, self.layout.names))

    @property
    def columns(self) -> tuple[SourceColumn, ...]:
        return tuple(map(SourceColumn, self.names))

    @property
    def head(self) -> FirstRows:
        head = self.layout.head
        return replace(head, rows=[list(map(self._value, row)) for row in head.rows])

    @property
    def separator(self) -> str:
        return self.dataset.delimiter or self.layout.dialect.delimiter

    @property
    def grammar(self) -> str:
        """All that decides a record's values, besides its text and the dataset's options."""
        layout = self.layout
        return repr((layout.dialect, layout.names, layout.width, layout.max_width, self.masking, self.quotes_matter))

    def frames(self, known: RecordFilter | None = None) -> Iterator[pl.DataFrame]:
        """Yields the records, with `null_values` applied, since only here is it known which values were quoted.

        A reader of one file can leave out the records that are `known`, and then fingerprints the others.
        """
        names = self.names
        for frame in self._records(known) if names else ():
            yield mark_repeated_headers(frame, names, self.separator) if self.dataset.header else frame

    def _leaves_text_unquoted(self, body: str) -> bool:
        """Tells whether the first records show that this file does not simply quote all its text."""
        dialect, nulls = self.layout.dialect, self.dataset.null_values
        if not (nulls and dialect.quote):
            return False
        first = islice(filter(lambda record: any(record.cells), dialect.records(body)), HEAD_ROWS)
        text = "".join(body[record.start : record.end] for record in first)
        unquoted, quoted = re.subn(rf"(?<![^{dialect.separator}\r\n]){dialect.quoted}", "", text)
        cells = (cell.strip() for cell in re.split(rf"[{dialect.separator}\r\n]", unquoted))
        return not quoted or any(cell in nulls or re.match(r"[^\W\d]", cell) for cell in cells)

    def _value(self, cell: str) -> str:
        """Turns one cell of the first rows into its value, as `_values` does for a frame."""
        cell = self.masking.reveal_text(cell)
        excel = self.dataset.quote == '"' and cell.startswith("=") and re.match(_EXCEL_TEXT, cell)
        return excel[1].replace('""', '"').strip() if excel else cell

    def _values(self, frame: pl.DataFrame, data: bytes) -> pl.DataFrame:
        """Turns the fields that were parsed from `data` into their values."""
        frame = without_empty_rows(frame)
        if self.dataset.null_values:
            frame = with_null_values(frame, list(map(self.masking.hide_text, self.dataset.null_values)))
            if self.quotes_matter and QUOTED.encode() in data:
                self._note_respelt(frame, pl.all().str.starts_with(QUOTED))
        frame = self.masking.reveal(frame, data)
        if self.dataset.quote == '"' and b"=" in data and b'="' in data:
            values = pl.col(self._note_respelt(frame, pl.all().str.contains(_EXCEL_TEXT)))
            inside = values.str.extract(_EXCEL_TEXT).str.replace_all('""', '"', literal=True)
            frame = frame.with_columns(trimmed(inside.fill_null(values)))
        return frame

    def _note_respelt(self, frame: pl.DataFrame, test: pl.Expr) -> list[str]:
        """Finds the fields in which a value passes the test, and adds them to `respelt`."""
        passed = frame.select(map(source_field, range(len(self.layout.names)))).select(test.any()).row(0)
        places = [place for place, found in enumerate(passed) if found]
        self.respelt.update(places)
        return list(map(source_field, places))

    def _records(self, known: RecordFilter | None) -> Iterator[pl.DataFrame]:
        """Parses the files in order: large ones a block at a time, and small ones in batches."""
        if known:
            (content,) = self.contents
            parser = SkippingParser(known, spared=self.dataset.footer_rows + 1)
            yield from self._parse_blocks(content, prefetched(self._body(content)), parser)
            return
        batch: list[tuple[FileContent, bytes]] = []
        size = 0
        for content in self.contents:
            body = self._small_body(content)
            if body is None or size + len(body) > BATCH_BYTES:
                yield from self._parse_batch(batch)
                batch, size = [], 0
            if body is None:
                yield from self._parse_blocks(content, prefetched(self._body(content)))
            elif body:
                batch.append((content, body))
                size += len(body)
        yield from self._parse_batch(batch)

    def _small_body(self, content: FileContent) -> bytes | None:
        """Gives a small file's text below the header, or None if the file is large."""
        if content.size > SMALL_BYTES:
            return None
        body = b""
        for block in self._body(content):
            body += block
            if len(body) > BATCH_BYTES:
                return None
        return body

    def _body(self, content: FileContent) -> Iterator[bytes]:
        """Yields a file's text below the header, masked, in blocks."""
        skip = len(self.top)
        for block in self.masking.hide_blocks(content.lines(), content.place):
            if len(block) > skip:
                yield from _split_if_too_many_cells(self._with_quoted_nulls_marked(block[skip:]), self.layout.width)
            skip = max(0, skip - len(block))

    def _with_quoted_nulls_marked(self, data: bytes) -> bytes:
        """Marks the `null_values` that stand in quotes, so that they stay text. One that needs quotes is not marked."""
        dialect = self.layout.dialect
        if not self.quotes_matter or dialect.quote.encode() not in data:
            return data
        nulls = map(self.masking.hide_text, self.dataset.null_values)
        plain = "|".join(
            regex_literal(null) for null in nulls if dialect.quote not in null and dialect.delimiter not in null
        )
        quote, padding = regex_literal(dialect.quote), f"[{dialect.padding}]*"
        pattern = f"({quote}{padding})((?:{plain}){padding}{quote})"
        text = pl.Series([data]).cast(pl.String).str.replace_all(pattern, f"${{1}}{QUOTED}${{2}}")
        return bytes(text.cast(pl.Binary).item()) if plain else data

    def _parse_batch(self, batch: list[tuple[FileContent, bytes]]) -> Iterator[pl.DataFrame]:
        if len(batch) > 1 and (frame := self._parse_as_one_block(batch)) is not None:
            yield frame
            return
        for content, body in batch:
            yield from self._parse_blocks(content, _split_if_too_many_cells(body, self.layout.width))

    def _parse_as_one_block(self, batch: list[tuple[FileContent, bytes]]) -> pl.DataFrame | None:
        """Parses several small files as one block, and gives each record its own file and line.

        Gives None if that is too much at once, if a line end is escaped, or if a quote runs into the next file.
        """
        *starts, lines = accumulate((count_line_ends(body) for _, body in batch), initial=0)
        if lines * self.layout.width > 2 * CHUNK_CELLS or any(self.masking.escapes_lines(body) for _, body in batch):
            return None
        data = without_comments(b"".join(body for _, body in batch), self.layout.dialect, final=True)
        frame = parse(data, self.layout, final=True).frame
        firsts = pl.Series(starts)
        if frame.height < lines and not firsts.is_in(frame[ORIGIN].implode()).all():
            return None
        shifts = pl.Series([origin(content, self.layout.line) for content, _ in batch]) - firsts
        origins = frame[ORIGIN] + shifts.gather(firsts.search_sorted(frame[ORIGIN], "right") - 1)
        return self._values(frame.with_columns(origins), data)

    def _parse_blocks(
        self, content: FileContent, blocks: Iterable[bytes], parser: SkippingParser | None = None
    ) -> Iterator[pl.DataFrame]:
        """Parses one file. A record that a block leaves unfinished goes in front of the next."""
        line, rest = self.layout.line, b""
        for more in _then_empty_block(blocks):
            if not (data := without_comments(rest + more, self.layout.dialect, final=not more)):
                return
            block = (parser.parse if parser else parse)(data, self.layout, final=not more)
            frame, lines = block.frame, block.lines
            if (file_lines := self.masking.file_lines(data)) is not None:
                frame, lines = frame.with_columns(file_lines.gather(frame[ORIGIN]).alias(ORIGIN)), file_lines[lines]
            if len(data) > MAX_RECORD_BYTES and (long := _first_long(frame)) is not None:
                raise too_long_error(f"{content.place}:{line + long}")
            yield self._values(frame.with_columns(frame[ORIGIN] + origin(content, line)), data)
            line, rest = line + lines, block.rest
            if len(rest) > MAX_RECORD_BYTES:
                raise too_long_error(f"{content.place}:{line}")


def _then_empty_block(blocks: Iterable[bytes]) -> Iterator[bytes]:
    yield from blocks
    yield b""


def _read_top(content: FileContent, records: int, comment: str) -> bytes:
    """Reads enough of the top of a file to tell its layout by."""
    pieces, size, filled = [], 0, 0
    for block in content.lines(HEAD_BYTES):
        pieces.append(block)
        size += len(block)
        filled += len(_FILLED_LINE.findall(block)) - (block.count(b"\n" + comment.encode()) if comment else 0)
        if filled > 2 * records or size > MAX_RECORD_BYTES:
            break
    return b"".join(pieces)


def _find_masked_layout(
    head: bytes, place: str, dataset: DatasetSpec, delimiter: str | None, expected: Collection[str]
) -> tuple[Masking, str, FileLayout]:
    """Gives the masks for a separator, the top of the file with them applied, and its layout."""
    masking = Masking.of(dataset, delimiter)
    text, comment = masking.hide(head).decode(), masking.hide_text(dataset.comment)
    delimiter = delimiter and masking.hide_text(delimiter)
    options = LayoutOptions(
        delimiter, dataset.quote, dataset.header, dataset.skip_rows, dataset.decimal, expected, comment
    )
    layout = find_layout(text, place, options)
    escaped_lines = len(re.findall(MASKED_LINE_END, text[: layout.start])) if dataset.escape else 0
    return masking, text, replace(layout, line=layout.line + escaped_lines)


def _split_if_too_many_cells(data: bytes, width: int) -> Iterator[bytes]:
    """Cuts a block whose lines are so short, for so many columns, that its frame would be too large."""
    most = CHUNK_CELLS // max(width, 4)
    if len(data) <= most or count_lines(data) <= most:
        yield data
        return
    middle = len(data) // 2
    end = _LINE_END.search(data, middle, len(data) - 2) and _LINE_END.search(data, middle)
    cut = end.end() if end else max(data.rfind(b"\n", 0, middle), data.rfind(b"\r", 0, middle)) + 1
    yield from _split_if_too_many_cells(data[:cut], width)
    yield from _split_if_too_many_cells(data[cut:], width)


def _first_long(frame: pl.DataFrame) -> int | None:
    """Gives the line of the first record that is over the size limit, if any is."""
    size = pl.sum_horizontal(pl.exclude(NOT_VALUES).str.len_bytes())
    long = frame.select(pl.col(ORIGIN).filter(size > MAX_RECORD_BYTES)).to_series()
    return long[0] if len(long) else None
