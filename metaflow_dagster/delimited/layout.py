"""Works out from the top of a delimited file its separator, its header and where its records start."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from os.path import commonprefix

from metaflow_dagster.delimited.dialect import LINE_END, Dialect, Record, count_lines
from metaflow_dagster.delimited.headers import (
    HEAD_ROWS,
    FirstRows,
    commonest_width,
    count_expected,
    filled_width,
    find_header,
    kind_of,
)
from metaflow_dagster.delimited.limits import MAX_COLUMNS, check_columns
from metaflow_dagster.errors import Held, NeedsOption

NO_DELIMITER = "\x1f"  # stands in for the separator of a file that is declared to have none
_MOST_RECORDS, _MOST_CELLS = 100_000, 20_000  # that are looked at
_DELIMITERS = {",": "comma", ";": "semicolon", "\t": "tab", "|": "pipe"}
_EXCEL_HINT = re.compile(rf'"?sep=([^\w\r\n"])"?[,;\t]*{LINE_END}', re.IGNORECASE)
_SEPARATOR_MARKS = re.compile(r"[~^*@#!]*")  # that stand beside the usual separator in a longer one


@dataclass(frozen=True)
class LayoutOptions:
    """What a dataset declares about its files, and the column names that the seeds expect."""

    delimiter: str | None = None
    quote: str = '"'
    header: bool = True
    skip_rows: int | None = None
    decimal: str | None = None
    expected: Collection[str] = ()
    comment: str = ""


@dataclass(frozen=True)
class FileLayout:
    """How one delimited file is laid out."""

    dialect: Dialect
    names: tuple[str, ...]  # empty for a file with no records
    width: int  # how many fields a record usually has: more than the names, if records end in a separator
    max_width: int  # how many it may have: more again, if only the header ends in a separator
    start: int  # the offset of the first record after the header
    line: int  # the line at that offset
    head: FirstRows


@dataclass(frozen=True)
class _Guess:
    """The layout that a file would have with one candidate separator, and how well that fits."""

    layout: FileLayout
    score: tuple[int, bool, float]  # expected names found; several columns; share of the records that fit
    header: Record | None


def find_layout(text: str, place: str, options: LayoutOptions) -> FileLayout:
    """Finds the layout of a file from its first lines. Raises Held if that would take a guess."""
    if text.count("\0", 0, 64) > len(text[:64]) // 3:
        raise Held(f"{place}: this is not text, or it is UTF-16 with no BOM. Set encoding or format in datasets.csv.")
    hint = _EXCEL_HINT.match(text)
    start = hint.end() if hint else 0
    delimiters = _candidate_delimiters(text, options, hint[1] if hint else None)
    dialects = (Dialect(delimiter, options.quote, options.comment) for delimiter in delimiters)
    best = _choose([_guess(text, start, dialect, options, place) for dialect in dialects], place, options)
    if options.delimiter is None:
        _check_for_longer_separator(best.layout, place)
    _check_header(best, place)
    return best.layout


def _candidate_delimiters(text: str, options: LayoutOptions, hinted: str | None) -> list[str]:
    if options.delimiter is not None:
        return [options.delimiter or NO_DELIMITER]
    if hinted:
        return [hinted]
    default = ";" if options.decimal == "," else ","
    return [default, *(each for each in _DELIMITERS if each != default and each in text)]


def _guess(text: str, start: int, dialect: Dialect, options: LayoutOptions, place: str) -> _Guess:
    """Reads the first rows in one dialect, and scores the result."""
    records = dialect.records(text[start:])
    skipped = list(islice(records, options.skip_rows or 0))
    numbered_head = _first_records(records, place)
    head, skips = list(numbered_head.values()), [len(skipped) + count for count in numbered_head]
    rows = [record.cells for record in head]
    if not any(map(any, rows)):
        empty = FileLayout(dialect, (), 0, 0, len(text), count_lines(text) + 1, FirstRows((), (), None))
        return _Guess(empty, (0, False, 0), None)
    if options.header:
        position = find_header(rows, options.expected) if options.skip_rows is None else _first_filled(rows)
        header, body = head[position], head[position + 1 :]
        names, start = tuple(header.cells[: filled_width(header.cells)]), start + header.end
    else:
        position, header, body, start = None, None, head, start + (skipped[-1].end if skipped else 0)
        names = default_column_names(commonest_width([len(row) for row in rows if any(row)]))
    body = [record for record in body if any(record.cells)]
    width = _width(names, body)
    most = max(width, len(header.cells) if header else 0)
    layout = FileLayout(
        dialect, names, width, most, start, count_lines(text[:start]) + 1, FirstRows(rows, skips, position)
    )
    return _Guess(layout, _score(names, header, body, options), header)


def default_column_names(count: int) -> tuple[str, ...]:
    """Names the columns of a file that has no header: column1, column2 and so on."""
    return tuple(f"column{number}" for number in range(1, count + 1))


def _first_records(records: Iterable[Record], place: str) -> dict[int, Record]:
    """Gives the first records by their position, with each run of empty ones cut to one."""
    head: dict[int, Record] = {}
    filled = 0
    for count, record in enumerate(records):
        if any(record.cells) or (count - 1 in head and any(head[count - 1].cells)):
            head[count] = record._replace(cells=record.cells[:_MOST_CELLS])
        filled += any(record.cells)
        if count == _MOST_RECORDS and not filled:
            raise Held(f"{place}: the file starts with more than {_MOST_RECORDS:,} empty rows. Remove them.")
        if filled == HEAD_ROWS or count == _MOST_RECORDS:
            break
    return head


def _first_filled(rows: Sequence[Sequence[str]]) -> int:
    return next(position for position, row in enumerate(rows) if any(row))


def _width(names: Sequence[str], body: Sequence[Record]) -> int:
    """Gives how many fields most records have. One record alone does not show that they end in a separator."""
    widths = [len(record.cells) for record in body if len(record.cells) >= len(names)]
    spare = [len(record.cells) for record in body if filled_width(record.cells) <= len(names) < len(record.cells)]
    if spare and spare.count(width := commonest_width(spare)) > max(1, len(widths) / 2):
        return min(width, MAX_COLUMNS)
    return len(names)


def _score(
    names: Sequence[str], header: Record | None, body: Sequence[Record], options: LayoutOptions
) -> tuple[int, bool, float]:
    if header and not header.well_quoted:
        return -1, False, 0
    fits = [record.well_quoted and filled_width(record.cells) <= len(names) <= len(record.cells) for record in body]
    found = count_expected(names, options.expected) if header else 0
    return found, len(names) > 1, sum(fits) / len(fits) if fits else 0.5


def _choose(guesses: Sequence[_Guess], place: str, options: LayoutOptions) -> _Guess:
    """Picks the guess with the best score, and holds the file if two separators fit equally well.

    Of two with one score, the one that has to take the other's header for a title loses.
    """
    best = max(guesses, key=lambda guess: (guess.score, -guess.layout.line, len(guess.layout.names)))
    alike = (guess for guess in guesses if (guess.score, guess.layout.line) == (best.score, best.layout.line))
    rivals = [guess for guess in alike if len(guess.layout.names) > 1]
    if options.decimal == "," and len(rivals) > 1:
        rivals = [guess for guess in rivals if guess.layout.dialect.delimiter != ","]
    if len(rivals) > 1:
        marks = " or a ".join(_DELIMITERS[guess.layout.dialect.delimiter] for guess in rivals)
        message = f"{place}: the separator could be a {marks}. Set delimiter in datasets.csv."
        semicolons = [guess.layout for guess in rivals if guess.layout.dialect.delimiter == ";"]
        cells = [cell for layout in semicolons for row in layout.head.body for cell in row if "," in cell]
        if cells and all(kind_of(cell) == "number" for cell in cells):
            raise NeedsOption(message, {"delimiter": ";"})
        raise Held(message)
    return rivals[0] if rivals else best


def _check_for_longer_separator(layout: FileLayout, place: str) -> None:
    """Holds a file in which the same marks always stand beside the separator, as in `a~|~b`."""
    header = layout.head.header
    rows = [row for row in layout.head.rows[header or 0 :] if len(row) == layout.width > 1 and any(row)]
    before = _shared_marks([cell[::-1] for row in rows for cell in row[:-1]])[::-1]
    after = _shared_marks([cell for row in rows for cell in row[1:]])
    if (before and after) or set(before + after) & set("~^"):
        longer = before + layout.dialect.delimiter + after
        raise NeedsOption(
            f"{place}: the separator seems to be '{longer}'. Set delimiter in datasets.csv to that, or to "
            f"'{layout.dialect.delimiter}' if the marks belong to the values.",
            {"delimiter": longer},
        )


def _shared_marks(cells: list[str]) -> str:
    """Gives the punctuation with which all the cells start."""
    marks = _SEPARATOR_MARKS.match(commonprefix(cells))  # noqa: RUF071 - these are no paths
    return marks[0] if marks else ""


def _check_header(guess: _Guess, place: str) -> None:
    if guess.header and not guess.header.well_quoted:
        raise Held(
            f"{place}:{guess.header.line}: a name in the header opens a quote that does not close at its end. "
            "Mend the file, or set quote or delimiter in datasets.csv."
        )
    check_columns(len(guess.layout.names), place)


def no_header_error(place: str) -> Held:
    return Held(f"{place}: the file is empty, without even a header. Deliver it again, remove it, or skip it.")
