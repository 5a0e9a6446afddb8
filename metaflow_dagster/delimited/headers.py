"""Which of a table's first rows is its header, and which are titles above it.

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
_PERIOD = re.compile(r"(19|20)\d\d")
_DAY = r"\d{1,4}[-./]\d\d?[-./](\d\d){1,2}|\d{4}-\d\d|\d\d?[- ][A-Za-z]{3}[- ](\d\d){1,2}"
_KINDS = {
    "moment": re.compile(rf"({_DAY}|\d\d?:\d\d)([ T:][\d:.,+ -]*[A-Z]*)?"),
    "number": re.compile(r"[-+\u2212($€£¥ ]*\.?\d[\d.,' \xa0]*([eE][-+]?\d+)?[-)%$€£¥ ]*"),
    "boolean": re.compile("true|false", re.IGNORECASE),
}


@dataclass(frozen=True)
class Head:
    """The first rows of a file or a sheet, with each run of empty ones cut to one."""

    rows: Sequence[Row]
    skips: Sequence[int]  # for each row, the `skip_rows` that would make it the first
    header: int | None  # which of the rows was taken for the header

    @property
    def body(self) -> list[Row]:
        return [row for row in self.rows[0 if self.header is None else self.header + 1 :] if any(row)]


def kind_of(cell: str) -> str:
    """What a cell looks like: a moment, a number, a boolean or text."""
    return next((kind for kind, shape in _KINDS.items() if shape.fullmatch(cell)), "text")


def typed_columns(rows: Sequence[Row]) -> dict[int, str]:
    """By position, the kind of each column in which three in four of the values are of one kind other than text."""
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
    years = all(_PERIOD.fullmatch(row[at]) for at in typed)
    years_below = all(_PERIOD.fullmatch(other[at]) for other in below for at in typed if any(other[at : at + 1]))
    return not counted and (not years or years_below)


def find_header(rows: Sequence[Row], expected: Collection[str]) -> int:
    """The header's position among `rows`, of which at least one is not empty."""
    filled = [position for position, row in enumerate(rows) if any(row)]
    wanted, first = _words(expected), rows[filled[0]]
    if len(wanted & _words(first)) > 1 or (_size(first) == max(map(_size, rows)) > 1 and wanted & _words(first)):
        return filled[0]
    named = _by_names(rows, filled, wanted) if wanted else None
    return _by_shape(rows, filled) if named is None else named


def count_expected(row: Row, expected: Collection[str]) -> int:
    return len(_words(row) & _words(expected))


def extent(row: Row) -> int:
    """How many cells there are up to the last one that has a value."""
    count = len(row)
    while count and not row[count - 1]:
        count -= 1
    return count


def usual(widths: Sequence[int]) -> int:
    """The most frequent width, and the first among equals."""
    return Counter(widths).most_common(1)[0][0]


def _by_names(rows: Sequence[Row], filled: Sequence[int], wanted: set[str]) -> int | None:
    """The row with the most expected names that has only titles above it."""
    counts = {position: len(_words(rows[position]) & wanted) for position in filled}
    named = sorted(filter(counts.get, filled), key=lambda position: (-counts[position], -_size(rows[position])))
    for position in named:
        above = [other for other in filled if other < position]
        if all(_is_title(rows, other, position, counts, len(above)) for other in above):
            return position
    return None


def _is_title(rows: Sequence[Row], row: int, header: int, counts: dict[int, int], above: int) -> bool:
    size, apart = _size(rows[row]), not any(rows[header - 1])
    if size == 1 and _size(rows[header]) == 1:
        return counts[row] == 0 and (apart or above == 1)
    if size == 1:
        return counts[header] > 1 or _is_wide_below(rows, header)
    if counts[row]:
        return counts[row] == 1 < counts[header] and size < _size(rows[header]) and apart
    return counts[header] > 1


def _by_shape(rows: Sequence[Row], filled: Sequence[int]) -> int:
    """The first row that is wider than all above it and looks like the header of those below."""
    first, widest = rows[filled[0]], _size(rows[filled[0]])
    for position in filled[1:]:
        row = rows[position]
        wider = _size(row) > widest and extent(row) > extent(first)
        if wider and _heads_the_rest(rows, position) and _looks_like_names(rows, position, widest == 1):
            return position
        widest = max(widest, _size(row))
    return filled[0]


def _looks_like_names(rows: Sequence[Row], position: int, under_lone_cells: bool) -> bool:
    if under_lone_cells:
        return not _NUMBER.fullmatch(rows[position][0])
    if not any(rows[position - 1]):
        return not _has_number([cell for cell in rows[position] if not _PERIOD.fullmatch(cell)])
    return not _has_number(rows[position]) and _numbers_below(rows, position)


def _heads_the_rest(rows: Sequence[Row], position: int) -> bool:
    """Whether most rows below fit this one. With none below, only the second row can be a header."""
    below = [row for row in rows[position + 1 :] if any(row)]
    fitting = sum(_size(row) > 1 and extent(row) <= extent(rows[position]) <= len(row) for row in below)
    return 2 * fitting > len(below) if below else sum(map(any, rows)) == 2 and not _has_number(rows[position])


def _is_wide_below(rows: Sequence[Row], position: int) -> bool:
    sizes = [_size(row) for row in rows[position + 1 :] if any(row)]
    return 2 * sum(size > 1 for size in sizes) >= len(sizes)


def _numbers_below(rows: Sequence[Row], position: int) -> bool:
    below = [row for row in rows[position + 1 :] if _size(row) > 1]
    return bool(below) and all(map(_has_number, below))


def _words(names: Collection[str]) -> set[str]:
    return {_NOT_A_WORD.sub("", name).casefold() for name in names} - {""}


def _size(row: Row) -> int:
    return len(row) - row.count("")


def _has_number(row: Row) -> bool:
    return any(map(_NUMBER.fullmatch, row))
