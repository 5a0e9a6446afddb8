"""The columns of a set of files, with types judged on every row."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import polars as pl

from metaflow_dagster.conform.conversion import Conversion
from metaflow_dagster.conform.inference import Evidence, infer_types, sound_chunks
from metaflow_dagster.conform.sources import listed
from metaflow_dagster.datasets.files import FileReading
from metaflow_dagster.delimited.headers import typed_columns
from metaflow_dagster.errors import Held
from metaflow_dagster.frames.names import RECORD, source_field
from metaflow_dagster.frames.reading import Reading, SourceColumn
from metaflow_dagster.home.discovery import file_numbers
from metaflow_dagster.home.discovery.draft import DraftColumn
from metaflow_dagster.home.discovery.file_headers import NULL_WORDS
from metaflow_dagster.home.discovery.file_options import FileOptions
from metaflow_dagster.metadata.column_types import BIGINT, INT, MAX_PRECISION, TEXT, ColumnType

_ROOMY_DIGITS = 14  # before the decimal mark


def columns_of(reading: FileReading, options: FileOptions) -> tuple[DraftColumn, ...]:
    """All but {date}, which comes last. Sets the decimal mark in `options`, and notes what it could not tell."""
    columns = [column for column in reading.columns if column.origin != "date"]
    data = sum(column.origin == "data" for column in columns)
    if not data:
        raise Held(f"{reading.place}: it has no columns.")
    labels = [*options.labels[:data], *[""] * len(columns)][: len(columns)]
    names = [label or column.name or f"#{n}" for n, (column, label) in enumerate(zip(columns, labels, strict=True), 1)]
    types = _types(reading, columns, names, options)
    _note_what_stays_text(reading, [n for n, kind in types.items() if kind == TEXT], names, options)
    return tuple(
        DraftColumn(column.name, column.type or types.get(n, TEXT), column.missing_in is not None, labels[n])
        for n, column in enumerate(columns)
    )


def _types(
    reading: FileReading, columns: Sequence[SourceColumn], names: Sequence[str], options: FileOptions
) -> dict[int, ColumnType]:
    """The types of the columns of text that have values, and whose numbers are not in doubt."""
    untyped = [n for n, column in enumerate(columns) if column.type is None and column.origin == "data"]
    spellings = file_numbers.spellings(reading, untyped)
    written = {n: each for n, each in spellings.items() if not (columns[n].canonical and each.plain)}
    if mark := file_numbers.decimal_mark([each for n, each in written.items() if not columns[n].canonical]):
        example = max(written, key=lambda n: (written[n].shows == mark, not written[n].plain, -n))
        options.set(f"'{names[example]}' shows how numbers are written", decimal=mark)
    mark = options.dataset.decimal
    doubtful = _in_doubt(written, names, options, semicolons=";" in reading.separators())
    evidence = {
        n: Evidence(Conversion(TEXT, decimal=mark, canonical=columns[n].canonical), None)
        for n in untyped
        if n not in doubtful and (n not in written or written[n].is_amount)
    }
    signed = file_numbers.WithPlainSigns(
        reading, [n for n in evidence if mark and n in written and written[n].accounts]
    )
    types = {n: kind for n, kind in infer_types(signed, evidence).items() if evidence[n].needs}
    return {n: _roomy(kind) for n, kind in (types | file_numbers.without_noise(signed, types, mark)).items()}


def _in_doubt(
    written: Mapping[int, file_numbers.Spelling], names: Sequence[str], options: FileOptions, semicolons: bool
) -> list[int]:
    """Notes the columns whose numbers could be read two ways or not at all, and gives those that stay text.

    With no other sign, `1.250` has decimals, unless the separator is a semicolon, as it is where it does not.
    """
    mark, shown = options.dataset.decimal, {each.shows for each in written.values()}
    amounts = {n: each for n, each in written.items() if each.is_amount}
    disputed = shown >= {".", ","} and "decimal" not in options.declared
    if mark:
        text = [n for n, each in amounts.items() if mark not in each.marks or (each.is_ambiguous and disputed)]
    else:
        unsure = [n for n, each in amounts.items() if each.is_ambiguous and shown & {".", ","} != {"."}]
        text = [n for n, each in amounts.items() if not each.plain or (n in unsure and (semicolons or "," in shown))]
        if guessed := [names[n] for n in unsure if n not in text]:
            options.notes.append(
                f"the point in {listed(guessed)} was read as a decimal point. If it groups thousands, set decimal "
                "to a comma in datasets.csv."
            )
    if text:
        options.notes.append(
            f"{listed([names[n] for n in text])} stayed text, since the decimal mark is in doubt. "
            "Set decimal in datasets.csv, and the type in columns.csv."
        )
    if mixed := [names[n] for n, each in written.items() if len(each.signs) > 1]:
        options.notes.append(f"{listed(mixed)} stayed text, since there is more than one currency.")
    return text


def _note_what_stays_text(
    reading: FileReading, text: Sequence[int], names: Sequence[str], options: FileOptions
) -> None:
    """Notes the columns of text whose first values are dates, or numbers and a word for NULL."""
    rows = next((head.body for _, head in reading.heads()), [])
    blanked = [["" if cell.casefold() in NULL_WORDS else cell for cell in row] for row in rows]
    typed = {n: kind for n, kind in typed_columns(blanked).items() if n in text}
    words = {n: {cell for row in rows for cell in row[n : n + 1] if cell.casefold() in NULL_WORDS} for n in typed}
    words = {n: found - set(options.dataset.null_values) for n, found in words.items()}
    if gaps := [n for n, found in words.items() if found]:
        nulls = sorted(set().union(*words.values()))
        options.notes.append(
            f"{listed([names[n] for n in gaps])} stayed text because of {listed(nulls)}. "
            "If that means NULL, set null_values in datasets.csv, and the type in columns.csv."
        )
    if dates := [names[n] for n, kind in typed.items() if kind == "moment" and n not in gaps]:
        options.notes.append(f"{listed(dates)} stayed text. For dates or times, set type and format in columns.csv.")


def values_of(reading: Reading, headers: Mapping[int, str]) -> Iterator[pl.DataFrame]:
    """RECORD, and some of one file's columns as text, under their positions in the whole set."""
    own = {column.name.casefold(): n for n, column in enumerate(reading.columns) if column.origin != "date"}
    found = {n: own.get(header.casefold()) for n, header in headers.items()}
    fields = {source_field(n): pl.lit(None) if at is None else pl.col(source_field(at)) for n, at in found.items()}
    for chunk in sound_chunks(reading):
        yield chunk.with_columns(**fields).select(RECORD, pl.col(list(fields)).cast(pl.String))


def _roomy(kind: ColumnType) -> ColumnType:
    """A declared type is not widened by later files, so it leaves room for them."""
    if kind.kind == "decimal":
        return replace(kind, precision=min(MAX_PRECISION, max(kind.precision, _ROOMY_DIGITS + kind.scale)))
    return BIGINT if kind == INT else kind
