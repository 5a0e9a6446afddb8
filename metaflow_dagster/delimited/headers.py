"""Finds which of a table's first rows is its header, and which are titles above it.

Taking a title for the header makes bad rows or a missing column, but taking data for titles would lose it in silence.
So in doubt the first row is the header.
"""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

Row = Sequence[str]

HEAD_ROWS = 50  # the header is among this many rows that are not empty
_NOT_A_WORD = re.compile(r"[\W_]+")
_NUMBER = re.compile(r"[-+]?\d[\d.,:/ -]*")
_YEAR = re.compile(r"(19|20)\d\d")
_DAY = r"\d{1,4}[-./]\d\d?[-./](\d\d){1,2}|\d{4}-\d\d|\d\d?[- ][A-Za-z]{3}[- ](\d\d){1,2}"
_KINDS = {
    "moment": re.compile(rf"({_DAY}|\d\d?:\d\d)([ T:][\d:.,+ -]*[A-Z]*)?"),
    "number": re.compile(r"[-+\u2212($€£¥ ]*\.?\d[\d.,' \xa0]*([eE][-+]?\d+)?[-)%$€£¥ ]*"),
    "boolean": re.compile("true|false", re.IGNORECASE),
}


@dataclass(frozen=True)
class FirstRows:
    """The first rows of a file or a sheet, with each run of empty ones cut to one."""

    rows: Sequence[Row]
    skips: Sequence[int]  # for each row, the `skip_rows` that would make it the first
    header: int | None  # which of the rows was taken for the header

    @property
    def body(self) -> list[Row]:
        """The rows below the header that are not empty."""
        return [row for row in self.rows[0 if self.header is None else self.header + 1 :] if any(row)]


def kind_of(cell: str) -> str:
    """Tells what a cell looks like: "moment" (a date or a time), "number", "boolean" or "text"."""
    return next((kind for kind, shape in _KINDS.items() if shape.fullmatch(cell)), "text")


def typed_columns(rows: Sequence[Row]) -> dict[int, str]:
    """Finds the columns in which three in four values are of one kind other than text. Gives that kind by position."""
    kinds: dict[int, Counter[str]] = {}
    for row in rows:
        for at, cell in enumerate(row):
            if cell:
                kinds.setdefault(at, Counter())[kind_of(cell)] += 1
    commonest = {at: counts.most_common(1)[0] for at, counts in kinds.items()}
    return {
        at: kind for at, (kind, count) in commonest.items() if kind != "text" and 4 * count >= 3 * kinds[at].total()
    }


def looks_like_data(row: Row, below: Sequence[Row]) -> bool:
    """Whether a row reads like one more of the rows below it, and so is no header.

    It does if it has a number over each column of numbers, a date over each column of dates, and so on. Years may head
    columns, and so may 0, 1, 2. Where there is only text, it does if one of its cells is the usual value below it.
    """
    typed = {at: kind for at, kind in typed_columns(below).items() if at < len(row) and row[at]}
    if not typed:
        repeats = (sum(cell in other[at : at + 1] for other in below) for at, cell in enumerate(row) if cell)
        return any(count > 1 and 2 * count > len(below) for count in repeats)
    if any(kind_of(row[at]) != kind for at, kind in typed.items()):
        return False
    counted = len(row) > 2 and list(row) == [str(at) for at in range(len(row))]
    years = all(_YEAR.fullmatch(row[at]) for at in typed)
    years_below = all(_YEAR.fullmatch(other[at]) for other in below for at in typed if any(other[at : at + 1]))
    return not counted and (not years or years_below)


def find_header(rows: Sequence[Row], expected: Collection[str]) -> int:
    """Gives the header's position among `rows`, of which at least one is not empty.

    It goes by the `expected` column names if a row has them, and otherwise by the widths of the rows.
    """
    filled = [position for position, row in enumerate(rows) if any(row)]
    wanted, first = _bare_names(expected), rows[filled[0]]
    if len(wanted & _bare_names(first)) > 1 or (
        _count_values(first) == max(map(_count_values, rows)) > 1 and wanted & _bare_names(first)
    ):
        return filled[0]
    named = _header_by_names(rows, filled, wanted) if wanted else None
    return _header_by_widths(rows, filled) if named is None else named


def count_expected(row: Row, expected: Collection[str]) -> int:
    """Counts the expected column names in a row, ignoring case and punctuation."""
    return len(_bare_names(row) & _bare_names(expected))


def filled_width(row: Row) -> int:
    """Counts a row's cells up to the last one that has a value."""
    count = len(row)
    while count and not row[count - 1]:
        count -= 1
    return count


def commonest_width(widths: Sequence[int]) -> int:
    """Gives the most frequent width, and the first among equals."""
    return Counter(widths).most_common(1)[0][0]


def _header_by_names(rows: Sequence[Row], filled: Sequence[int], wanted: set[str]) -> int | None:
    """Finds the row with the most expected names that has only titles above it."""
    counts = {position: len(_bare_names(rows[position]) & wanted) for position in filled}
    named = sorted(filter(counts.get, filled), key=lambda position: (-counts[position], -_count_values(rows[position])))
    for position in named:
        above = [other for other in filled if other < position]
        if all(_is_title(rows, other, position, counts, len(above)) for other in above):
            return position
    return None


def _is_title(rows: Sequence[Row], row: int, header: int, counts: dict[int, int], above: int) -> bool:
    """Tells whether a row is a title, given a candidate `header` that has `above` filled rows above it.

    `counts` gives the number of expected names in each row.
    """
    size, apart = _count_values(rows[row]), not any(rows[header - 1])
    if size == 1 and _count_values(rows[header]) == 1:
        return counts[row] == 0 and (apart or above == 1)
    if size == 1:
        return counts[header] > 1 or _is_wide_below(rows, header)
    if counts[row]:
        return counts[row] == 1 < counts[header] and size < _count_values(rows[header]) and apart
    return counts[header] > 1


def _header_by_widths(rows: Sequence[Row], filled: Sequence[int]) -> int:
    """Finds the first row that is wider than all above it and looks like the header of those below."""
    first, widest = rows[filled[0]], _count_values(rows[filled[0]])
    for position in filled[1:]:
        row = rows[position]
        wider = _count_values(row) > widest and filled_width(row) > filled_width(first)
        if wider and _rows_below_fit(rows, position) and _looks_like_names(rows, position, widest == 1):
            return position
        widest = max(widest, _count_values(row))
    return filled[0]


def _looks_like_names(rows: Sequence[Row], position: int, under_lone_cells: bool) -> bool:
    """Tells whether a row holds names and not data. The less sets it apart from the titles, the more is asked of it."""
    if under_lone_cells:
        return not _NUMBER.fullmatch(rows[position][0])
    if not any(rows[position - 1]):
        return not _has_number([cell for cell in rows[position] if not _YEAR.fullmatch(cell)])
    return not _has_number(rows[position]) and _numbers_below(rows, position)


def _rows_below_fit(rows: Sequence[Row], position: int) -> bool:
    """Whether most rows below fit this one. With none below, only the second row can be a header."""
    below = [row for row in rows[position + 1 :] if any(row)]
    fitting = sum(
        _count_values(row) > 1 and filled_width(row) <= filled_width(rows[position]) <= len(row) for row in below
    )
    return 2 * fitting > len(below) if below else sum(map(any, rows)) == 2 and not _has_number(rows[position])


def _is_wide_below(rows: Sequence[Row], position: int) -> bool:
    """Tells whether at least half of the rows below have more than one value."""
    sizes = [_count_values(row) for row in rows[position + 1 :] if any(row)]
    return 2 * sum(size > 1 for size in sizes) >= len(sizes)


def _numbers_below(rows: Sequence[Row], position: int) -> bool:
    """Tells whether every row of several values below this one has a number."""
    below = [row for row in rows[position + 1 :] if _count_values(row) > 1]
    return bool(below) and all(map(_has_number, below))


def _bare_names(names: Collection[str]) -> set[str]:
    return {_NOT_A_WORD.sub("", name).casefold() for name in names} - {""}


def _count_values(row: Row) -> int:
    return len(row) - row.count("")


def _has_number(row: Row) -> bool:
    return any(map(_NUMBER.fullmatch, row))
