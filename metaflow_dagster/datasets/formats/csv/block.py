"""Parses one block of whole lines into a frame. Only records that the fast path cannot take go to the slow one."""

from dataclasses import dataclass

import polars as pl

from metaflow_dagster.datasets.formats.base import ORIGIN, row_numbers
from metaflow_dagster.datasets.formats.csv import fast_path, slow_path
from metaflow_dagster.datasets.formats.csv.trimming import trim_where_needed
from metaflow_dagster.delimited.dialect import LINE_END, Dialect
from metaflow_dagster.delimited.layout import FileLayout
from metaflow_dagster.delimited.lines import count_line_ends, has_lone_return
from metaflow_dagster.frames.names import PROBLEM, UNPARSED, source_field

_REGULAR = "regular"
_TEXT = pl.col(UNPARSED)


@dataclass(frozen=True)
class Block:
    """One parsed block."""

    frame: pl.DataFrame  # a row for every record, unless all are empty; ORIGIN is its line in the block, from 0
    lines: int  # how many lines those records take
    rest: bytes = b""  # a last record that the next block must finish


def parse(data: bytes, layout: FileLayout, final: bool) -> Block:
    """Parses a block in the cheapest way that is sure to be right. `final` says that it ends the file.

    It tries, in order: text without quotes in which every line is regular; each line as a record; joining lines by
    counting their quotes; and finding the records by the full grammar.
    """
    if data.isspace():
        fields = dict.fromkeys(map(source_field, range(len(layout.names))), pl.String())
        return Block(pl.DataFrame(schema={**fields, ORIGIN: pl.Int64()}), count_line_ends(data))
    dialect = layout.dialect
    quoted = bool(dialect.quote) and dialect.quote.encode() in data
    returns = has_lone_return(data)
    if returns and not quoted:
        data, returns = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n"), False
    if not quoted and (frame := _parse_unquoted(data, layout)) is not None:
        return Block(frame.with_columns(row_numbers(0, frame.height)), frame.height)
    if not returns:
        lines = _classify(fast_path.read_lines(data), data, layout, quoted)
        if not quoted or _each_line_is_a_record(lines, layout):
            return Block(
                _parse_records(lines.with_columns(row_numbers(0, lines.height)), data, layout, quoted), lines.height
            )
        if (
            _polars_can_read(layout)
            and b"\0" not in data
            and (spanned := _parse_by_counting_quotes(lines, data, layout))
        ):
            return spanned
    return _parse_by_grammar(data, layout, final, returns)


def _parse_unquoted(data: bytes, layout: FileLayout) -> pl.DataFrame | None:
    """Parses text without quotes. Gives None unless every line is regular and has no value beyond the header."""
    if (
        b"\0" in data
        or not layout.dialect.delimiter.isascii()
        or (frame := fast_path.read_if_regular(data, layout)) is None
    ):
        return None
    extras = frame.columns[len(layout.names) :]
    if any(frame[extra].null_count() < frame.height for extra in extras):
        return None
    return frame.drop(extras) if extras else frame


def _classify(records: pl.Series, data: bytes, layout: FileLayout, quoted: bool) -> pl.DataFrame:
    """Gives the records as a frame, with a flag for those that are regular."""
    regular = fast_path.is_regular(layout, quoted) if _polars_can_read(layout) else pl.lit(False)
    if b"\0" in data:
        regular &= ~_TEXT.str.contains("\0", literal=True)
    return records.to_frame().with_columns(regular.alias(_REGULAR))


def _polars_can_read(layout: FileLayout) -> bool:
    return (layout.dialect.delimiter + layout.dialect.quote).isascii()


def _each_line_is_a_record(lines: pl.DataFrame, layout: FileLayout) -> bool:
    """Whether no line leaves a quote open, so that each is a record."""
    return not has_open_quote(lines[UNPARSED].filter(~lines[_REGULAR]), layout.dialect)


def has_open_quote(records: pl.Series, dialect: Dialect) -> bool:
    """Whether any of these ends inside a quoted value."""
    left_open = f"^(?:{dialect.field}{dialect.separator})*{dialect.unclosed}$"
    return not records.is_empty() and records.str.contains(left_open).any()


def _parse_by_counting_quotes(lines: pl.DataFrame, data: bytes, layout: FileLayout) -> Block | None:
    """Joins lines while an odd number of quotes has been seen. Gives None unless that makes only plain records."""
    quotes = pl.when(~pl.col(_REGULAR)).then(_TEXT).str.count_matches(layout.dialect.quote, literal=True).fill_null(0)
    inside = pl.col("inside")
    lines = lines.with_columns(row_numbers(0, lines.height), inside=(quotes % 2).cum_sum() % 2 == 1)
    if lines["inside"][-1]:
        return None
    continues = inside.shift(fill_value=False)
    pieces = lines.with_columns(pl.when(~continues).then(ORIGIN).forward_fill()).filter(inside | continues)
    joined = pieces.group_by(ORIGIN, maintain_order=True).agg(_TEXT.str.join("\n"))
    joined = joined.select(_TEXT, fast_path.is_regular(layout, True).alias(_REGULAR), ORIGIN)
    alone = lines.filter(~(inside | continues)).drop("inside")
    if not joined[_REGULAR].all() or not _all_plain(alone.filter(~pl.col(_REGULAR)), layout):
        return None
    return Block(
        _parse_fast(alone.merge_sorted(joined, ORIGIN), data, layout, quoted=True, spanning=True), lines.height
    )


def _parse_by_grammar(data: bytes, layout: FileLayout, final: bool, returns: bool) -> Block:
    """Finds the records by the full grammar, in which a quoted field may run over several lines."""
    texts, rest = slow_path.split_records(data, layout.dialect, final)
    spans = texts.str.count_matches(LINE_END if returns else "\n", literal=not returns).cast(pl.Int64) + 1
    records = _classify(texts, data, layout, True).with_columns((spans.cum_sum() - spans).alias(ORIGIN))
    whole = fast_path.join_lines(texts) if returns else data[: len(data) - len(rest)]
    return Block(_parse_records(records, whole, layout, quoted=True, spanning=True), int(spans.sum()), rest)


def _parse_records(
    records: pl.DataFrame, data: bytes, layout: FileLayout, quoted: bool, spanning: bool = False
) -> pl.DataFrame:
    """Parses records whose ends are known, each by the fast path if it can be and otherwise by the slow one."""
    irregular = records.filter(~pl.col(_REGULAR))
    readable = _polars_can_read(layout) and b"\0" not in data
    if readable and (not quoted or _all_plain(irregular, layout)):
        return _parse_fast(records, data, layout, quoted, spanning)
    if readable and 10 * irregular.height > records.height:
        records = _without_padding(records, layout)
        irregular = records.filter(~pl.col(_REGULAR))
    regular = records.filter(_REGULAR)
    if regular.is_empty():
        return _parse_slow(irregular, layout)
    frame = _parse_fast(regular, fast_path.join_lines(regular[UNPARSED]), layout, quoted, spanning)
    return (
        pl.concat([frame, _parse_slow(irregular, layout)], how="diagonal").sort(ORIGIN) if irregular.height else frame
    )


def _without_padding(records: pl.DataFrame, layout: FileLayout) -> pl.DataFrame:
    """Removes the spaces around quotes from the records that then become regular."""
    tight = fast_path.without_padding(records[UNPARSED], layout.dialect)
    regular = tight.to_frame().select(fast_path.is_regular(layout, quoted=True).alias(_REGULAR)).to_series()
    return records.with_columns(tight.zip_with(regular, records[UNPARSED]), regular)


def _all_plain(records: pl.DataFrame, layout: FileLayout) -> bool:
    return records.is_empty() or bool(records.select(fast_path.is_plain(layout.dialect).all()).item())


def _parse_fast(records: pl.DataFrame, data: bytes, layout: FileLayout, quoted: bool, spanning: bool) -> pl.DataFrame:
    """Has Polars fill each record's fields by position. The grammar then says what is wrong with the irregular ones."""
    frame = fast_path.read_fields(data, layout, quoted)
    frame = trim_where_needed(frame, data, layout.dialect, quoted, spanning).with_columns(records[ORIGIN])
    extras = [source_field(place) for place in range(len(layout.names), layout.width)]
    suspect = ~records[_REGULAR] & (records[UNPARSED] != "")
    for extra in extras:
        suspect |= frame[extra].is_not_null()
    frame = frame.drop(extras)
    return frame.hstack(_problems(records[UNPARSED], suspect, layout)) if suspect.any() else frame


def _problems(texts: pl.Series, suspect: pl.Series, layout: FileLayout) -> pl.DataFrame:
    """Gives PROBLEM and UNPARSED for all the records, having looked only at those that are `suspect`."""
    found = slow_path.find_problems(texts.filter(suspect), layout)
    places = pl.when(pl.col("suspect")).then(pl.col("suspect").cum_sum() - 1)
    return found.select(pl.all().gather(suspect.to_frame("suspect").select(places).to_series()))


def _parse_slow(records: pl.DataFrame, layout: FileLayout) -> pl.DataFrame:
    texts = records[UNPARSED]
    problems = slow_path.find_problems(texts, layout)
    return slow_path.split_fields(texts, layout).with_columns(records[ORIGIN], problems[PROBLEM], problems[UNPARSED])
