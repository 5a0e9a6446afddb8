"""The entry point of this package: `bind` maps a delivery's columns to a table's, and gives a `Mapping`."""

import re
from collections import abc
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import polars as pl

from metaflow_dagster.conform.bad_rows import Reasons
from metaflow_dagster.conform.binding import AutoMapper, BoundColumn, BoundField, DeclaredColumnBinder, names_used
from metaflow_dagster.conform.column_names import bare_name, listed
from metaflow_dagster.conform.inference import well_formed_chunks
from metaflow_dagster.conform.rows import Conformed, Conformer
from metaflow_dagster.conform.rules import ColumnRules
from metaflow_dagster.conform.source_columns import SourceColumns
from metaflow_dagster.errors import Held, command
from metaflow_dagster.frames.names import CHANGED_AT, PROBLEM, RECORD, SEQUENCE, UNPARSED, source_field, value_field
from metaflow_dagster.frames.reading import Notation, Reading
from metaflow_dagster.frames.text import as_text
from metaflow_dagster.metadata.column_types import TEXT, ColumnType
from metaflow_dagster.metadata.origins import ANY
from metaflow_dagster.metadata.specs import ColumnSpec, TableSpec

RAW = "raw"

_SQL_NAME = re.compile(r"""'[^']*'|"([^"]+)"|`([^`]+)`|\[([^]]+)]|(\w+)""")


@dataclass(frozen=True)
class Mapping:
    """How one delivery's columns fill a table's. It conforms the chunks, and answers questions about the mapping."""

    _bound: tuple[BoundColumn, ...]
    _sources: SourceColumns
    _conformer: Conformer
    unmapped: tuple[str, ...]  # source columns that nothing uses

    @property
    def columns(self) -> tuple[ColumnSpec, ...]:
        """The declared columns but the surrogate key, then those from `*` and on_drift=add, each with its type."""
        return tuple(column.spec for column in self._bound)

    @cached_property
    def absent(self) -> frozenset[str]:
        """The columns that this delivery lacks."""
        return frozenset(column.spec.name for column in self._bound if all(field.absent for field in column.fields))

    @property
    def ordering(self) -> list[str]:
        """The fields that order one member's rows: CHANGED_AT and SEQUENCE, as far as the rows have them."""
        return [field.name for field in self._conformer.fields if field.name in (CHANGED_AT, SEQUENCE)]

    @property
    def fields(self) -> tuple[BoundField, ...]:
        """Every field of the conformed rows."""
        return self._conformer.fields

    @property
    def deletes_positions(self) -> tuple[int, ...]:
        """The source columns that the `deletes` condition reads."""
        return self._conformer.deletes.positions if self._conformer.deletes else ()

    def as_written(self, table: TableSpec) -> dict[str, Notation]:
        """Lists the fields that hold their source's text, or a value that gives it back, with how it is written."""
        typed = {spec.name.casefold() for spec in table.columns if spec.type}
        declared, found = {spec.name.casefold() for spec in table.columns}, {}
        for column in self._bound if ANY in table.keeps_text else ():
            name, field = column.spec.name.casefold(), column.fields[0]
            if field.position is None or self._sources.columns[field.position].type or column.spec.references:
                continue
            rule = next((rule for rule in table.rules if rule.takes_source_column(column.spec.name)), None)
            plain = name not in typed and column.spec.type == TEXT if name in declared else not (rule and rule.type)
            if plain and not column.spec.formats:
                how = field.conversion
                found[value_field(name)] = Notation(how.canonical, how.decimal, how.timezone)
        return found

    def sources_of(self, column: str) -> list[str]:
        """Names the source columns that a column is made from."""
        fields = (
            field for bound in self._bound if bound.spec.name.casefold() == column.casefold() for field in bound.fields
        )
        return [self._sources.labels[at] for field in fields for at in field.positions]

    @property
    def sensitive_sources(self) -> frozenset[str]:
        """The source columns that feed sensitive columns, named as in `raw`."""
        return frozenset(self._sources.labels[at] for at in self._conformer.reasons.sensitive)

    def conform(self, chunk: pl.DataFrame) -> Conformed:
        """Filters and converts one chunk, and sets its bad rows apart."""
        return self._conformer.conform(chunk)

    def rules(self, table: TableSpec) -> ColumnRules:
        """Binds the columns' quality rules. Raises Held."""
        return ColumnRules(table, self._bound, self._conformer.reasons)

    def masks(self, name: str) -> bool:
        """Tells whether a message must hide the values of the field with this name."""
        return any(self._conformer.reasons.masks(field) for field in self._conformer.fields if field.name == name)

    def of_key(self) -> "Mapping":
        """Gives the same mapping for the business key alone."""
        fields = tuple(field for field in self._conformer.fields if field.key)
        return replace(self, _conformer=replace(self._conformer, fields=fields))

    @property
    def positions(self) -> list[int]:
        """The source columns that the fields are made from, in the source's order."""
        return sorted(self.inputs)

    @cached_property
    def inputs(self) -> list[int]:
        """The same as `positions`, in the order of the table's columns."""
        return list(dict.fromkeys(at for field in self._conformer.fields for at in field.positions))

    @property
    def filters_rows(self) -> bool:
        """Whether it applies `where` itself. A database has done so already."""
        return self._conformer.where is not None

    @property
    def stores_all_it_reads(self) -> bool:
        """Whether each source column that an expression, `where` or `deletes` reads also feeds a column directly."""
        conformer = self._conformer
        expressions = [conformer.where, conformer.deletes, *(field.expression for field in conformer.fields)]
        direct = {field.position for field in conformer.fields if not field.expression}
        return all(at in direct for expression in expressions if expression for at in expression.positions)

    @property
    def recipe(self) -> list[object]:
        """How each field and condition is made from `inputs`, in a stable form for the fingerprints' salt."""
        conformer, order = self._conformer, {at: number for number, at in enumerate(self.inputs)}
        expressions = [conformer.where, conformer.deletes, *(field.expression for field in conformer.fields)]
        return [
            *((f.name, f.conversion, f.normalize, [order[at] for at in f.positions]) for f in conformer.fields),
            *(each and (each.sql, each.timezone, [order[at] for at in each.positions]) for each in expressions),
        ]

    def raw(self, chunk: pl.DataFrame) -> pl.DataFrame:
        """Gives RECORD and RAW, which is each record as a JSON object of texts by source name. Nothing is masked."""
        used = set(self.inputs)
        positions = [at for at, column in enumerate(self._sources.columns) if column.origin != "date" or at in used]
        fields = [as_text(pl.col(name), chunk[name].dtype).alias(name) for name in map(source_field, positions)]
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
    """Maps a reading's columns to a table's, or raises Held.

    `stored` has the types of the table's present columns, except the `audit` ones. `key_parts` has the parent's
    business key for each reference. `accepted` names the guards that the user has lifted.

    `sensitive` are the positions of source columns to mask, beside those that fill a column marked so. Unless the
    destination `stores_nul`, text with a NUL character makes a bad row.
    """
    sources = SourceColumns(reading, names_used(table))
    binder = DeclaredColumnBinder(table, reading, sources, {name.casefold(): kind for name, kind in stored.items()})
    declared = _bind_declared(binder, key_parts)
    mapped = set(binder.used)
    where = None if _source_filters(table) else binder.condition(table.where, "the `where` condition")
    deletes = binder.condition(table.deletes_where, "the `deletes` condition")
    ordering = binder.changed_at(declared), binder.sequence(declared)
    consulted = _consulted(binder)
    binder.hold_if_missing()
    spare = _with_name_or_values(reading, [at for at in range(len(sources.columns)) if at not in mapped])
    columns = (*declared, *AutoMapper(table, reading, sources, stored, audit).map_columns(spare, consulted))
    fields = (*(field for column in columns for field in column.fields), *filter(None, ordering))
    unused = set(spare) - consulted - {field.position for field in fields}
    reasons = Reasons(
        sources.labels, {*sensitive, *(at for field in fields if field.sensitive for at in field.positions)}
    )
    conformer = Conformer(
        fields, where, deletes, table.deletes_where is not None, bool(sources.data), reasons, stores_nul
    )
    return Mapping(columns, sources, conformer, _unmapped(table, sources, unused, accepted))


def source_position(reading: Reading, name: str) -> int:
    """Finds the source column that a cell of tables.csv names, or raises Held."""
    return SourceColumns(reading).named(name, "tables.csv")


def _bind_declared(
    binder: DeclaredColumnBinder, key_parts: abc.Mapping[str, Sequence[ColumnSpec]]
) -> list[BoundColumn]:
    specs = (spec for spec in binder.table.columns if spec.key != "surrogate")
    return [binder.reference(spec, key_parts[spec.name]) if spec.references else binder.column(spec) for spec in specs]


def _source_filters(table: TableSpec) -> bool:
    """Tells whether the source applies `where` itself, as a database does."""
    return table.dataset is not None and table.dataset.connection.kind == "database"


def _consulted(binder: DeclaredColumnBinder) -> set[int]:
    """Gives every source column in use. A database's `where` is in its own dialect, so only its words are known."""
    table, sources = binder.table, binder.sources
    if table.watermark:
        binder.find_setting(table.watermark, "`watermark`")
    if not (table.where and _source_filters(table)):
        return binder.used
    words = {bare_name("".join(spellings)) for spellings in _SQL_NAME.findall(table.where)} - {""}
    return binder.used | {at for at in sources.data if bare_name(sources.columns[at].name) in words}


def _with_name_or_values(reading: Reading, positions: list[int]) -> list[int]:
    """Leaves out the columns with neither a name nor a value, such as the one after a trailing separator."""
    empty = {at for at in positions if not reading.columns[at].name}
    chunks = well_formed_chunks(reading)
    while empty and (chunk := next(chunks, None)) is not None:
        empty = {at for at in empty if chunk[source_field(at)].null_count() == len(chunk)}
    return [at for at in positions if at not in empty]


def _unmapped(table: TableSpec, sources: SourceColumns, unused: set[int], accepted: Collection[str]) -> tuple[str, ...]:
    """Names the source columns that nothing uses. Under on_drift=fail, they hold the delivery."""
    names = tuple(sources.labels[at] for at in sources.data if at in unused)
    if names and table.on_drift == "fail" and "drift" not in accepted:
        raise Held(
            f"{sources.place}: nothing maps {listed(names)}, and on_drift is 'fail'. "
            f"Map it in columns.csv, or load without it by `{command('accept', table.name)}`.",
            guard="drift",
        )
    return names
