"""Writes a TabularTranslator's mappings into columns.csv. What a translator cannot say, such as keys, stays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from metaflow_dagster.errors import MetadataError, UsageError
from metaflow_dagster.home.adf.conversions import UNSIZED_DECIMAL, to_dotnet
from metaflow_dagster.home.adf.translator import MappedColumn, mapped_columns, mappings_of, read_translator
from metaflow_dagster.home.seed_edits import Cells, edit_rows, write_atomically
from metaflow_dagster.metadata.catalog import Catalog, FoundTable, build_catalog
from metaflow_dagster.metadata.column_types import ColumnType
from metaflow_dagster.metadata.placeholders import escape_braces
from metaflow_dagster.metadata.seed_files import COLUMNS
from metaflow_dagster.metadata.seeds import read_seeds
from metaflow_dagster.metadata.source_cells import by_name, format_source
from metaflow_dagster.metadata.specs import ColumnSpec, TableSpec

_DEFAULT_DECIMAL = ColumnType("decimal", precision=38, scale=18)


@dataclass(frozen=True)
class MappingImport:
    """The result of `mfd mapping --import`."""

    table: str
    columns: tuple[str, ...]  # those that were added or changed
    notes: tuple[str, ...] = ()  # what could not be carried over, and what was replaced


def import_mapping(home_path: Path, catalog: Catalog, table: str, file: Path | str) -> MappingImport:
    """Writes the file's mappings into columns.csv. If the seeds would be invalid, nothing changes."""
    spec, translator = catalog.table(table), read_translator(Path(file))
    mappings = mappings_of(translator, Path(file))
    notes = [] if mappings else ["The translator maps every column by name, as a * row in columns.csv does."]
    mapped = mapped_columns(translator, mappings, notes)
    audit = set() if spec.target else {name.casefold() for name in catalog.settings.audit_columns.values()}
    changes = {column.name: cells for column in mapped if (cells := _cells_to_set(column, spec, audit, notes))}
    named = {column.name.casefold() for column in mapped}
    if others := [c.name for c in spec.columns if mappings and c.name.casefold() not in named]:
        notes.append(f"The translator does not map {', '.join(others)}; columns.csv keeps what it had for them.")
    _write(home_path, catalog, spec, changes)
    return MappingImport(spec.name, tuple(changes), tuple(notes))


def _declared(table: TableSpec, name: str) -> ColumnSpec | None:
    return next((column for column in table.columns if column.name.casefold() == name.casefold()), None)


def _cells_to_set(mapped: MappedColumn, table: TableSpec, audit: set[str], notes: list[str]) -> Cells | None:
    """Returns the cells to set for this column, or None if it must be left alone."""
    old = _declared(table, mapped.name)
    if mapped.name.casefold() in audit or (old and (old.key == "surrogate" or old.references)):
        notes.append(f"'{mapped.name}' is left out: it is an audit column, a surrogate key or a reference here.")
        return None
    type_ = _type(mapped, old, notes)
    cells = _source_cells(mapped, old) | _type_cells(mapped, old, type_, notes)
    if old is None:
        return {"column": escape_braces(mapped.name), **cells}
    was = {"source": format_source(old.source), "expression": old.expression, "type": old.type}
    was["format"] = "|".join(old.formats)
    notes += [f"'{old.name}' had the {name} {was[name]}, which is replaced." for name in cells if was[name]]
    return cells


def _source_cells(mapped: MappedColumn, old: ColumnSpec | None) -> dict[str, str]:
    if old and old.source and old.source[0][0] == mapped.source:
        return {}
    own_name = (mapped.source,) == by_name(old.name if old else mapped.name)
    return {"source": "" if own_name else format_source([(mapped.source,)]), "expression": ""}


def _type(mapped: MappedColumn, old: ColumnSpec | None, notes: list[str]) -> ColumnType | None:
    """Chooses the column's type.

    A translator seldom gives sizes, so a declared type stays unless the sink's differs.
    """
    declared = old.type if old else None
    given = mapped.sink_type or declared or mapped.source_type
    sized = mapped.source_type if given == UNSIZED_DECIMAL else None
    if given and declared and given.kind == declared.kind and not (given.length or given.precision):
        return declared
    if sized and sized.kind == "decimal" and sized.precision:
        return sized
    if given == UNSIZED_DECIMAL:
        notes.append(f"'{mapped.name}' is a Decimal of no given size, and becomes {_DEFAULT_DECIMAL}. Check that.")
        return _DEFAULT_DECIMAL
    return given


def _type_cells(
    mapped: MappedColumn, old: ColumnSpec | None, type_: ColumnType | None, notes: list[str]
) -> dict[str, str]:
    cells = {"type": str(type_)} if type_ and type_ != (old.type if old else None) else {}
    formats = old.formats if old else ()
    if type_ and type_.kind in ("date", "time", "timestamp"):
        return cells | (
            {"format": mapped.layout} if mapped.layout and not _is_first_format(formats, mapped.layout) else {}
        )
    if mapped.layout:
        notes.append(f"'{mapped.name}' is mapped without its format, since it is no date or time.")
    return cells | ({"format": ""} if formats else {})


def _is_first_format(formats: Sequence[str], layout: str) -> bool:
    """Whether the first format is this one, in any of its spellings."""
    try:
        return bool(formats) and to_dotnet(formats[0]) == to_dotnet(layout)
    except ValueError:
        return False


def _write(home: Path, catalog: Catalog, table: TableSpec, changes: Mapping[str, Cells]) -> None:
    """Edits columns.csv, and restores it if the result is invalid."""
    path = home / COLUMNS.place
    before = path.read_bytes() if path.exists() else None
    edit_rows(home, COLUMNS.file, *_edits(home, table, changes))
    try:
        _validate(home, catalog)
    except MetadataError as error:
        if before is None:
            path.unlink(missing_ok=True)
        else:
            write_atomically(path, before)
        raise UsageError(f"Nothing was imported, because the seeds would then have these problems:\n{error}") from None


def _edits(home: Path, table: TableSpec, changes: Mapping[str, Cells]) -> tuple[dict[int, Cells], list[Cells]]:
    """Returns the rows to change, by line, and those to add.

    A table's own row is changed in place. A glob's row applies to other tables too, so a copy overrides it.
    """
    rows = {row.place: row for row in read_seeds(home).columns.rows}
    edited: dict[int, Cells] = {}
    added: list[Cells] = []
    for name, cells in changes.items():
        old = _declared(table, name)
        row = rows.get(old.place) if old else None
        if row and row.cells["table"].casefold() == table.name.casefold():
            edited[int(row.place.rpartition(":")[2])] = cells
        else:
            inherited = {**row.cells, **row.extras} if row else {"column": escape_braces(name)}
            added.append({**inherited, "table": table.name, **cells})
    return edited, added


def _validate(home: Path, catalog: Catalog) -> None:
    """Builds the catalog again, with the tables that its wildcards stand for now."""
    seeds = read_seeds(home)
    found = {
        wildcard.name: [_as_found(table) for table in catalog.tables.values() if table.place == wildcard.place]
        for wildcard in seeds.wildcards
    }
    build_catalog(seeds, found)


def _as_found(table: TableSpec) -> FoundTable:
    return FoundTable(table.name.partition(".")[2], tuple(column.name for column in table.business_key))
