"""The names of the columns inside frames, which are called fields.

A frame never carries a user's column name as it is. Polars reads `*` and `^...$` as patterns, and a user's column might
have the same name as one of ours.
"""

from collections.abc import Iterable

# In a reading's chunks
RECORD = "_record"  # Int64: the row's place in the whole delivery, rising from chunk to chunk
PROBLEM = "_problem"  # String: why the reader could not take the record as it is; NULL for a good one
UNPARSED = "_unparsed"  # String: such a record as it was written

# In chunks, conformed rows and stored rows, for a table that filters out unchanged rows
FINGERPRINT = "_fingerprint"  # Decimal: of the record that the row's values came from; NULL never matches

# In conformed rows
DELETE = "_delete"  # Boolean: the row is a change feed's delete
CHANGED_AT = "_changed_at"  # Datetime: the row's own effective time
SEQUENCE = "_sequence"  # String: orders the rows of one member and time; the journal keeps it too


def source_field(position: int) -> str:
    """Names the field that holds a source column, by its position from 0: `s0`, `s1` and so on."""
    return f"s{position}"


def value_field(column: str) -> str:
    """Names the field that holds a table's column: `.town` for `Town`."""
    return f".{column.casefold()}"


def part_field(column: str, part: int) -> str:
    """Names the field that holds one part of a parent's business key: `0.store` for the first part of `store`."""
    return f"{part}.{column.casefold()}"


def named(fields: Iterable[str]) -> str:
    """Lists fields for a message, by their columns' names."""
    return ", ".join(f"'{field[1:]}'" for field in fields)
