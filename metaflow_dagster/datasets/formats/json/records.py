"""Splits JSON text into records without parsing them. It gives frames of UNPARSED and ORIGIN."""

import re
from collections.abc import Collection, Iterator
from functools import cache
from itertools import chain

import polars as pl

from metaflow_dagster.datasets.formats.base import ORIGIN, origin, row_numbers
from metaflow_dagster.datasets.formats.content import FileContent
from metaflow_dagster.datasets.formats.csv.fast_path import read_lines
from metaflow_dagster.datasets.formats.json import envelopes
from metaflow_dagster.datasets.formats.json.values import MAX_DEPTH
from metaflow_dagster.delimited.dialect import LINE_END
from metaflow_dagster.delimited.limits import MAX_RECORD_BYTES, too_long_error
from metaflow_dagster.delimited.lines import count_line_ends, has_lone_return, without_lone_returns
from metaflow_dagster.errors import Held
from metaflow_dagster.frames.names import UNPARSED

_SPACE = r"[ \t\r\n]*"
_ARRAY_START = re.compile(rb"\s*\[")
_ARRAY_END = re.compile(rb"[\s,]*\]")
_OPENING = r'^[ \t\r\n,]*\{[ \t\r\n]*"[^"]*"'
_TEXT = pl.col(UNPARSED)


def line_records(content: FileContent) -> Iterator[pl.DataFrame]:
    """Yields each line of JSON Lines that is not blank."""
    line = 1
    for data in content.lines():
        texts = read_lines(without_lone_returns(data))
        records = pl.DataFrame([texts, row_numbers(origin(content, line), len(texts))])
        yield records if texts.str.starts_with("{").all() else records.filter(_TEXT.str.contains(r"\S"))
        line += len(texts)


def document_records(content: FileContent, path: str | None, expected: Collection[str]) -> Iterator[pl.DataFrame]:
    """Yields the objects of an array, which may lie at a `path`, or objects that simply follow each other."""
    blocks = content.text()
    if path is None:
        splitter, first = _RecordSplitter(content), list[str]()
        for records in map(splitter.split, blocks):
            first += records[UNPARSED].head(2 - len(first)).to_list()
            yield records
        splitter.finish()
        if len(first) == 1 and not splitter.in_array:
            envelopes.hold_if_envelope(first[0], expected, content.place)
        return
    before, array = envelopes.find_array(blocks, path, content.place)
    splitter = _RecordSplitter(content, line=count_line_ends(before) + 1)
    yield from map(splitter.split, chain([array], blocks))
    envelopes.check_envelope(before, splitter.after_array(), path, content.place)


class _RecordSplitter:
    """Splits a JSON document into its objects, a block at a time, by matching braces with a regex."""

    def __init__(self, content: FileContent, line: int = 1) -> None:
        self._content = content
        self._rest = b""
        self._line = line  # where the rest starts
        self._array: bool | None = None
        self._opening: str | None = None  # how records start, up to their first key; empty if they differ in that

    def split(self, data: bytes) -> pl.DataFrame:
        """Gives the records that end in this block. An unfinished last one waits for the next."""
        data = self._rest + data
        if self._array is None and data.strip():
            data = self._begin(data)
        text = pl.Series(UNPARSED, [data]).cast(pl.String)
        pieces = self._split_at_openings(text) if self._opening else None
        pieces = self._pieces(text) if pieces is None else pieces
        if len(pieces) and not pieces.tail(1).str.contains(f"^{_record_pattern(bool(self._array))}$").item():
            pieces, self._rest = pieces.head(-1), pieces[-1].encode()
        else:
            self._rest = b""
        if self._opening is None and len(pieces) > 1:
            self._opening = pieces.tail(1).str.extract(_OPENING, 0).item() or ""
        records = self._with_origins(pieces, has_lone_return(data))
        if len(self._rest) > MAX_RECORD_BYTES:
            if not self._array:
                envelopes.hold_if_long_envelope(self._rest, self._place())
            raise (
                self._fault() if not self._rest.lstrip(b" \t\r\n,").startswith(b"{") else too_long_error(self._place())
            )
        return records

    def _pieces(self, text: pl.Series) -> pl.Series:
        pieces: pl.Series = text.str.extract_all(_piece_pattern(bool(self._array)))[0]
        return pieces.alias(UNPARSED)

    def _split_at_openings(self, text: pl.Series) -> pl.Series | None:
        """Splits wherever the usual opening stands, and checks the pieces. A search for them takes twice as long."""
        assert self._opening
        parts = text.str.split(self._opening)[0].alias(UNPARSED)
        if len(parts) < 3:
            return None
        others = (self._opening + parts.slice(1)).alias(UNPARSED)
        whole = pl.concat([self._pieces(parts.head(1)), others.head(-1)])
        is_record = _TEXT.str.contains(f"^{_record_pattern(bool(self._array))}$")
        if whole.to_frame().lazy().select(is_record.all()).collect(engine="streaming").item():
            return pl.concat([whole, self._pieces(others.tail(1))], rechunk=True)
        self._opening = ""
        return None

    @property
    def in_array(self) -> bool:
        return bool(self._array)

    def after_array(self) -> bytes:
        """Gives what follows the array's closing bracket."""
        if not (end := _ARRAY_END.match(self._rest)):
            raise self._fault()
        return self._rest[end.end() :]

    def finish(self) -> None:
        """Holds the file unless it ended where its last record or its array did."""
        if self._array is None:
            raise Held(f"{self._content.place}: the file is empty, without even []. Deliver it again, or skip it.")
        if b"".join(self._rest.split()) not in ((b"]", b",]") if self._array else (b"",)):
            raise self._fault()

    def _begin(self, data: bytes) -> bytes:
        """Notes whether the file is an array. Its bracket becomes a comma, so that one stands before each object."""
        self._array = _ARRAY_START.match(data) is not None
        return data.replace(b"[", b",", 1) if self._array else data

    def _with_origins(self, pieces: pl.Series, returns: bool) -> pl.DataFrame:
        texts = pieces.str.strip_chars_start(" \t\r\n,")
        end = LINE_END if returns else "\n"
        ends, own = (each.str.count_matches(end, literal=not returns).cast(pl.Int64) for each in (pieces, texts))
        origins = ends.cum_sum() - own + origin(self._content, self._line)
        self._line += int(ends.sum())
        return pl.DataFrame([texts, origins.alias(ORIGIN)])

    def _place(self) -> str:
        lead = len(self._rest) - len(self._rest.lstrip(b" \t\r\n,"))
        return f"{self._content.place}:{self._line + count_line_ends(self._rest[:lead])}"

    def _fault(self) -> Held:
        return Held(
            f"{self._place()}: from here on this is not an array of JSON objects: it is broken, cut short, or nested "
            f"deeper than {MAX_DEPTH} levels. Mend the file or, for one object a line, set format to jsonl."
        )


@cache
def _record_pattern(array: bool) -> str:
    """Gives a regex for one object with balanced braces, after a comma if it is in an `array`."""
    text = r'[^{}"]|"(?:[^"\\]|\\.)*"'
    nested = rf"\{{(?:{text}|" * (MAX_DEPTH - 1) + rf"\{{(?:{text})*\}}" + r")*\}" * (MAX_DEPTH - 1)
    return f"{_SPACE},{_SPACE}{nested}" if array else f"{_SPACE}{nested}"


def _piece_pattern(array: bool) -> str:
    """Gives a regex for a record, or else for all that is left."""
    return f"{_record_pattern(array)}|(?s:.+)"
