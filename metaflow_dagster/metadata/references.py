"""Validates each reference against its parent table, and fills in its default type and source from the parent."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from metaflow_dagster.errors import suggestion
from metaflow_dagster.metadata.column_types import BIGINT, TEXT, ColumnType
from metaflow_dagster.metadata.problems import Problems, table_hint
from metaflow_dagster.metadata.source_cells import by_name
from metaflow_dagster.metadata.specs import ColumnSpec, TableSpec

_INTEGERS = ("int", "bigint")
Tables = Mapping[str, TableSpec]  # by lower-case name


def key_parts(table: TableSpec, tables: Tables, path: tuple[str, ...] = ()) -> tuple[ColumnSpec, ...]:
    """Returns the business key, with each reference in it replaced by its parent's key. A cycle is a ValueError."""
    if table.name in path:
        cycle = " -> ".join((*path[path.index(table.name) :], table.name))
        raise ValueError(f"business keys refer to each other: {cycle}. Take one of these references out of its key.")
    parts: list[ColumnSpec] = []
    for column in table.business_key:
        parent = tables.get((column.references or "").casefold())
        parts += key_parts(parent, tables, (*path, table.name)) if parent else [column]
    return tuple(parts)


class References:
    """Resolves the references of the catalog's tables.

    `invalid` tables have a problem of their own, so references to them are not checked. `assumed` ones belong to a
    `schema.*` row that has not found them yet, so their keys may be unknown.
    """

    def __init__(self, tables: Tables, invalid: Collection[str], assumed: Collection[str], problems: Problems) -> None:
        self._tables, self._invalid, self._assumed, self._problems = tables, invalid, assumed, problems

    def resolve(self, table: TableSpec) -> TableSpec:
        """Returns the table with its references completed. An invalid one is reported, and becomes a plain column."""
        if not table.references:
            return table

        def resolved(columns: tuple[ColumnSpec, ...]) -> tuple[ColumnSpec, ...]:
            return tuple(self._column(table, column) if column.references else column for column in columns)

        later = tuple(replace(source, key=resolved(source.key)) for source in table.later_sources)
        return replace(table, columns=resolved(table.columns), later_sources=later)

    def _column(self, table: TableSpec, column: ColumnSpec) -> ColumnSpec:
        try:
            parent = self._parent(column)
            if parent.name not in self._invalid:
                return self._resolved(table, column, parent)
        except ValueError as error:
            self._problems.add(column.place, str(error))
        return replace(column, references=None)

    def _parent(self, column: ColumnSpec) -> TableSpec:
        name = column.references or ""
        if name.casefold() not in self._tables:
            remedy = table_hint(name, (table.name for table in self._tables.values()), "Add it to tables.csv.")
            raise ValueError(f"'{column.name}' references unknown table '{name}'.{remedy}")
        parent = self._tables[name.casefold()]
        if parent.load != "merge":
            raise ValueError(f"{parent.name} is loaded by '{parent.load}' and has no members. Make it a 'merge' table.")
        return parent

    def _resolved(self, table: TableSpec, column: ColumnSpec, parent: TableSpec) -> ColumnSpec:
        parts = key_parts(parent, self._tables)
        key_type = self._key_type(parent)
        column = replace(column, references=parent.name, type=column.type or key_type)
        column = _with_default_source(column, parts)
        keyed = bool(parts) or parent.name not in self._assumed
        if keyed:
            self._problems.add_all(column.place, self._key_problems(column, parent, parts))
        self._problems.add_all(column.place, _type_problems(column, parent, key_type))
        return replace(column, type=column.type or BIGINT, as_of=_as_of(table, column, parent))

    def _key_type(self, parent: TableSpec) -> ColumnType | None:
        """Returns the type of the key that a reference to `parent` stores, if the seeds tell it."""
        key = parent.surrogate_key or next(iter(parent.business_key), None)
        if key is None or key.type:
            return key.type if key else None
        if key.references:
            grandparent = self._tables.get(key.references.casefold())
            return self._key_type(grandparent) if grandparent else None
        return TEXT if _reads_text(parent) and not key.expression else None

    def _key_problems(self, column: ColumnSpec, parent: TableSpec, parts: tuple[ColumnSpec, ...]) -> Iterator[str]:
        """Checks that the reference has one source for each key part, and that the parent's key fits one column."""
        key = parent.business_key
        if not parts:
            yield f"{parent.name} is referenced, so its business key must be known. Declare it in columns.csv."
        elif len(parts) != (len(column.source) or 1):
            yield (
                f"'{column.name}' gives {len(column.source) or 1} key part(s), and {parent.name} has {len(parts)}: "
                f"{' + '.join(part.name for part in parts)}. In 'source', join one column for each with ' + '."
            )
        if not parent.surrogate_key and len(key) > 1:
            yield f"one column cannot hold the {len(key)} key columns of {parent.name}. Give it a surrogate key."
        elif not parent.surrogate_key and key:
            grandparent = self._tables.get((key[0].references or "").casefold())
            if grandparent and grandparent.versioned and not grandparent.has_hash_key:
                yield (
                    f"the key of {parent.name} refers to the versioned {grandparent.name}, so it may change. "
                    f"Give {parent.name} a surrogate key."
                )


def _reads_text(table: TableSpec) -> bool:
    """Whether the table reads delimited files, whose untyped columns are text."""
    if not table.dataset or not table.dataset.holds_files:
        return False
    by_extension = table.dataset.path.lower().removesuffix(".gz").endswith((".csv", ".tsv", ".txt"))
    return table.dataset.format == "csv" if table.dataset.format else by_extension


def _with_default_source(column: ColumnSpec, parts: tuple[ColumnSpec, ...]) -> ColumnSpec:
    """Gives a reference with no `source` its default.

    That is its own name or, if the parent's key has several parts with distinct names, those names.
    """
    if column.source or column.expression:
        return column
    distinct = len({part.name.casefold() for part in parts}) == len(parts) > 1
    return replace(column, source=tuple(by_name(part.name) for part in (parts if distinct else [column])))


def _type_problems(column: ColumnSpec, parent: TableSpec, key_type: ColumnType | None) -> Iterator[str]:
    if column.type is None:
        yield f"the key of {parent.name} has no declared type for '{column.name}' to take. Give either one a type."
    elif key_type and not _can_hold(column.type, key_type):
        yield (
            f"'{column.name}' is {column.type}, and holds the key of {parent.name}, which is {key_type}. "
            "Empty its type."
        )
    elif (
        column.on_missing == "unknown" and not parent.surrogate_key and (key_type or column.type).kind not in _INTEGERS
    ):
        yield f"on_missing=unknown points at the key -1, and {parent.name} has no integer key. Give it a surrogate key."


def _can_hold(own: ColumnType, key_type: ColumnType) -> bool:
    return own.kind in _INTEGERS if key_type.kind in _INTEGERS else own.kind == key_type.kind and own.holds(key_type)


def _as_of(table: TableSpec, column: ColumnSpec, parent: TableSpec) -> str | None:
    """Validates `as_of`, and returns it spelt as its column is declared. It is required if the parent is versioned."""
    if parent.has_hash_key and column.as_of:
        raise ValueError(
            f"'{column.name}' holds the hash key of {parent.name}, which is the same for all versions of a member. "
            "Empty as_of, and join on the versions' intervals."
        )
    is_needed = parent.versioned and parent.surrogate_key is not None and not parent.has_hash_key
    if column.as_of is None and is_needed:
        raise ValueError(
            f"{parent.name} is versioned, so '{column.name}' must say which version it means. "
            f"Set as_of to 'current', or to a date or timestamp column of {table.name}."
        )
    return column.as_of and ("current" if column.as_of.casefold() == "current" else _time_column(table, column.as_of))


def _time_column(table: TableSpec, name: str) -> str:
    """Finds the table's date or timestamp column of this name, ignoring case. Raises ValueError if there is none."""
    plain = [column for column in table.columns if column.type and not column.references]
    times = [column.name for column in plain if column.type and column.type.kind in ("date", "timestamp")]
    for time in times:
        if time.casefold() == name.casefold():
            return time
    remedy = suggestion(name, ["current", *times]) or " Declare it in columns.csv with one of those types."
    raise ValueError(f"as_of: '{name}' is neither 'current' nor a date or timestamp column of {table.name}.{remedy}")
