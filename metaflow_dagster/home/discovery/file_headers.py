"""Finds the header among a file's first rows when no seeds say which names to expect.

The reader is cautious, and in doubt takes the first row. Discovery may go further, since it reports what it chose.
"""

import re
from collections.abc import Sequence
from itertools import pairwise

from metaflow_dagster.delimited.headers import FirstRows, Row, commonest_width, filled_width, kind_of, typed_columns
from metaflow_dagster.home.discovery.naming import words

NULL_WORDS = frozenset(
    ["na", "n/a", "n.a.", "nan", "null", "none", "#n/a", "-", "--", "\u2013", ".", "..", "...", "?", ":"]
)
_MOST_LINES = 12  # of notes or upper header rows
_SENTENCE = re.compile(r"^# +\w|\w: \S|(?:\S+ +){5}\S|\w\w \w\w+\.$")
_COMMON_NAME = re.compile(r"name|id|code|key|no|type|title|description|country|city|date|value|status|mail", re.I)


def starts_with_comments(head: FirstRows) -> bool:
    """Whether the first lines start with `#`, and are not simply a header or records that do."""
    rows = [row for row in head.rows if any(row)]
    marked = [row for row in rows if row[0].startswith("#")]
    if not marked or rows[0] is not marked[0]:
        return False
    others = [len(row) for row in rows if not row[0].startswith("#")]
    return not others or any(len(row) != commonest_width(others) for row in marked) or _is_sentence(marked[0])


def lower_header(head: FirstRows) -> int | None:
    """Finds a later row that names the columns, below notes or the upper row of a header. Returns its position."""
    assert head.header is not None
    upper, found = head.rows[head.header], None
    filled = [at for at in range(head.header + 1, len(head.rows)) if any(head.rows[at])]
    for count, at in enumerate(filled[:-1][:_MOST_LINES], 1):
        row, below = head.rows[at], [head.rows[other] for other in filled[count:]]
        typed = typed_columns(below)
        if _names_the_columns(row, upper, below, typed):
            found = at
        elif not typed or any(kind_of(cell) == typed.get(n) for n, cell in enumerate(row)):
            break
    return found


def _names_the_columns(row: Row, upper: Row, below: Sequence[Row], typed: dict[int, str]) -> bool:
    """Whether `row` is a better header than `upper`. `typed` has the kinds of the number and date columns `below`."""
    width = commonest_width([filled_width(other) for other in below])
    over_values = [row[at] for at in typed if any(row[at : at + 1])]
    named = [cell for cell in over_values if kind_of(cell) == "text" and cell.casefold() not in NULL_WORDS]
    if not typed:
        return filled_width(upper) != filled_width(row) == width == len(set(row) - {""}) and _has_common_name(row)
    if _has_groups(upper, width) and len(over_values) > 1:
        return all(cell in named or re.fullmatch(r"(19|20)\d\d", cell) for cell in over_values)
    if not named or named != over_values or 2 * len(named) < len(typed):
        return False
    units = not row[0] and all(other[0] for other in below)
    return len(set(named)) > 1 or units or _is_sentence(upper) or filled_width(upper) != filled_width(row) == width


def upper_rows(head: FirstRows, header: int) -> list[Row]:
    """Returns the rows right above the header that are part of it, since they name groups of its columns."""
    names, found = head.rows[header], list[Row]()
    distinct = len(set(names[: filled_width(names)]) - {""}) == filled_width(names)
    for at in range(header - 1, max(header - 1 - _MOST_LINES, -1), -1):
        row = head.rows[at]
        filled = [n for n, cell in enumerate(row) if cell]
        is_title = filled in ([], [0]) or (distinct and (len(filled) == 1 or (filled == [0, 1] and len(names) > 2)))
        if is_title or _is_sentence(row) or (distinct and len(filled) == 2 and kind_of(row[filled[1]]) == "moment"):
            break
        found.insert(0, row)
    return found


def joined_names(rows: Sequence[Row]) -> list[str]:
    """Joins a header of several rows into one name for each column. A group's name reaches up to the next group."""
    width = max(map(filled_width, rows))
    *uppers, lower = ([*row, *[""] * width][:width] for row in rows)
    for upper in uppers:
        for at in range(1, width):
            if not upper[at] and lower[at] and lower[at - 1] not in ("", upper[at - 1]):
                upper[at] = upper[at - 1]
    return [" ".join(dict.fromkeys(filter(None, cells))) for cells in zip(*uppers, lower, strict=True)]


def is_clearly_header(head: FirstRows) -> bool:
    """Whether anything shows that the header is not a record: a word over numbers or dates, or a usual name."""
    assert head.header is not None
    row = head.rows[head.header]
    typed = typed_columns(head.body)
    return any(kind_of(cell) != typed.get(at, kind_of(cell)) for at, cell in enumerate(row) if cell) or (
        _has_common_name(row) and not _is_sentence(row)
    )


def doubtful_records(head: FirstRows, header: int, has_several_rows: bool) -> list[int]:
    """The positions of the first records, if they may be more rows of the header.

    Such a row has words or dates wherever the others have numbers. Below a header of several rows, it may also lack
    the first value, which all the others have.
    """
    filled = [at for at in range(header + 1, len(head.rows)) if any(head.rows[at])]
    rows = [head.rows[at] for at in filled]
    blank = [at for at in filled if not head.rows[at][0]]
    if has_several_rows and 0 < len(blank) < len(filled) and blank == filled[: len(blank)]:
        return blank
    typed = typed_columns(rows[1:]) if len(rows) > 1 else {}
    cells = {at: rows[0][at] for at in typed if any(rows[0][at : at + 1])}
    odd = [cell for at, cell in cells.items() if kind_of(cell) != typed[at] and cell.casefold() not in NULL_WORDS]
    return filled[:1] if len(odd) == len(cells) > 1 else []


def _has_groups(row: Row, width: int) -> bool:
    """Whether a name stands over several columns: it is repeated, or followed by empty cells."""
    cells = [*row, *[""] * width][:width]
    return any(left and right in ("", left) for left, right in pairwise(cells))


def _has_common_name(row: Row) -> bool:
    return any(_COMMON_NAME.fullmatch(word) for cell in row for word in words(cell))


def _is_sentence(row: Row) -> bool:
    """Whether the row starts like a line of prose."""
    return _SENTENCE.search(row[0]) is not None
