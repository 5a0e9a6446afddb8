"""Compares where a table's rows come from, and how that dataset is read."""

from collections.abc import Iterator
from dataclasses import replace

from metaflow_dagster.metadata.specs import DatasetSpec, TableSpec
from metaflow_dagster.tables.changes import (
    BREAKING,
    COSMETIC,
    KEY_READ_DIFFERENTLY,
    MIGRATED,
    MIGRATED_BUT_VALUES,
    OTHER_MEMBERS,
    REBUILD,
    Change,
    edit_of,
    edit_text,
    edited_names,
    worded,
)
from metaflow_dagster.tables.definition import Json, TableDefinition

_KEY_TYPES_THAT_FOLLOW = {"decimal": ("int", "bigint", "decimal", "double"), "timezone": ("timestamp",)}


def source_changes(before: Json, after: Json, spec: TableSpec) -> Iterator[Change]:
    """Finds whether the rows come from another place, query or parameter."""
    old, new = before["source"], after["source"]
    text = f"its source was {_source_text(old)} and is now {_source_text(new)}"
    if old["kind"] == new["kind"] == "files":
        yield from _file_source_changes(old, new, text)
    elif not is_same_source(old, new):
        yield _other_source(spec, text, of_files="files" in (old["kind"], new["kind"]))
    elif old.get("query") != new.get("query"):
        yield worded(OTHER_MEMBERS, f"its query, {new['path']}, was edited")
    elif old != new:
        yield worded(COSMETIC, text)
    if old["kind"] == new["kind"] == "files" and old["parameters"] != new["parameters"]:
        moved = set(old["parameters"]) != set(new["parameters"])  # as when {table} gives way to its value
        yield worded(COSMETIC, text) if moved else _other_source(spec, text, of_files=True)


def is_same_source(old: Json, new: Json) -> bool:
    """Whether two `source` settings name the same rows, so that a watermark of one holds for the other."""
    if any(old.get(name) != new.get(name) for name in ("kind", "connection", "parameters", "tables")):
        return False
    if "query" not in old or "query" not in new:
        return str(old.get("path")).casefold() == str(new.get("path")).casefold()
    return old["query"] == new["query"] or _tables_named(old["query"]) == _tables_named(new["query"])


def _tables_named(query: str) -> set[tuple[str, str]] | None:
    from metaflow_dagster.metadata.placeholders import fill_sql, placeholder_names
    from metaflow_dagster.metadata.sql import tables_read

    filled = fill_sql(query, {name: f"_{name}" for name in placeholder_names(query)})
    for dialect in ("postgres", "tsql", "mysql", "oracle", "duckdb"):
        try:
            return {(schema.casefold(), name.casefold()) for schema, name in tables_read(filled, dialect)}
        except ValueError:
            continue
    return None


def _other_source(spec: TableSpec, text: str, of_files: bool) -> Change:
    if spec.load == "append" or spec.watermark:
        return worded(BREAKING, f"{text}, which could double or miss rows")
    return worded(REBUILD if of_files and spec.load != "merge" else OTHER_MEMBERS, text)


def _file_source_changes(old: Json, new: Json, text: str) -> Iterator[Change]:
    """Files are known by their content, so they can move, and staging can come and go, without loading twice."""
    if old["path_gives"] != new["path_gives"]:
        yield worded(REBUILD, f"{text}, which forms other deliveries")
    elif old.get("tables") != new.get("tables") and old["path"] != new["path"] and "{date}" not in new["path_gives"]:
        yield worded(REBUILD, f"{text}, and undated files cannot be followed through both at once")
    elif old.get("tables") != new.get("tables"):
        mapped = old.get("mapped_on_the_way") or new.get("mapped_on_the_way") or _scopes(new)
        yield worded(replace(MIGRATED_BUT_VALUES, other_members=True) if mapped else MIGRATED, text)
    elif (old["connection"], old["path"]) != (new["connection"], new["path"]):
        yield worded(MIGRATED, text)


def _scopes(source: Json) -> list[str]:
    return [name for name in source["path_gives"] if name != "{date}"]


def _source_text(source: Json) -> str:
    tables = ", ".join(source.get("tables", ()))
    if "path" not in source:
        return tables
    connection = "" if source["connection"] == "home" else f"{source['connection']}:"
    values = "".join(f" {name}={value}" for name, value in source["parameters"].items())
    return f"{connection}{source['path']}{values}{f' through {tables}' if tables else ''}"


def reading_changes(old: Json, new: Json, table: TableDefinition) -> Iterator[Change]:
    """Compares the options of datasets.csv, such as the delimiter."""
    key_kinds = {
        table.layout.types[field].partition("(")[0] for field in table.layout.key if field in table.layout.types
    }
    for name in edited_names(old, new):
        if table.layout.load == "merge" and key_kinds & set(_KEY_TYPES_THAT_FOLLOW.get(name, ())):
            yield worded(KEY_READ_DIFFERENTLY, f"{edit_text(name, old, new)}, so its key may be read differently")
        else:
            yield from edit_of(DatasetSpec, name, old, new, " of the dataset")
