"""Fingerprints a block's records as they are written, and parses only those that the table does not have."""

from dataclasses import dataclass
from typing import Protocol

import polars as pl

from metaflow_dagster.datasets.formats.base import ORIGIN, SKIPPED, row_numbers
from metaflow_dagster.datasets.formats.csv import fast_path, slow_path
from metaflow_dagster.datasets.formats.csv.block import Block, has_open_quote, parse
from metaflow_dagster.delimited.dialect import LINE_END, Dialect
from metaflow_dagster.delimited.layout import FileLayout
from metaflow_dagster.delimited.lines import has_lone_return
from metaflow_dagster.frames.names import UNPARSED


class RecordFilter(Protocol):
    """Tells which records the table has already, so that they need no parsing. It runs in the reader's thread."""

    def fingerprints(self, records: pl.Series) -> pl.Series:
        """Gives the fingerprint of each record's text."""

    def find(self, fingerprints: pl.Series) -> pl.Series:
        """Gives a number for each record that is known, and NULL for the others."""

    def note_skipped(self, found: pl.Series) -> None:
        """Takes the numbers of the records that were left out."""


@dataclass(frozen=True)
class _Records:
    """A block cut into records."""

    texts: pl.Series
    spans: pl.Series | None = None  # how many lines each takes, unless each takes one
    rest: bytes = b""  # a last one that the next block must finish


class SkippingParser:
    """Parses the blocks of one file, in order. Each frame also has FINGERPRINT and SKIPPED.

    Where records end is first guessed, by the cheapest way that has not failed in this file. A known record is a whole
    one, so the guess is right if the parser finds the same ends in the others.

    The last `spared` known records of a block are parsed all the same, so that whatever looks at the end of the file,
    for a footer or a total, finds its last rows.
    """

    def __init__(self, known: RecordFilter, spared: int) -> None:
        self._known, self._spared = known, spared
        self._skipped = 0
        self._guesses = [_by_lines, _by_counting_quotes]

    def parse(self, data: bytes, layout: FileLayout, final: bool) -> Block:
        """Parses the records of one block that are not known."""
        dialect, returns = layout.dialect, has_lone_return(data)
        if not (dialect.quote and dialect.quote.encode() in data):
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if returns else data
            block = self._parse_unknown(data, layout, final, _by_lines(data, dialect))
            assert block, "without quotes, every line is a record"
            return block
        while self._guesses and not returns:
            guess = self._guesses[0](data, dialect)
            unfinished = not guess.rest or (not final and has_open_quote(pl.Series([guess.rest.decode()]), dialect))
            if unfinished and (block := self._parse_unknown(data, layout, final, guess)):
                return block
            del self._guesses[0]
        texts, rest = slow_path.split_records(data, dialect, final)
        records = _Records(texts, texts.str.count_matches(LINE_END).cast(pl.Int64) + 1, rest)
        return self._parse_unknown(data, layout, final, records) or self._parse_all(data, layout, final, records)

    def _parse_unknown(self, data: bytes, layout: FileLayout, final: bool, records: _Records) -> Block | None:
        """Parses the unknown records together. Gives None unless they are sure to be read as they were cut."""
        texts, spans = records.texts, records.spans
        fingerprints = self._known.fingerprints(texts)
        found, kept = self._known.find(fingerprints), row_numbers(0, texts.len())
        if skips := found.count() > self._spared:
            found = found.scatter(found.is_not_null().arg_true().tail(self._spared), None)
            kept = kept.filter(found.is_null())
            data = fast_path.join_lines(texts.gather(kept))
        block = parse(data, layout, final and not skips)
        frame, starts = block.frame, row_numbers(0, kept.len()) if spans is None else _starts(spans.gather(kept))
        if frame.is_empty() and data.isspace():
            kept = starts = kept.clear()
        if block.rest != (b"" if skips else records.rest) or not frame[ORIGIN].equals(starts):
            return None
        if UNPARSED in frame and has_open_quote(frame[UNPARSED].drop_nulls(), layout.dialect):
            return None  # among other lines, it might have found an end
        block = self._numbered(frame, records, fingerprints, kept)
        if skips:
            self._known.note_skipped(found.drop_nulls())
            self._skipped += found.count()
        return block

    def _parse_all(self, data: bytes, layout: FileLayout, final: bool, records: _Records) -> Block:
        frame = parse(data, layout, final).frame
        return self._numbered(frame, records, self._known.fingerprints(records.texts), row_numbers(0, frame.height))

    def _numbered(self, frame: pl.DataFrame, records: _Records, fingerprints: pl.Series, kept: pl.Series) -> Block:
        """Adds ORIGIN, FINGERPRINT and SKIPPED to a frame, which has a row for each record whose number is `kept`."""
        spans = records.spans
        frame = frame.with_columns(
            (kept if spans is None else _starts(spans).gather(kept)).alias(ORIGIN),
            fingerprints.gather(kept),
            (kept - row_numbers(0, kept.len()) + self._skipped).alias(SKIPPED),
        )
        return Block(frame, records.texts.len() if spans is None else int(spans.sum()), records.rest)


def _by_lines(data: bytes, dialect: Dialect) -> _Records:
    return _Records(fast_path.read_lines(data))


def _by_counting_quotes(data: bytes, dialect: Dialect) -> _Records:
    """Ends a record at each line end that has an even number of quotes before it."""
    lines = pl.Series(UNPARSED, [data]).cast(pl.String).str.split("\n")[0].alias(UNPARSED).head(-1)
    inside = (lines.str.count_matches(dialect.quote, literal=True) % 2).cum_sum() % 2 == 1
    ends = (~inside).arg_true().cast(pl.Int64) + 1
    whole = ends[-1] if ends.len() else 0  # lines
    spans = ends - ends.shift(fill_value=0)
    texts, long = lines.gather(ends - 1), (spans > 1).arg_true()
    if long.len():
        pieces = pl.int_ranges((ends - spans).gather(long), ends.gather(long), eager=True)
        joined = lines.gather(pieces.explode()).to_frame().with_columns(record=long.repeat_by(spans[long]).explode())
        joined = joined.group_by("record", maintain_order=True).agg(pl.col(UNPARSED).str.join("\n"))
        texts = texts.scatter(long, joined[UNPARSED])
    rest = (lines.slice(whole) + "\n").str.join("").item().encode()
    return _Records(texts.str.strip_suffix("\r") if b"\r" in data else texts, spans, rest)


def _starts(spans: pl.Series) -> pl.Series:
    """Gives the first line of each record, from how many lines each takes."""
    return spans.cum_sum() - spans
