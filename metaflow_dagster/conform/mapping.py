"""Binds a table's columns to one delivery's."""

import re
from collections import abc
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import polars as pl

from metaflow_dagster.conform.brought import Bringer
from metaflow_dagster.conform.declared import Binder, names_used
from metaflow_dagster.conform.faults import Faults
from metaflow_dagster.conform.feeds import BoundColumn, Feed
from metaflow_dagster.conform.inference import sound_chunks
from metaflow_dagster.conform.likeness import bare
from metaflow_dagster.conform.rows import Conformed, Conformer
from metaflow_dagster.conform.rules import ColumnRules
from metaflow_dagster.conform.sources import Sources, listed
from metaflow_dagster.errors import Held, command
from metaflow_dagster.frames.names import CHANGED_AT, PROBLEM, RECORD, SEQUENCE, UNPARSED, source_field, value_field
from metaflow_dagster.frames.reading import Notation, Reading
from metaflow_dagster.frames.text import as_text
from metaflow_dagster.metadata.column_types import TEXT, ColumnType
from metaflow_dagster.metadata.origins import ANY
from metaflow_dagster.metadata.specs import ColumnSpec, TableSpec

__all__ = ["RAW", "Conformed", "Mapping", "bind", "source_position"]

RAW = "raw"

_SQL_NAME = re.compile(r"""'[^']*'|"([^"]+)"|`([^`]+)`|\[([^]]+)]|(\w+)""")


@dataclass(frozen=True)
class Mapping:
    _bound: tuple[BoundColumn, ...]
    _sources: Sources
    _conformer: Conformer
    unmapped: tuple[str, ...]  # source columns that nothing uses

    @property
    def columns(self) -> tuple[ColumnSpec, ...]:
        """The declared columns but the surrogate key, then those from `*` and on_drift=add, each with its type."""
        return tuple(column.spec for column in self._bound)

    @cached_property
    def absent(self) -> frozenset[str]:
        """The columns that this delivery lacks."""
        return frozenset(column.spec.name for column in self._bound if all(feed.absent for feed in column.feeds))

    @property
    def ordering(self) -> list[str]:
        """The fields that order one member's rows: CHANGED_AT and SEQUENCE, as far as the rows have them."""
        return [feed.field for feed in self._conformer.feeds if feed.field in (CHANGED_AT, SEQUENCE)]

    @property
    def feeds(self) -> tuple[Feed, ...]:
        return self._conformer.feeds

    @property
    def deletes_positions(self) -> tuple[int, ...]:
        """The source columns that the `deletes` condition reads."""
        return self._conformer.deletes.positions if self._conformer.deletes else ()

    def as_written(self, table: TableSpec) -> dict[str, Notation]:
        """Lists the fields that hold their source's text, or a value that gives it back, with how it is written."""
        typed = {spec.name.casefold() for spec in table.columns if spec.type}
        declared, found = {spec.name.casefold() for spec in table.columns}, {}
        for column in self._bound if ANY in table.keeps_text else ():
            name, feed = column.spec.name.casefold(), column.feeds[0]
            if feed.position is None or self._sources.columns[feed.position].type or column.spec.references:
                continue
            rule = next((rule for rule in table.rules if rule.takes_source_column(column.spec.name)), None)
            plain = name not in typed and column.spec.type == TEXT if name in declared else not (rule and rule.type)
            if plain and not column.spec.formats:
                how = feed.conversion
                found[value_field(name)] = Notation(how.canonical, how.decimal, how.timezone)
        return found

    def sources_of(self, column: str) -> list[str]:
        """The source columns that a column is made from."""
        feeds = (
            feed for bound in self._bound if bound.spec.name.casefold() == column.casefold() for feed in bound.feeds
        )
        return [self._sources.labels[at] for feed in feeds for at in feed.positions]

    @property
    def sensitive_sources(self) -> frozenset[str]:
        """The source columns that feed sensitive columns, named as in `raw`."""
        return frozenset(self._sources.labels[at] for at in self._conformer.faults.sensitive)

    def conform(self, chunk: pl.DataFrame) -> Conformed:
        return self._conformer.conform(chunk)

    def rules(self, table: TableSpec) -> ColumnRules:
        """Binds the columns' quality rules. Raises Held."""
        return ColumnRules(table, self._bound, self._conformer.faults)

    def masks(self, field: str) -> bool:
        """Whether a message must hide this field's values."""
        return any(self._conformer.faults.masks(feed) for feed in self._conformer.feeds if feed.field == field)

    def of_key(self) -> "Mapping":
        """The same mapping, for the business key alone."""
        feeds = tuple(feed for feed in self._conformer.feeds if feed.key)
        return replace(self, _conformer=replace(self._conformer, feeds=feeds))

    @property
    def positions(self) -> list[int]:
        """The source columns that its values are made from."""
        return sorted({at for feed in self._conformer.feeds for at in feed.positions})

    @cached_property
    def inputs(self) -> list[int]:
        """The same as `positions`, in the order of the table's columns."""
        return list(dict.fromkeys(at for feed in self._conformer.feeds for at in feed.positions))

    @property
    def filters_rows(self) -> bool:
        """Whether it applies `where` itself. A database has done so already."""
        return self._conformer.where is not None

    @property
    def stores_all_it_reads(self) -> bool:
        """Whether each source column that an expression, `where` or `deletes` reads also feeds a column directly."""
        conformer = self._conformer
        formulas = [conformer.where, conformer.deletes, *(feed.formula for feed in conformer.feeds)]
        direct = {feed.position for feed in conformer.feeds if not feed.formula}
        return all(at in direct for formula in formulas if formula for at in formula.positions)

    @property
    def recipe(self) -> list[object]:
        """How each field is made from `inputs`, and how the conditions are, in a form that is the same in every run."""
        conformer, order = self._conformer, {at: number for number, at in enumerate(self.inputs)}
        formulas = [conformer.where, conformer.deletes, *(feed.formula for feed in conformer.feeds)]
        return [
            *((f.field, f.conversion, f.normalize, [order[at] for at in f.positions]) for f in conformer.feeds),
            *(each and (each.sql, each.timezone, [order[at] for at in each.positions]) for each in formulas),
        ]

    def raw(self, chunk: pl.DataFrame) -> pl.DataFrame:
        """RECORD, and RAW: each record as a JSON object of texts by source name. Nothing is masked."""
        used = {at for feed in self._conformer.feeds for at in feed.positions}
        positions = [at for at, column in enumerate(self._sources.columns) if column.origin != "date" or at in used]
        fields = [as_text(pl.col(field), chunk[field].dtype).alias(field) for field in map(source_field, positions)]
        labels = [self._sources.labels[at] for at in positions]
        raw = pl.struct(fields).struct.rename_fields(labels).struct.json_encode() if fields else pl.lit("{}")
        if PROBLEM in chunk:
            raw = pl.when(pl.col(PROBLEM).is_null()).then(raw).otherwise(pl.struct(UNPARSED).struct.json_encode())
        return chunk.with_columns(raw.alias(RAW)).select(RECORD, RAW)


def bind(
    table: TableSpec,
    reading: Reading,
    stored: abc.Mapping[str, ColumnType],
    key_parts: abc.Mapping[str, Sequence[ColumnSpec]],
    audit: Collection[str],
    accepted: Collection[str] = (),
    sensitive: Collection[int] = (),
    stores_nul: bool = True,
) -> Mapping:
    """Raises Held. `stored` has the table's present columns but the audit ones; `accepted`, the guards lifted.

    `sensitive` are the positions of source columns to mask, beside those that feed a column marked so. Unless the
    destination `stores_nul`, text with a NUL character makes a bad row.
    """
    sources = Sources(reading, names_used(table))
    binder = Binder(table, reading, sources, {name.casefold(): kind for name, kind in stored.items()})
    declared = _declared(binder, key_parts)
    mapped = set(binder.used)
    where = None if _source_filters(table) else binder.condition(table.where, "the `where` condition")
    deletes = binder.condition(table.deletes_where, "the `deletes` condition")
    ordering = binder.changed_at(declared), binder.sequence(declared)
    consulted = _consulted(binder)
    binder.check()
    spare = _with_name_or_values(reading, [at for at in range(len(sources.columns)) if at not in mapped])
    columns = (*declared, *Bringer(table, reading, sources, stored, audit).bring(spare, consulted))
    feeds = (*(feed for column in columns for feed in column.feeds), *filter(None, ordering))
    unused = set(spare) - consulted - {feed.position for feed in feeds}
    faults = Faults(sources.labels, {*sensitive, *(at for feed in feeds if feed.sensitive for at in feed.positions)})
    conformer = Conformer(
        feeds, where, deletes, table.deletes_where is not None, bool(sources.data), faults, stores_nul
    )
    return Mapping(columns, sources, conformer, _unmapped(table, sources, unused, accepted))


def source_position(reading: Reading, name: str) -> int:
    """Raises Held."""
    return Sources(reading).named(name, "tables.csv")


def _declared(binder: Binder, key_parts: abc.Mapping[str, Sequence[ColumnSpec]]) -> list[BoundColumn]:
    specs = (spec for spec in binder.table.columns if spec.key != "surrogate")
    return [binder.reference(spec, key_parts[spec.name]) if spec.references else binder.column(spec) for spec in specs]


def _source_filters(table: TableSpec) -> bool:
    return table.dataset is not None and table.dataset.connection.kind == "database"


def _consulted(binder: Binder) -> set[int]:
    """All the source columns in use. A database's `where` is in its own dialect, so only its words are known."""
    table, sources = binder.table, binder.sources
    if table.watermark:
        binder.setting(table.watermark, "`watermark`")
    if not (table.where and _source_filters(table)):
        return binder.used
    words = {bare("".join(spellings)) for spellings in _SQL_NAME.findall(table.where)} - {""}
    return binder.used | {at for at in sources.data if bare(sources.columns[at].name) in words}


def _with_name_or_values(reading: Reading, positions: list[int]) -> list[int]:
    """A column with neither is what a trailing separator leaves."""
    empty = {at for at in positions if not reading.columns[at].name}
    chunks = sound_chunks(reading)
    while empty and (chunk := next(chunks, None)) is not None:
        empty = {at for at in empty if chunk[source_field(at)].null_count() == len(chunk)}
    return [at for at in positions if at not in empty]


def _unmapped(table: TableSpec, sources: Sources, unused: set[int], accepted: Collection[str]) -> tuple[str, ...]:
    names = tuple(sources.labels[at] for at in sources.data if at in unused)
    if names and table.on_drift == "fail" and "drift" not in accepted:
        raise Held(
            f"{sources.place}: nothing maps {listed(names)}, and on_drift is 'fail'. "
            f"Map it in columns.csv, or load without it by `{command('accept', table.name)}`.",
            guard="drift",
        )
    return names
