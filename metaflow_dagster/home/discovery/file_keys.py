"""Guesses keys and references in files. Both the name and every value must agree, since a wrong key loses rows."""

from collections.abc import Iterator, Mapping, Sequence

import polars as pl

from metaflow_dagster.conform.column_names import bare_name
from metaflow_dagster.frames.names import source_field
from metaflow_dagster.home.discovery.draft import DraftColumn, DraftReference, DraftTable
from metaflow_dagster.home.discovery.naming import words

FILE = "file"  # the column that says which file each row came from

_GENERIC_KEY_WORDS = frozenset(["id", "key", "code", "no", "nr", "num", "number", "ref", "uuid", "guid"])
_KEY_WORDS = _GENERIC_KEY_WORDS | {"sku", "isbn", "ean", "iban", "symbol", "line", "day", "date"}
_KEY_KINDS = ("text", "int", "bigint", "uuid", "date")
_MAX_KEY_COLUMNS = 3
_MIN_SHARE_IN_PARENT = 0.9  # of a column's distinct values, in the parent


def may_be_key(column: DraftColumn) -> bool:
    """Whether the column's name ends like a key's, and its type suits one."""
    last = next(reversed(words(column.header)), "")
    return last in _KEY_WORDS and column.type is not None and column.type.kind in _KEY_KINDS


def needs_values(column: DraftColumn, tables: Sequence[str]) -> bool:
    """Whether the column's values must be read, to judge a key or a reference."""
    comparable = column.type is not None and column.type.kind in _KEY_KINDS
    return may_be_key(column) or (comparable and any(names_table(column.header, table) for table in tables))


def names_table(header: str, table: str) -> bool:
    """Whether a column is named after a table, as `region`, `region_id` and `home_region_code` are after `regions`."""
    parts = words(header)
    parts = parts[:-1] if parts and parts[-1] in _GENERIC_KEY_WORDS else parts
    endings = ("".join(parts[n:]) for n in range(len(parts)))
    return any(bare_name(table) in (word, f"{word}s", f"{word}es", f"{word[:-1]}ies") for word in endings)


def find_key(name: str, columns: Sequence[DraftColumn], values: pl.DataFrame, scope: Sequence[int]) -> tuple[int, ...]:
    """Guesses the business key: the first candidate that is never empty and never repeats within a file.

    `scope` are the columns that come from the path. One joins the key if the same key occurs under several of its
    values.
    """
    for key in _candidates(name, columns) if values.height else ():
        fields = list(map(source_field, key))
        if not values.select(fields).null_count().sum_horizontal().item() and is_unique(values, [FILE, *fields]):
            return (*key, *(n for n in scope if values.n_unique([*fields, source_field(n)]) > values.n_unique(fields)))
    return ()


def is_unique(values: pl.DataFrame, fields: Sequence[str]) -> bool:
    return values.n_unique(fields) == values.height


def _candidates(name: str, columns: Sequence[DraftColumn]) -> Iterator[tuple[int, ...]]:
    """Yields possible keys, likeliest first: `id` or the table's own id, and then the leading key-like columns."""
    usable = [n for n, column in enumerate(columns) if may_be_key(column) and not column.optional]
    usable = [n for n in usable if sum(c.header.casefold() == columns[n].header.casefold() for c in columns) == 1]
    for n in usable:
        parts = words(columns[n].header)
        if parts == ["id"] or (
            parts[-1] in _GENERIC_KEY_WORDS and len(parts) > 1 and names_table("".join(parts[:-1]), name)
        ):
            yield (n,)
    for length in range(1, _MAX_KEY_COLUMNS + 1):
        if usable[:length] == list(range(length)):
            yield tuple(range(length))


def find_references(
    child: DraftTable, tables: Sequence[DraftTable], values: Mapping[str, pl.DataFrame]
) -> Iterator[DraftReference]:
    """Guesses the table's references: columns named after one parent, whose values are mostly among its keys.

    `values` has each table's distinct values as text, by place.
    """
    parents = [table for table in tables if len(table.key) == 1]
    for n, column in enumerate(child.columns):
        if child.key == (n,) or source_field(n) not in values[child.place]:
            continue
        named = (parent for parent in parents if _points_at(column, parent))
        own = values[child.place][source_field(n)].drop_nulls().unique()
        found = [p for p in named if _mostly_in(own, values[p.place][source_field(p.key[0])])]
        if len(found) == 1:
            yield DraftReference((n,), found[0].place)


def _points_at(column: DraftColumn, parent: DraftTable) -> bool:
    """Whether the column's name and type suit a reference to this parent."""
    key = parent.columns[parent.key[0]]
    same_name = bare_name(column.header) == bare_name(key.header) and bare_name(key.header) not in _GENERIC_KEY_WORDS
    fits = key.type is not None and column.type is not None and key.type.holds(column.type)
    return fits and (same_name or names_table(column.header, parent.name))


def _mostly_in(own: pl.Series, keys: pl.Series) -> bool:
    return len(own) > 0 and own.is_in(keys.implode()).sum() >= _MIN_SHARE_IN_PARENT * len(own)
