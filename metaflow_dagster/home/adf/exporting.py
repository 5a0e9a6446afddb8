"""Writes a table's column mapping as a TabularTranslator."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from metaflow_dagster.home.adf.conversions import to_dotnet, to_interim, to_json_path
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.file_formats import is_json
from metaflow_dagster.metadata.source_cells import format_source
from metaflow_dagster.metadata.specs import ColumnSpec, DatasetSpec, TableSpec


@dataclass(frozen=True)
class MappingExport:
    """The result of `mfd mapping`."""

    table: str
    translator: Mapping[str, object]
    notes: tuple[str, ...] = ()  # what a translator cannot carry


def export_mapping(catalog: Catalog, table: str) -> MappingExport:
    """Builds the translator, with a note for each thing that it cannot express."""
    spec = catalog.table(table)
    notes = list(_table_notes(spec))
    mappings = [mapping for column in spec.columns if (mapping := _mapping(spec, column, notes))]
    translator: dict[str, object] = {"type": "TabularTranslator"}
    if spec.columns:  # with no `mappings`, a copy activity takes every column under its own name
        translator["mappings"] = mappings
    translator |= {"typeConversion": True, "typeConversionSettings": {"allowDataTruncation": False}}
    return MappingExport(spec.name, translator, tuple(notes))


def _table_notes(table: TableSpec) -> Iterator[str]:
    if table.where:
        yield f"The condition '{table.where}' is left out: a translator does not filter rows."
    for option, is_set in (("deletes", table.has_deletes), ("changed_at", table.changed_at)):
        if is_set:
            yield f"'{option}' is left out: a translator only maps columns."
    for rule in table.rules:
        if table.columns or rule.source or rule.type:
            yield f"The * row at {rule.place} is left out: a translator names each column, or none."


def _mapping(table: TableSpec, column: ColumnSpec, notes: list[str]) -> dict[str, object] | None:
    """Builds one column's mapping, or returns None. Whatever it leaves out is added to `notes`."""
    if reason := _why_left_out(column):
        notes.append(f"'{column.name}' is left out: {reason}.")
        return None
    first, *others = column.source[0]
    source = {"ordinal": int(first.value)} if first.kind == "position" else _field(first.value, table.dataset)
    source |= _format(column, notes)
    if (
        table.dataset
        and table.dataset.holds_files
        and re.search(rf"\{{{re.escape(first.value)}[:}}]", table.dataset.path)
    ):
        notes.append(f"'{column.name}' may come from the file's path. The copy activity needs an additional column.")
    if others:
        notes.append(f"'{column.name}' keeps only its first source, without {format_source([tuple(others)])}.")
    if traits := ", ".join(_unexported_cells(column)):
        notes.append(f"'{column.name}' is mapped without its {traits}.")
    sink = _field(column.name, table.target) | (to_interim(column.type) if column.type else {})
    return {"source": source, "sink": sink}


def _why_left_out(column: ColumnSpec) -> str | None:
    if column.key == "surrogate":
        return "it is a surrogate key, which has no source"
    if column.references:
        return f"it holds the key of {column.references}, which takes a lookup"
    if column.expression:
        return f"it is computed by {column.expression}"
    if column.source[0][0].kind == "pattern":
        return f"its source is the pattern {column.source[0][0]}"
    return None


def _field(name: str, dataset: DatasetSpec | None) -> dict[str, object]:
    """Names a column on one side of a mapping. A leading @ is doubled, since it would start an expression."""
    return {"path": to_json_path(name)} if _is_json(dataset) else {"name": "@" * name.startswith("@") + name}


def _is_json(dataset: DatasetSpec | None) -> bool:
    return dataset is not None and dataset.holds_files and is_json(dataset.path, dataset)


def _format(column: ColumnSpec, notes: list[str]) -> dict[str, object]:
    if not column.formats:
        return {}
    if column.type and column.type.kind == "time":
        notes.append(f"'{column.name}' is mapped without its format: a TimeSpan takes none of its own.")
        return {}
    if len(column.formats) > 1:
        notes.append(f"'{column.name}' keeps only its first format, without {'|'.join(column.formats[1:])}.")
    try:
        return {"type": "DateTime", "format": to_dotnet(column.formats[0])}
    except ValueError as error:
        notes.append(f"'{column.name}' is mapped without its format: {error}.")
        return {}


def _unexported_cells(column: ColumnSpec) -> list[str]:
    """Lists the column's cells that a translator has no place for."""
    traits = {
        "key=business": column.key,
        f"scd={column.scd}": column.scd != 1,
        f"from={column.from_source}": column.from_source,
        f"normalize={'|'.join(column.normalize)}": column.normalize,
        "required=true": column.required,
        "allowed values": column.allowed,
        "check": column.check,
        "optional=true": column.optional,
        "sensitive=true": column.sensitive,
        f"renamed_from={column.renamed_from}": column.renamed_from,
        "description": column.description,
    }
    return [name for name, has in traits.items() if has]
