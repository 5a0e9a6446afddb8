"""Drafts tables from what a database declares: its columns, primary keys and foreign keys."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing

from metaflow_dagster.datasets.databases import Databases, SourceTable
from metaflow_dagster.frames.reading import SourceColumn
from metaflow_dagster.home.discovery.draft import Draft, DraftColumn, DraftReference, DraftTable
from metaflow_dagster.home.discovery.naming import (
    is_change_time,
    is_sensitive,
)
from metaflow_dagster.metadata.column_types import TIMESTAMP
from metaflow_dagster.metadata.placeholders import escape_braces, fill_known
from metaflow_dagster.metadata.specs import ConnectionSpec, TableSpec


def draft_database(connection: ConnectionSpec, existing: Sequence[TableSpec]) -> Draft:
    """Drafts a table for each of the database's tables that no `existing` one loads."""
    with closing(Databases()) as databases:
        sources = {_place(table.schema, table.name): table for table in databases.describe(connection)}
    loaded = {
        fill_known(table.dataset.path, table.parameters).casefold(): table
        for table in (own for spec in existing for own in spec.by_source)
        if table.dataset and table.dataset.connection.name == connection.name
    }
    draft = Draft()
    for place, source in sources.items():
        if table := loaded.get(place.casefold()):
            draft.known |= {place: table.name} if _can_be_parent(table, source) else {}
        elif source.name != source.name.strip():
            draft.notes.append(f"Left out: '{place}' starts or ends with a space. Read it through a .sql query.")
        else:
            draft.tables.append(_table(connection, source))
    _add_references(draft, sources)
    if left := sum(place.casefold() in loaded for place in sources):
        draft.notes.append(f"The seeds already load {left} of the source's tables. Their rows were left as they are.")
    return draft


def _place(schema: str, name: str) -> str:
    return f"{schema}.{name}"


def _key(source: SourceTable) -> tuple[int, ...]:
    return tuple(n for n, column in enumerate(source.columns) if column.name in source.primary_key)


def _can_be_parent(table: TableSpec, source: SourceTable) -> bool:
    """Whether new tables can reference an existing one: it has a surrogate key, no versions, and the source's key."""
    key = [source.columns[n].name.casefold() for n in _key(source)]
    sources = [str(column.source[0][0]).casefold() if column.source else "" for column in table.business_key]
    return table.load == "merge" and table.surrogate_key is not None and not table.versioned and sources == key


def _table(connection: ConnectionSpec, source: SourceTable) -> DraftTable:
    """Drafts a table: a `merge` with deletes if it has a primary key, or else a `replace`."""
    by_parameter = "|" not in source.name  # which would end the parameter's value
    return DraftTable(
        place=_place(source.schema, source.name),
        name=source.name,
        dataset=f"{connection.name}_{source.schema}",
        path=f"{escape_braces(source.schema)}.{'{table}' if by_parameter else escape_braces(source.name)}",
        columns=tuple(_column(source, column) for column in source.columns),
        key=_key(source),
        load="merge" if source.primary_key else "replace",
        parameters={"table": source.name} if by_parameter else {},
        deletes_missing=bool(source.primary_key),
        watermark=_watermark(source),
    )


def _watermark(source: SourceTable) -> str:
    """Finds the one timestamp that is never NULL, and is named as the time of a row's last change."""
    times = [column.name for column in source.columns if column.type == TIMESTAMP and column.name in source.not_null]
    found = [name for name in times if is_change_time(name)]
    return found[0] if len(found) == 1 and source.primary_key else ""


def column_notes(tables: Sequence[DraftTable]) -> Iterator[str]:
    """Says what was guessed from the names of columns."""
    if marks := [f"{table.name}.{table.watermark}" for table in tables if table.watermark]:
        yield (
            f"Only changed rows are read, by these watermarks: {', '.join(marks)}. If anything updates rows without "
            "setting that column, empty its `watermark` in tables.csv."
        )
    if marked := [f"{table.name}.{column.header}" for table in tables for column in table.columns if column.sensitive]:
        yield f"Marked sensitive for their names: {', '.join(marked)}. Mark any others in columns.csv."


def _column(source: SourceTable, column: SourceColumn) -> DraftColumn:
    """Drafts a column. A text key is normalized as far as the source's own foreign keys ignore differences in it."""
    kind = column.type.kind if column.type else None
    is_text_key = column.name in source.primary_key and kind == "text"
    in_a_key = column.name in source.primary_key or any(column.name in key.columns for key in source.foreign_keys)
    return DraftColumn(
        column.name,
        column.type,
        normalize=source.normalize.get(column.name, ()) if is_text_key else (),
        required=column.name in source.not_null and column.name not in source.primary_key,
        sensitive=is_sensitive(column.name) and (kind == "text" if in_a_key else kind != "boolean"),
    )


def _add_references(draft: Draft, sources: Mapping[str, SourceTable]) -> None:
    """Turns foreign keys into references. Names are compared without case, since SQLite keeps them as typed."""
    places = {place.casefold(): place for place in (*draft.known, *(table.place for table in draft.tables))}
    for table in draft.tables:
        positions = {column.header.casefold(): n for n, column in enumerate(table.columns)}
        for foreign in sources[table.place].foreign_keys:
            parent = places.get(_place(foreign.parent_schema, foreign.parent).casefold(), "")
            key = [sources[parent].columns[n].name.casefold() for n in _key(sources[parent])] if parent else []
            pairs = dict(zip(map(str.casefold, foreign.parent_columns), foreign.columns, strict=False))
            if key and pairs.keys() == set(key):
                table.references.append(
                    DraftReference(tuple(positions[pairs[part].casefold()] for part in key), parent)
                )
            else:
                draft.notes.append(
                    f"{table.place}: no reference was drafted for {', '.join(foreign.columns)}, which does not point "
                    f"at the business key of a drafted table ({foreign.parent})."
                )
