"""Which of a table's first rows is its header, and which are titles above it."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

Row = Sequence[str]

HEAD_ROWS = 50  # the header is among this many rows that are not empty
_NOT_A_WORD = re.compile(r"[\W_]+")
_NUMBER = re.compile(r"[-+]?\d[\d.,:/ -]*")


def find_header(rows: Sequence[Row], expected: Collection[str]) -> int:
    """The header's position among `rows`, of which at least one is not empty."""
    filled = [position for position, row in enumerate(rows) if any(row)]
    named = _by_names(rows, filled, expected) if expected else None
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


def _words(names: Collection[str]) -> set[str]:
    return {_NOT_A_WORD.sub("", name).casefold() for name in names} - {""}


def _by_names(rows: Sequence[Row], filled: Sequence[int], expected: Collection[str]) -> int | None:
    """The first row with an expected name, unless a wider one has more. One name alone may be a value in the data."""
    wanted, widest = _words(expected), max(extent(row) for row in rows)
    best, most = None, 0
    for position in filled:
        count = len(_words(rows[position]) & wanted)
        if count > most and (best is None or _size(rows[position]) > _size(rows[best])):
            best, most = position, count
        if best is not None and (most == len(wanted) or _size(rows[best]) == widest):
            break
    if best is not None and most == 1 and any(_size(row) >= _size(rows[best]) > 1 for row in rows[:best]):
        return None
    return best if most > 1 or best is None or _heads_one_column(rows, filled, best) else None


def _heads_one_column(rows: Sequence[Row], filled: Sequence[int], position: int) -> bool:
    """False for a single name that is only a value under an earlier header, or a title above a wider one."""
    if _size(rows[position]) > 1:
        return True
    wider = [other for other in filled if _size(rows[other]) > 1]
    return not wider or (position == filled[0] and count_repeats(rows[wider[0]], rows[position]) == 0)


def count_repeats(row: Row, other: Row) -> int:
    return len(_words(row) & _words(other))


def _size(row: Row) -> int:
    return sum(map(bool, row))


def _by_shape(rows: Sequence[Row], filled: Sequence[int]) -> int:
    """The first row that is no title."""
    for place, position in enumerate(filled[:-1]):
        if not _is_title(rows, position, filled[place + 1 :]):
            return position
    return filled[-1]


def _is_title(rows: Sequence[Row], position: int, later: Sequence[int]) -> bool:
    row = rows[position]
    body = later[len(later) // 2 :]
    width = usual([len(rows[other]) for other in body])
    header = next((other for other in later if _size(rows[other]) > max(_size(row), width // 2)), None)
    if header is None or width == 1 or extent(row) >= extent(rows[header]):
        return False
    if not _has_number(rows[header]) and _size(row) == 1:
        return True
    apart = any(not any(between) for between in rows[position:header])
    return apart or (_size(row) == 1 and not _NUMBER.fullmatch(rows[header][0])) or _heads(rows, header)


def _heads(rows: Sequence[Row], position: int) -> bool:
    """Whether a row of words stands above rows that all hold a number."""
    below = [row for row in rows[position + 1 :] if _size(row) > 1]
    return bool(below) and not _has_number(rows[position]) and all(map(_has_number, below))


def _has_number(row: Row) -> bool:
    return any(map(_NUMBER.fullmatch, row))
