"""Finds erased members in a delivery by their key as it was read when they were erased.

The seeds may since have given the key another type or expression, or the table another key. `007`, erased as the
integer 7, must stay blank when the table is rebuilt with text codes.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import polars as pl

from metaflow_dagster.conform.conversion import Conversion
from metaflow_dagster.conform.converter import convert
from metaflow_dagster.conform.mapping import Mapping, bind
from metaflow_dagster.conform.normalizing import normalize
from metaflow_dagster.errors import Held
from metaflow_dagster.frames.names import RECORD, value_field
from metaflow_dagster.frames.reading import Reading
from metaflow_dagster.ledger.records import Erasure, Load
from metaflow_dagster.metadata.column_types import TEXT, parse_type
from metaflow_dagster.metadata.specs import ColumnSpec, Selector, TableSpec
from metaflow_dagster.tables.definition import Json, stored_alternatives, stored_column
from metaflow_dagster.tables.erasures import Member, is_member, key_texts
from metaflow_dagster.tables.table import Table
from metaflow_dagster.tables.transaction import LoadTransaction


@dataclass(frozen=True)
class FormerKey:
    """A key as earlier seeds read it, the members that were erased by it, and today's fields to blank for them."""

    mapping: Mapping
    members: Sequence[Member]
    blank: Sequence[str]

    def records(self, chunk: pl.DataFrame) -> pl.Series:
        rows = self.mapping.conform(chunk).rows
        key = [value_field(column.name) for column in self.mapping.columns]
        return rows[RECORD].filter(is_member(rows, key, self.members))


def former_keys(
    txn: LoadTransaction, table: Table, source: str, reading: Reading, erasures: Iterable[tuple[Load, Erasure]]
) -> Iterator[FormerKey]:
    """Binds to the delivery each key that was read in another way than today. `erasures` have today's fields."""
    spec = table.spec.for_source(source)
    groups = dict[tuple[str, tuple[str, ...]], tuple[list[ColumnSpec], list[Member], bool]]()
    today = _columns(txn.definitions.of(spec.name).settings or {}, source) or {}
    for load, erasure in erasures:
        if erasure.blank and (key := _key_if_changed(load, erasure, table, source, today)):
            if table.layout.key and list(erasure.key) == txn.members(spec.name).key:
                key = _normalized(*key, txn.key_parts(spec.name))
            is_gone = not set(erasure.key) <= set(table.columns)
            groups.setdefault((repr(key[0]), tuple(erasure.blank)), (key[0], [], is_gone))[1].extend(key[1])
    for (_, blank), (columns, members, is_gone) in groups.items():
        plain = TableSpec(spec.name, spec.dataset, spec.source_table, load="append", columns=tuple(columns))
        try:
            yield FormerKey(bind(plain, reading, {}, {}, ()), members, blank)
        except Held:
            if is_gone and not txn.catalog.sources(spec.name):  # a source table has its own erasures
                raise Held(
                    f"{reading.place} lacks the key by which members of {spec.name} were erased, so their values "
                    "would come back. Keep that key's columns in the source; or load into a new table, and erase there."
                ) from None


def _key_if_changed(
    load: Load, erasure: Erasure, table: Table, source: str, today: Json
) -> tuple[list[ColumnSpec], list[Member]] | None:
    """Gives the key's columns and the members, unless today's fields are sure to find them.

    A reference is never sure to, since its parent may get other keys. It is read as its parts, as they were typed.
    """
    then, types = (load.erased or {})["key"], (load.layout or {})["types"]
    now = [today.get(field) for field in erasure.key]
    declared = _columns(load.definition, source) if load.definition else None
    settings = now if declared is None else [declared.get(field) for field in then]
    retyped = [types.get(field) for field in then] != [table.layout.types.get(field) for field in erasure.key]
    referring = any("parts" in (each or ()) for each in settings)
    if not (settings != now or retyped or referring):
        return None
    parts = (part for field, each in zip(then, settings, strict=True) for part in _parts(field, each, types[field]))
    columns = [replace(part, name=f"key {number}", optional=False) for number, part in enumerate(parts)]
    if not referring:
        return columns, list(erasure.members)
    typed = erasure.spellings[0]
    is_own_key = set(then) == set((load.layout or {})["key"]) and len(typed) == len(columns)
    return (columns, [_converted(typed, columns)]) if is_own_key else None


def _columns(settings: Json, source: str) -> Json | None:
    """Gives a definition's columns, with the key as this source feeds it. None if the table had no such source."""
    if source and source not in settings.get("later", ()):
        return None
    return {**settings["columns"], **(settings["later"][source]["columns"] if source else {})}


def _normalized(
    columns: list[ColumnSpec], members: list[Member], today: Sequence[ColumnSpec]
) -> tuple[list[ColumnSpec], list[Member]]:
    """Adds today's `normalize` to a former key, since every spelling of an erased member is now that member."""
    if len(columns) != len(today) or not any(part.normalize for part in today):
        return columns, members
    steps = [
        part.normalize if column.type and column.type.kind == "text" else ()
        for column, part in zip(columns, today, strict=True)
    ]
    texts = (pl.Series(values, dtype=pl.String) for values in zip(*members, strict=True))
    members = list(zip(*map(normalize, texts, steps), strict=True))
    return [replace(c, normalize=(*c.normalize, *more)) for c, more in zip(columns, steps, strict=True)], members


def _parts(field: str, settings: Json | None, kind: str) -> Iterator[ColumnSpec]:
    """`settings` are None for a column that `*` brought."""
    column = stored_column(field, settings) if settings else ColumnSpec(field, source=((Selector("name", field[1:]),),))
    if not (settings and "parts" in settings):
        yield replace(column, type=parse_type(kind))
        return
    for part in settings["parts"].values():
        source = (stored_alternatives(part["source"]),) if part["source"] else ()
        part_type = parse_type(part.get("type") or part.get("stored_type") or "text")
        yield replace(column, type=part_type, source=source, formats=column.formats or tuple(part.get("formats", ())))


def _converted(typed: Member, columns: Sequence[ColumnSpec]) -> Member:
    values = [
        convert(pl.Series([(text or "").strip() or None], dtype=pl.String), Conversion(column.type or TEXT)).values
        for text, column in zip(typed, columns, strict=True)
    ]
    return key_texts(pl.DataFrame({column.name: each for column, each in zip(columns, values, strict=True)})).row(0)
