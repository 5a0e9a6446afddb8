"""Fingerprints a block's records as they are written, and parses only those that the table does not have."""

from typing import Protocol

import polars as pl

from metaflow_dagster.datasets.formats.base import ORIGIN, SKIPPED, numbers
from metaflow_dagster.datasets.formats.csv import careful, fast
from metaflow_dagster.datasets.formats.csv.block import Block, has_open_quote, parse
from metaflow_dagster.delimited.dialect import LINE_END
from metaflow_dagster.delimited.layout import Layout
from metaflow_dagster.delimited.lines import has_lone_return


class RecordFilter(Protocol):
    """Knows the records that need no parsing. It is called in the reader's thread."""

    def fingerprints(self, records: pl.Series) -> pl.Series: ...

    def find(self, fingerprints: pl.Series) -> pl.Series:
        """Gives a number for each record that is known, and NULL for the others."""

    def note_skipped(self, found: pl.Series) -> None:
        """Takes the numbers of the records that were left out."""


class Skipper:
    """Parses the blocks of one file, in order. Each frame also has FINGERPRINT and SKIPPED.

    The last `spared` known records of a block are parsed all the same, so that whatever looks at the end of the file,
    for a footer or a total, finds its last rows.
    """

    def __init__(self, known: RecordFilter, spared: int) -> None:
        self._known, self._spared = known, spared
        self._skipped = 0

    def parse(self, data: bytes, layout: Layout, final: bool) -> Block:
        dialect = layout.dialect
        quoted = bool(dialect.quote) and dialect.quote.encode() in data
        returns = has_lone_return(data)
        if returns and not quoted:
            data, returns = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n"), False
        if not returns:
            records = fast.read_lines(data)
            fingerprints = self._known.fingerprints(records)
            found = self._known.find(fingerprints)
            # A known line leaves no quote open. If no other does, none of them lies inside a quoted value.
            if not (quoted and has_open_quote(records.filter(found.is_null()), dialect)):
                frame = self._parse_unknown(data, layout, final, records, None, fingerprints, found)
                return Block(frame, records.len())
        records, rest = careful.split_records(data, dialect, final)
        spans = records.str.count_matches(LINE_END).cast(pl.Int64) + 1
        fingerprints = self._known.fingerprints(records)
        found = self._known.find(fingerprints)
        if has_open_quote(records.filter(found.is_null()), dialect):  # without the known lines, it might find an end
            found = found.clear(found.len())
        frame = self._parse_unknown(data, layout, final, records, spans, fingerprints, found)
        return Block(frame, int(spans.sum()), rest)

    def _parse_unknown(
        self,
        data: bytes,
        layout: Layout,
        final: bool,
        records: pl.Series,
        spans: pl.Series | None,
        fingerprints: pl.Series,
        found: pl.Series,
    ) -> pl.DataFrame:
        """`spans` are the numbers of lines that the records take, unless each takes one."""
        before, kept = self._skipped, numbers(0, records.len())
        if found.count() > self._spared:
            found = found.scatter(found.is_not_null().arg_true().tail(self._spared), None)
            self._known.note_skipped(found.drop_nulls())
            self._skipped += found.count()
            kept = kept.filter(found.is_null())
            data, final = fast.joined(records.gather(kept)), True
        frame = parse(data, layout, final).frame
        among_kept = frame[ORIGIN] if spans is None else _starts(spans.gather(kept)).search_sorted(frame[ORIGIN])
        record = kept.gather(among_kept)
        return frame.with_columns(
            (record if spans is None else _starts(spans).gather(record)).alias(ORIGIN),
            fingerprints.gather(record),
            (record - among_kept + before).alias(SKIPPED),
        )


def _starts(spans: pl.Series) -> pl.Series:
    return spans.cum_sum() - spans
