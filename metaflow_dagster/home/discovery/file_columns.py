"""Infers the column types of a set of files from all their rows, and how their numbers are written."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import polars as pl

from metaflow_dagster.conform.column_names import listed
from metaflow_dagster.conform.conversion import Conversion
from metaflow_dagster.conform.converter import convert
from metaflow_dagster.conform.inference import TypeEvidence, infer_types, well_formed_chunks
from metaflow_dagster.conform.numbers import number_pattern
from metaflow_dagster.conform.vectorized import without_accounting_marks
from metaflow_dagster.datasets.files import FileReading
from metaflow_dagster.delimited.headers import typed_columns
from metaflow_dagster.errors import Held
from metaflow_dagster.frames.names import RECORD, source_field
from metaflow_dagster.frames.reading import Reading, SourceColumn
from metaflow_dagster.home.discovery.draft import DraftColumn
from metaflow_dagster.home.discovery.file_headers import NULL_WORDS
from metaflow_dagster.home.discovery.file_options import FileOptions
from metaflow_dagster.metadata.column_types import BIGINT, DOUBLE, INT, MAX_PRECISION, TEXT, ColumnType

_USUAL_SCALE = 8  # a number with more decimals may be a double in print
_DOUBLE_DIGITS = 15
_VALUE = pl.col("v")

_MIN_WHOLE_DIGITS = 14  # before the decimal mark


@dataclass
class NumberStyle:
    """How the numbers in one text column are written."""

    marks: set[str] = field(default_factory=lambda: {".", ","})  # the decimal marks under which all are numbers
    found: set[str] = field(default_factory=set)  # which of the two marks occur
    signs: set[str] = field(default_factory=set)  # the currency signs
    plain: bool = True  # all can be read with no `decimal`
    has_accounting_signs: bool = False  # one has brackets, a currency sign, a plus, or a minus at the end

    def observe(self, values: pl.Series) -> None:
        """Narrows the style by some more of the column's values."""
        frame = values.to_frame("v")
        if not (self.plain and values.str.contains(r"^-?[0-9]+(\.[0-9]+)?$").all()):
            self.plain, frame = False, frame.select(_plain_signs(_VALUE))
            self.has_accounting_signs |= (frame["v"] != values).any()
            self.signs |= set(values.str.extract(r"([A-Z]*\p{Sc})").drop_nulls().unique())
        if not values.str.contains("[0-9]").all():
            self.marks.clear()
        self.marks = {mark for mark in self.marks if frame["v"].str.contains(f"^{number_pattern(mark)}$").all()}
        self.found |= {mark for mark in ".," if values.str.contains(mark, literal=True).any()}

    @property
    def evident_mark(self) -> str | None:
        """The decimal mark, if only one fits. Points alone never imply a comma: `10.100.200.250` may be an address."""
        return None if len(self.marks) != 1 or self.found == {"."} != self.marks else min(self.marks)

    @property
    def is_ambiguous(self) -> bool:
        """Whether the values could be read with either decimal mark, as `1.250` can."""
        return len(self.marks) == 2 and bool(self.found)

    @property
    def is_amount(self) -> bool:
        """Whether the column can safely be a number.

        `(5)` or `612 345 678` alone may be a code, and two currencies would be mixed up without their signs.
        """
        return bool(self.marks) and (self.plain or bool(self.found or self.signs)) and len(self.signs) < 2


def _number_styles(reading: Reading, positions: Collection[int]) -> dict[int, NumberStyle]:
    """Returns the style of each of these columns whose values are all numbers under some decimal mark."""
    found = {at: NumberStyle() for at in positions}
    filled = set()
    for chunk in well_formed_chunks(reading):
        for at, spelling in found.items():
            values = chunk[source_field(at)].drop_nulls()
            for some in (values.head(20), values.slice(20)):
                if spelling.marks and len(some):
                    spelling.observe(some.unique())
                    filled.add(at)
    return {at: spelling for at, spelling in found.items() if at in filled and spelling.marks}


def _decimal_mark(columns: Collection[NumberStyle]) -> str | None:
    """Chooses the dataset's `decimal`: the mark that most columns show. None if none is needed, or it is a tie."""
    amounts = [column for column in columns if column.is_amount]
    points, commas = (sum(column.evident_mark == mark for column in amounts) for mark in ".,")
    if all(column.plain for column in amounts):
        return None
    if points == commas:
        return None if points or any(column.is_ambiguous for column in amounts) else "."
    return "." if points > commas else ","


def _plain_signs(text: pl.Expr) -> pl.Expr:
    """Drops currency signs and a plus, and turns `(5)` and `5-` into `-5`."""
    return without_accounting_marks(text).str.strip_prefix("+")


@dataclass(frozen=True)
class _WithPlainSigns:
    """A reading in which some columns have lost their currency signs and brackets, so that types can be inferred."""

    reading: Reading
    positions: Collection[int]

    @property
    def place(self) -> str:
        return self.reading.place

    @property
    def columns(self) -> tuple[SourceColumn, ...]:
        return self.reading.columns

    def chunks(self) -> Iterator[pl.DataFrame]:
        fields = pl.col(map(source_field, self.positions))
        return (chunk.with_columns(_plain_signs(fields)) for chunk in self.reading.chunks())

    def locate(self, records: Sequence[int]) -> list[str]:
        return self.reading.locate(records)


def _without_float_noise(reading: Reading, types: dict[int, ColumnType], mark: str | None) -> dict[int, ColumnType]:
    """Finds better types for the decimals whose many digits come from printed doubles.

    `0.30000000000000004` needs one decimal. `0.3333333333333333` is no exact number at all, and gets a double.
    """
    fine = {at: list[pl.Series]() for at, kind in types.items() if kind.kind == "decimal" and kind.scale > _USUAL_SCALE}
    for chunk in well_formed_chunks(reading) if fine else ():
        for at, pieces in fine.items():
            pieces.append(chunk[source_field(at)].drop_nulls().unique())
    better = {}
    for at, pieces in fine.items():
        values = pl.concat(pieces)
        digits = values.str.replace_all("[^0-9]", "").str.strip_chars("0").str.len_bytes()
        if (digits >= _DOUBLE_DIGITS).any():
            values = values.gather(digits.arg_sort(descending=True))
            conversion = Conversion(DOUBLE, decimal=mark, canonical=reading.columns[at].canonical)
            candidates = (replace(conversion, type=kind) for kind in _candidate_types(types[at]))
            better[at] = next((each.type for each in candidates if _all_convert(values, each)), types[at])
    return better


def _candidate_types(kind: ColumnType) -> Iterator[ColumnType]:
    """Yields the types to try for such a column: decimals of rising scale, and then double."""
    for scale in range(_USUAL_SCALE + 1):
        yield replace(kind, precision=min(kind.whole_digits + scale, MAX_PRECISION), scale=scale)
    yield DOUBLE


def _all_convert(values: pl.Series, conversion: Conversion) -> bool:
    return all(convert(some, conversion).failures is None for some in (values.head(50), values))


def columns_of(reading: FileReading, options: FileOptions) -> tuple[DraftColumn, ...]:
    """Drafts the files' columns, except the path's `{date}`.

    Sets `decimal` in `options`, and notes its doubts there.
    """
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
    """Infers the types of the untyped columns, by position. Empty ones and doubtful numbers are left out."""
    untyped = [n for n, column in enumerate(columns) if column.type is None and column.origin == "data"]
    spellings = _number_styles(reading, untyped)
    written = {n: each for n, each in spellings.items() if not (columns[n].canonical and each.plain)}
    if mark := _decimal_mark([each for n, each in written.items() if not columns[n].canonical]):
        example = max(written, key=lambda n: (written[n].evident_mark == mark, not written[n].plain, -n))
        options.set(f"'{names[example]}' shows how numbers are written", decimal=mark)
    mark = options.dataset.decimal
    doubtful = _doubtful_numbers(written, names, options, semicolons=";" in reading.separators())
    evidence = {
        n: TypeEvidence(Conversion(TEXT, decimal=mark, canonical=columns[n].canonical), None)
        for n in untyped
        if n not in doubtful and (n not in written or written[n].is_amount)
    }
    signed = _WithPlainSigns(
        reading, [n for n in evidence if mark and n in written and written[n].has_accounting_signs]
    )
    types = {n: kind for n, kind in infer_types(signed, evidence).items() if evidence[n].needs}
    return {n: _with_headroom(kind) for n, kind in (types | _without_float_noise(signed, types, mark)).items()}


def _doubtful_numbers(
    written: Mapping[int, NumberStyle], names: Sequence[str], options: FileOptions, semicolons: bool
) -> list[int]:
    """Notes the columns whose numbers could be read two ways or not at all, and returns those that stay text.

    With no other evidence, the point in `1.250` is a decimal point. In a file with semicolons it may group thousands,
    so the column stays text.
    """
    mark, shown = options.dataset.decimal, {each.evident_mark for each in written.values()}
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
    """Yields `RECORD` and some of one file's columns as text. `headers` are by their position in the whole set."""
    own = {column.name.casefold(): n for n, column in enumerate(reading.columns) if column.origin != "date"}
    found = {n: own.get(header.casefold()) for n, header in headers.items()}
    fields = {source_field(n): pl.lit(None) if at is None else pl.col(source_field(at)) for n, at in found.items()}
    for chunk in well_formed_chunks(reading):
        yield chunk.with_columns(**fields).select(RECORD, pl.col(list(fields)).cast(pl.String))


def _with_headroom(kind: ColumnType) -> ColumnType:
    """Widens an inferred type, to leave room for later files. A declared type is never widened by a load."""
    if kind.kind == "decimal":
        return replace(kind, precision=min(MAX_PRECISION, max(kind.precision, _MIN_WHOLE_DIGITS + kind.scale)))
    return BIGINT if kind == INT else kind
