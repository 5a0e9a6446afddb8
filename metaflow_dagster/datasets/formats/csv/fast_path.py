"""Polars' own CSV reader, and the cheap checks that tell for which records it can be trusted.

A record is plain if each of its fields is either quoted from end to end or has no quote at all. Polars then finds the
fields where the grammar does. A record is regular if it is plain and has the file's usual number of fields.
"""

from io import BytesIO

import polars as pl

from metaflow_dagster.datasets.formats.csv.trimming import trim_where_needed
from metaflow_dagster.delimited.dialect import Dialect, regex_literal
from metaflow_dagster.delimited.layout import FileLayout
from metaflow_dagster.delimited.lines import count_line_ends, has_lone_return
from metaflow_dagster.frames.names import UNPARSED, source_field

# Polars drops a byte order mark, and unpacks whatever starts like zlib, zstd or gzip.
_MAGIC = (b"\xef\xbb\xbf", b"x\x01", b"x^", b"x\x9c", b"x\xda", b"(\xb5", b"\x1f\x8b")
_SMALL_BYTES = 2**21
_REPEATS = 400  # a pattern that counts more fields than this is slower than counting matches


def read_lines(data: bytes) -> pl.Series:
    """Splits text into lines, which must end with LF or CRLF."""
    if data.startswith(_MAGIC):
        return read_lines(b"\n" + data).slice(1)
    return pl.read_lines(data, name=UNPARSED).to_series()


def count_lines(data: bytes) -> int:
    """Counts the lines of a block. Polars takes a third of the time that Python does."""
    if len(data) < _SMALL_BYTES or data.startswith(_MAGIC) or has_lone_return(data):
        return count_line_ends(data)
    lines = pl.scan_csv(data, has_header=False, quote_char=None, schema={UNPARSED: pl.String})
    return int(lines.select(pl.len()).collect().item())


def read_fields(data: bytes, layout: FileLayout, quoted: bool, cut: bool = True) -> pl.DataFrame:
    """Parses a row for each record. Short records are padded. Long ones are `cut`, or else raise a PolarsError."""
    if data.startswith(_MAGIC):
        return read_fields(b"\n" + data, layout, quoted, cut).slice(1)
    return pl.read_csv(
        data,
        has_header=False,
        schema=dict.fromkeys(map(source_field, range(layout.width)), pl.String),
        separator=layout.dialect.delimiter,
        quote_char=layout.dialect.quote if quoted else None,
        truncate_ragged_lines=cut,
        extra_columns="ignore" if cut else "raise",
        missing_columns="insert",
        raise_if_empty=False,
    )


def read_if_regular(data: bytes, layout: FileLayout) -> pl.DataFrame | None:
    """Parses text that has no quotes. Gives None unless every line has the usual number of fields."""
    try:
        frame = read_fields(data, layout, quoted=False, cut=False)
    except pl.exceptions.PolarsError:
        return None
    separators = frame.height * (layout.width - 1)
    if frame.to_series(-1).has_nulls() and data.count(layout.dialect.delimiter.encode()) != separators:
        return None
    return trim_where_needed(frame, data, layout.dialect, quoted=False)


def join_lines(records: pl.Series) -> bytes:
    """Writes each text as one line, as it is."""
    text = BytesIO()
    records.to_frame().write_csv(text, include_header=False, quote_style="never")
    return text.getvalue()


def is_plain(dialect: Dialect) -> pl.Expr:
    """Tells whether Polars finds the record's fields where the grammar does."""
    field = _plain_field(dialect)
    return pl.col(UNPARSED).str.contains(f"^{field}(?:{dialect.separator}{field})*$")


def is_regular(layout: FileLayout, quoted: bool) -> pl.Expr:
    """Tells whether the record is plain and has the usual number of fields."""
    text, dialect = pl.col(UNPARSED), layout.dialect
    if not quoted:
        return text.str.count_matches(dialect.delimiter, literal=True) == layout.width - 1
    field = _plain_field(dialect)
    if layout.width <= _REPEATS:
        return text.str.contains(f"^{field}(?:{dialect.separator}{field}){{{layout.width - 1}}}$")
    outside = text.str.replace_all(_plain_quoted(dialect), "")
    return is_plain(dialect) & (outside.str.count_matches(dialect.delimiter, literal=True) == layout.width - 1)


def without_padding(records: pl.Series, dialect: Dialect) -> pl.Series:
    """Removes the spaces around the quoted fields of each record that has no quote inside a value.

    Spaces that go from just inside a quote as well would have been trimmed anyway.
    """
    quote, separator, pad = regex_literal(dialect.quote), dialect.separator, f"[{dialect.padding}]"
    field = rf"(?:{pad}*{quote}[^{quote}]*{quote}{pad}*|[^{quote}{separator}\r\n]*)"
    text = pl.col(UNPARSED)
    tight = text.str.strip_chars(" \t".replace(dialect.delimiter, ""))
    tight = tight.str.replace_all(f"{separator}{pad}+{quote}", (dialect.delimiter + dialect.quote).replace("$", "$$"))
    tight = tight.str.replace_all(f"{quote}{pad}+{separator}", (dialect.quote + dialect.delimiter).replace("$", "$$"))
    simple = text.str.contains(f"^{field}(?:{separator}{field})*$")
    return records.to_frame(UNPARSED).select(pl.when(simple).then(tight).otherwise(text)).to_series()


def _plain_quoted(dialect: Dialect) -> str:
    quote = regex_literal(dialect.quote)
    return f"(?:{quote}[^{quote}]*{quote})+"


def _plain_field(dialect: Dialect) -> str:
    return rf"(?:{_plain_quoted(dialect)}|[^{regex_literal(dialect.quote)}{dialect.separator}\r\n]*)"
