"""The full grammar of delimited text, as Polars expressions. It reads anything, but slowly."""

import polars as pl

from metaflow_dagster.datasets.formats.csv.trimming import trimmed
from metaflow_dagster.delimited.dialect import LINE_END, Dialect, regex_literal
from metaflow_dagster.delimited.layout import NO_DELIMITER, FileLayout
from metaflow_dagster.frames.names import PROBLEM, UNPARSED, source_field

_TEXT = pl.col(UNPARSED)


def _well_quoted_pattern(dialect: Dialect) -> str:
    """Gives a pattern for a record whose quotes all close where they should."""
    return f"^{dialect.field}(?:{dialect.separator}{dialect.field})*$"


def split_records(data: bytes, dialect: Dialect, final: bool) -> tuple[pl.Series, bytes]:
    """Splits text into records, without their line ends.

    Unless the block is the file's `final` one, a last record that is still inside a quote is given apart, as bytes.
    """
    fields = f"(?:{dialect.field}{dialect.separator})*"
    records = _extracted(data, _record_pattern(dialect, final))
    rest = b""
    if not final and records.tail(1).str.contains(rf"^{fields}{dialect.unclosed}$").item():
        records, rest = records.head(-1), records[-1].encode()
    return records.str.strip_suffix("\n").str.strip_suffix("\r"), rest


def without_comments(data: bytes, dialect: Dialect, final: bool) -> bytes:
    """Puts a blank line in place of each comment, so that the other lines keep their numbers."""
    mark = dialect.comment.encode()
    if not mark or not (data.startswith(mark) or b"\n" + mark in data or b"\r" + mark in data):
        return data
    record = (
        _record_pattern(dialect, final) if dialect.quote and dialect.quote.encode() in data else rf"[^\r\n]*{LINE_END}"
    )
    pieces = _extracted(data, f"{dialect.comment_line}|{record}").to_frame()
    kept = pl.when(_TEXT.str.starts_with(dialect.comment)).then(pl.lit(" \n")).otherwise(_TEXT)
    return bytes(pieces.select(kept.str.join("").cast(pl.Binary)).item())


def _record_pattern(dialect: Dialect, final: bool) -> str:
    """Gives a pattern for a record with its line end or, unless `final`, for one that is still inside a quote."""
    unfinished = "" if final else rf"{dialect.unclosed}\z|"
    return rf"(?:{dialect.field}{dialect.separator})*(?:{dialect.quoted}{LINE_END}|{unfinished}[^\r\n]*{LINE_END})"


def _extracted(data: bytes, pattern: str) -> pl.Series:
    records: pl.Series = pl.Series(UNPARSED, [data]).cast(pl.String).str.extract_all(pattern)[0]
    return records.alias(UNPARSED)


def split_fields(records: pl.Series, layout: FileLayout) -> pl.DataFrame:
    """Splits records into one trimmed field for each of the header's names, by position."""
    count = len(layout.names)
    pieces = _pieces(records, layout.dialect).select(pl.col("pieces").list.head(count)).to_series().list
    fields = pl.DataFrame({source_field(place): pieces.get(place, null_on_oob=True) for place in range(count)})
    return fields.select(_unquoted(pl.all(), layout.dialect).name.keep()).select(trimmed(pl.all()))


def find_problems(records: pl.Series, layout: FileLayout) -> pl.DataFrame:
    """Gives PROBLEM and UNPARSED for each record. Both are NULL for one that is good or empty."""
    problems = _pieces(records, layout.dialect).select(_problem(layout).alias(PROBLEM), _TEXT)
    return problems.with_columns(pl.when(pl.col(PROBLEM).is_not_null()).then(_TEXT).alias(UNPARSED))


def _pieces(records: pl.Series, dialect: Dialect) -> pl.DataFrame:
    """Splits each record into its fields as they are written, each with a separator after it."""
    quoted = f"{dialect.quoted}{dialect.separator}|" if dialect.quote else ""
    pieces = (_TEXT + dialect.delimiter).str.extract_all(f"{quoted}{dialect.rest}{dialect.separator}")
    return records.to_frame(UNPARSED).with_columns(pieces=pieces)


def _unquoted(piece: pl.Expr, dialect: Dialect) -> pl.Expr:
    field = piece.str.strip_suffix(dialect.delimiter)
    if quote := dialect.quote:
        inside = field.str.strip_chars(" \t").str.strip_prefix(quote).str.strip_suffix(quote)
        unquoted = inside.str.replace_many([quote * 2], [quote])
        field = pl.when(field.str.contains(f"^{dialect.quoted}$")).then(unquoted).otherwise(field)
    # A lone NUL is how SQL Server's bcp writes an empty string.
    return pl.when(field != "\0").then(field)


def _problem(layout: FileLayout) -> pl.Expr:
    """Words what is wrong with a record, with the remedy. Gives NULL if nothing is."""
    dialect, count = layout.dialect, len(layout.names)
    pieces = pl.col("pieces").list
    quote, separator = regex_literal(dialect.quote), dialect.separator
    space = rf"[\s&&[^{separator}]]*"
    blank = rf"(?:{space}|[{dialect.padding}]*{quote}\s*{quote}[{dialect.padding}]*)" if quote else space
    blank += separator
    beyond = ~pieces.slice(count).list.join("").str.contains(f"^(?:{blank})*$")
    nul = rf"[^{separator}]\x00|\x00[^{separator}]"
    problem = (
        pl.when((_TEXT + dialect.delimiter).str.contains(f"^(?:{blank})*$"))
        .then(pl.lit(None, pl.String))
        .when(~_TEXT.str.contains(_well_quoted_pattern(dialect)))
        .then(pl.lit("a quote opens a field and does not close at its end; mend it, or set quote in datasets.csv"))
        .when(_TEXT.str.contains(nul))
        .then(pl.lit("the record holds NUL characters, so the file may be damaged; deliver it again"))
        .when(pieces.len() < count)
        .then(
            _wrong_count(pieces.len(), count, "too few fields", "add the missing ones, or set skip_footer for a footer")
        )
        .when(beyond | (pieces.len() > layout.max_width))
        .then(_wrong_count(pieces.len(), count, "too many fields", _remedy_for_extras(layout)))
    )
    return problem + _option_that_may_help(dialect)


def _option_that_may_help(dialect: Dialect) -> pl.Expr:
    return (
        pl.when(_TEXT.str.contains("^(?:#|//)"))
        .then(pl.lit("; if the line is a comment, set comment in datasets.csv"))
        .when(_TEXT.str.contains(rf"\\(?:[{regex_literal(dialect.quote)}{dialect.separator}]|$)"))
        .then(pl.lit("; if a backslash escapes the next character, set escape in datasets.csv"))
        .otherwise(pl.lit(""))
    )


def _wrong_count(found: pl.Expr, count: int, fault: str, remedy: str) -> pl.Expr:
    return pl.concat_str(pl.lit(f"{fault}: "), found, pl.lit(f" where there should be {count}; {remedy}"))


def _remedy_for_extras(layout: FileLayout) -> str:
    if len(layout.names) == 1 and layout.dialect.delimiter != NO_DELIMITER:
        return "for a file of one column, set delimiter to none in datasets.csv"
    return "quote a value that holds the separator, or name every column in the header"
