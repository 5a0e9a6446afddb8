"""Checks each reference against its parent, and fills in what it leaves to the parent: its type and its source."""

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
    """The business key, with each reference in it replaced by its parent's parts. A cycle is a ValueError."""
    if table.name in path:
        cycle = " -> ".join((*path[path.index(table.name) :], table.name))
        raise ValueError(f"business keys refer to each other: {cycle}. Take one of these references out of its key.")
    parts: list[ColumnSpec] = []
    for column in table.business_key:
        parent = tables.get((column.references or "").casefold())
        parts += key_parts(parent, tables, (*path, table.name)) if parent else [column]
    return tuple(parts)


class References:
    """`unsure` tables have a fault of their own. `unseen` ones come from a wildcard that has not found them."""

    def __init__(self, tables: Tables, unsure: Collection[str], unseen: Collection[str], problems: Problems) -> None:
        self._tables, self._unsure, self._unseen, self._problems = tables, unsure, unseen, problems

    def resolve(self, table: TableSpec) -> TableSpec:
        if not table.references:
            return table

        def resolved(columns: tuple[ColumnSpec, ...]) -> tuple[ColumnSpec, ...]:
            return tuple(self._column(table, column) if column.references else column for column in columns)

        later = tuple(replace(source, key=resolved(source.key)) for source in table.later_sources)
        return replace(table, columns=resolved(table.columns), later_sources=later)

    def _column(self, table: TableSpec, column: ColumnSpec) -> ColumnSpec:
        try:
            parent = self._parent(column)
            if parent.name not in self._unsure:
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
        held = self._held_type(parent)
        column = replace(column, references=parent.name, type=column.type or held)
        column = _with_source(column, parts)
        keyed = bool(parts) or parent.name not in self._unseen
        faults = (*(self._key_faults(column, parent, parts) if keyed else ()), *_type_faults(column, parent, held))
        for fault in faults:
            self._problems.add(column.place, fault)
        return replace(column, type=column.type or BIGINT, as_of=_as_of(table, column, parent))

    def _held_type(self, parent: TableSpec) -> ColumnType | None:
        """The type of the key that a reference to `parent` holds, if the metadata tells it."""
        key = parent.surrogate_key or next(iter(parent.business_key), None)
        if key is None or key.type:
            return key.type if key else None
        if key.references:
            grandparent = self._tables.get(key.references.casefold())
            return self._held_type(grandparent) if grandparent else None
        return TEXT if _reads_text(parent) and not key.expression else None

    def _key_faults(self, column: ColumnSpec, parent: TableSpec, parts: tuple[ColumnSpec, ...]) -> Iterator[str]:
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
    if not table.dataset or not table.dataset.holds_files:
        return False
    by_extension = table.dataset.path.lower().removesuffix(".gz").endswith((".csv", ".tsv", ".txt"))
    return table.dataset.format == "csv" if table.dataset.format else by_extension


def _with_source(column: ColumnSpec, parts: tuple[ColumnSpec, ...]) -> ColumnSpec:
    """With no source, a key of several parts is looked for under their names, if those differ."""
    if column.source or column.expression:
        return column
    distinct = len({part.name.casefold() for part in parts}) == len(parts) > 1
    return replace(column, source=tuple(by_name(part.name) for part in (parts if distinct else [column])))


def _type_faults(column: ColumnSpec, parent: TableSpec, held: ColumnType | None) -> Iterator[str]:
    if column.type is None:
        yield f"the key of {parent.name} has no declared type for '{column.name}' to take. Give either one a type."
    elif held and not _can_hold(column.type, held):
        yield f"'{column.name}' is {column.type}, and holds the key of {parent.name}, which is {held}. Empty its type."
    elif column.on_missing == "unknown" and not parent.surrogate_key and (held or column.type).kind not in _INTEGERS:
        yield f"on_missing=unknown points at the key -1, and {parent.name} has no integer key. Give it a surrogate key."


def _can_hold(own: ColumnType, held: ColumnType) -> bool:
    return own.kind in _INTEGERS if held.kind in _INTEGERS else own.kind == held.kind and own.holds(held)


def _as_of(table: TableSpec, column: ColumnSpec, parent: TableSpec) -> str | None:
    """Spells `as_of` as its column is declared. It counts only while the parent has versions to choose from."""
    if parent.has_hash_key and column.as_of:
        raise ValueError(
            f"'{column.name}' holds the hash key of {parent.name}, which is the same for all versions of a member. "
            "Empty as_of, and join on the versions' intervals."
        )
    matters = parent.versioned and parent.surrogate_key is not None and not parent.has_hash_key
    if column.as_of is None and matters:
        raise ValueError(
            f"{parent.name} is versioned, so '{column.name}' must say which version it means. "
            f"Set as_of to 'current', or to a date or timestamp column of {table.name}."
        )
    spelt = column.as_of and ("current" if column.as_of.casefold() == "current" else _time_column(table, column.as_of))
    return spelt


def _time_column(table: TableSpec, name: str) -> str:
    plain = [column for column in table.columns if column.type and not column.references]
    times = [column.name for column in plain if column.type and column.type.kind in ("date", "timestamp")]
    for time in times:
        if time.casefold() == name.casefold():
            return time
    remedy = suggestion(name, ["current", *times]) or " Declare it in columns.csv with one of those types."
    raise ValueError(f"as_of: '{name}' is neither 'current' nor a date or timestamp column of {table.name}.{remedy}")
