"""One block of whole lines as a frame. Only the records that the fast path cannot take go to the careful one."""

from dataclasses import dataclass

import polars as pl

from metaflow_dagster.datasets.formats.base import ORIGIN, numbers
from metaflow_dagster.datasets.formats.csv import careful, fast
from metaflow_dagster.datasets.formats.csv.trimming import trim
from metaflow_dagster.delimited.dialect import LINE_END, Dialect
from metaflow_dagster.delimited.layout import FileLayout
from metaflow_dagster.delimited.lines import count_line_ends, has_lone_return
from metaflow_dagster.frames.names import PROBLEM, UNPARSED, source_field

_USUAL = "usual"
_TEXT = pl.col(UNPARSED)


@dataclass(frozen=True)
class Block:
    frame: pl.DataFrame  # a row for every record, unless all are empty; ORIGIN is its line in the block, from 0
    lines: int  # how many lines those records take
    rest: bytes = b""  # a last record that the next block must finish


def parse(data: bytes, layout: FileLayout, final: bool) -> Block:
    if data.isspace():
        fields = dict.fromkeys(map(source_field, range(len(layout.names))), pl.String())
        return Block(pl.DataFrame(schema={**fields, ORIGIN: pl.Int64()}), count_line_ends(data))
    dialect = layout.dialect
    quoted = bool(dialect.quote) and dialect.quote.encode() in data
    returns = has_lone_return(data)
    if returns and not quoted:
        data, returns = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n"), False
    if not quoted and (frame := _even(data, layout)) is not None:
        return Block(frame.with_columns(numbers(0, frame.height)), frame.height)
    if not returns:
        lines = _classify(fast.read_lines(data), data, layout, quoted)
        if not quoted or _stand_alone(lines, layout):
            return Block(_read(lines.with_columns(numbers(0, lines.height)), data, layout, quoted), lines.height)
        if _polars_can_read(layout) and b"\0" not in data and (spanned := _by_parity(lines, data, layout)):
            return spanned
    return _spanning(data, layout, final, returns)


def _even(data: bytes, layout: FileLayout) -> pl.DataFrame | None:
    if b"\0" in data or not layout.dialect.delimiter.isascii() or (frame := fast.read_even(data, layout)) is None:
        return None
    extras = frame.columns[len(layout.names) :]
    if any(frame[extra].null_count() < frame.height for extra in extras):
        return None
    return frame.drop(extras) if extras else frame


def _classify(records: pl.Series, data: bytes, layout: FileLayout, quoted: bool) -> pl.DataFrame:
    usual = fast.is_usual(layout, quoted) if _polars_can_read(layout) else pl.lit(False)
    if b"\0" in data:
        usual &= ~_TEXT.str.contains("\0", literal=True)
    return records.to_frame().with_columns(usual.alias(_USUAL))


def _polars_can_read(layout: FileLayout) -> bool:
    return (layout.dialect.delimiter + layout.dialect.quote).isascii()


def _stand_alone(lines: pl.DataFrame, layout: FileLayout) -> bool:
    """Whether no line leaves a quote open, so that each is a record."""
    return not has_open_quote(lines[UNPARSED].filter(~lines[_USUAL]), layout.dialect)


def has_open_quote(records: pl.Series, dialect: Dialect) -> bool:
    """Whether any of these ends inside a quoted value."""
    left_open = f"^(?:{dialect.field}{dialect.separator})*{dialect.unclosed}$"
    return not records.is_empty() and records.str.contains(left_open).any()


def _by_parity(lines: pl.DataFrame, data: bytes, layout: FileLayout) -> Block | None:
    """Joins lines while a quote is open, as counting quotes tells. That is right if it makes only tidy records."""
    quotes = pl.when(~pl.col(_USUAL)).then(_TEXT).str.count_matches(layout.dialect.quote, literal=True).fill_null(0)
    inside = pl.col("inside")
    lines = lines.with_columns(numbers(0, lines.height), inside=(quotes % 2).cum_sum() % 2 == 1)
    if lines["inside"][-1]:
        return None
    continues = inside.shift(fill_value=False)
    pieces = lines.with_columns(pl.when(~continues).then(ORIGIN).forward_fill()).filter(inside | continues)
    joined = pieces.group_by(ORIGIN, maintain_order=True).agg(_TEXT.str.join("\n"))
    joined = joined.select(_TEXT, fast.is_usual(layout, True).alias(_USUAL), ORIGIN)
    alone = lines.filter(~(inside | continues)).drop("inside")
    if not joined[_USUAL].all() or not _all_tidy(alone.filter(~pl.col(_USUAL)), layout):
        return None
    return Block(_quickly(alone.merge_sorted(joined, ORIGIN), data, layout, quoted=True, spanning=True), lines.height)


def _spanning(data: bytes, layout: FileLayout, final: bool, returns: bool) -> Block:
    """Text in which a quoted field may run over several lines."""
    texts, rest = careful.split_records(data, layout.dialect, final)
    spans = texts.str.count_matches(LINE_END if returns else "\n", literal=not returns).cast(pl.Int64) + 1
    records = _classify(texts, data, layout, True).with_columns((spans.cum_sum() - spans).alias(ORIGIN))
    whole = fast.joined(texts) if returns else data[: len(data) - len(rest)]
    return Block(_read(records, whole, layout, quoted=True, spanning=True), int(spans.sum()), rest)


def _read(records: pl.DataFrame, data: bytes, layout: FileLayout, quoted: bool, spanning: bool = False) -> pl.DataFrame:
    unusual = records.filter(~pl.col(_USUAL))
    readable = _polars_can_read(layout) and b"\0" not in data
    if readable and (not quoted or _all_tidy(unusual, layout)):
        return _quickly(records, data, layout, quoted, spanning)
    if readable and 10 * unusual.height > records.height:
        records = _unpadded(records, layout)
        unusual = records.filter(~pl.col(_USUAL))
    usual = records.filter(_USUAL)
    if usual.is_empty():
        return _carefully(unusual, layout)
    frame = _quickly(usual, fast.joined(usual[UNPARSED]), layout, quoted, spanning)
    return pl.concat([frame, _carefully(unusual, layout)], how="diagonal").sort(ORIGIN) if unusual.height else frame


def _unpadded(records: pl.DataFrame, layout: FileLayout) -> pl.DataFrame:
    """Records that only spaces around their quotes kept from being usual lose those spaces."""
    tight = fast.without_padding(records[UNPARSED], layout.dialect)
    usual = tight.to_frame().select(fast.is_usual(layout, quoted=True).alias(_USUAL)).to_series()
    return records.with_columns(tight.zip_with(usual, records[UNPARSED]), usual)


def _all_tidy(records: pl.DataFrame, layout: FileLayout) -> bool:
    return records.is_empty() or bool(records.select(fast.is_tidy(layout.dialect).all()).item())


def _quickly(records: pl.DataFrame, data: bytes, layout: FileLayout, quoted: bool, spanning: bool) -> pl.DataFrame:
    """Polars fills every record's fields by position, and the grammar says what is wrong with the unusual ones."""
    frame = fast.read_fields(data, layout, quoted)
    frame = trim(frame, data, layout.dialect, quoted, spanning).with_columns(records[ORIGIN])
    extras = [source_field(place) for place in range(len(layout.names), layout.width)]
    suspect = ~records[_USUAL] & (records[UNPARSED] != "")
    for extra in extras:
        suspect |= frame[extra].is_not_null()
    frame = frame.drop(extras)
    return frame.hstack(_problems(records[UNPARSED], suspect, layout)) if suspect.any() else frame


def _problems(texts: pl.Series, suspect: pl.Series, layout: FileLayout) -> pl.DataFrame:
    found = careful.find_problems(texts.filter(suspect), layout)
    places = pl.when(pl.col("suspect")).then(pl.col("suspect").cum_sum() - 1)
    return found.select(pl.all().gather(suspect.to_frame("suspect").select(places).to_series()))


def _carefully(records: pl.DataFrame, layout: FileLayout) -> pl.DataFrame:
    texts = records[UNPARSED]
    problems = careful.find_problems(texts, layout)
    return careful.split_fields(texts, layout).with_columns(records[ORIGIN], problems[PROBLEM], problems[UNPARSED])
