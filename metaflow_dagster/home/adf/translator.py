"""Reads a TabularTranslator from a JSON file, and turns each of its mappings into a `MappedColumn`."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from metaflow_dagster.errors import UsageError
from metaflow_dagster.home.adf.conversions import from_interim, from_json_path, to_strftime
from metaflow_dagster.metadata.column_types import ColumnType
from metaflow_dagster.metadata.specs import Selector

Json = dict[str, Any]
MAPPING_KEYS = ("mappings", "columnMappings", "schemaMapping")

_SIDE_KEYS = {"name", "ordinal", "path", "type", "physicalType", "precision", "scale"}


def read_translator(file: Path) -> Json:
    """Finds the one translator in a file.

    The file may hold the translator, its list of mappings, or an activity or a pipeline with one translator.
    """
    try:
        document = json.loads(file.read_bytes())
        found = [{"mappings": document}] if _is_mapping_list(document) else list(_translators(document))
    except OSError as error:
        raise UsageError(f"{file} cannot be read: {error.strerror}.") from None
    except json.JSONDecodeError as error:
        raise UsageError(f"{file}:{error.lineno}: this is not JSON: {error.msg}. Copy the whole object.") from None
    except (ValueError, RecursionError):
        raise UsageError(f"{file}: this is not JSON that can be read. Save the translator alone, as UTF-8.") from None
    if len(found) != 1:
        raise UsageError(
            f"{file} holds {len(found) or 'no'} TabularTranslator objects. Save the 'translator' of one copy activity "
            "in a file of its own; if it is dynamic content, save the value that it takes in a run."
        )
    return found[0]


def mappings_of(translator: Json, file: Path) -> list[tuple[Json, Json]]:
    """Lists each mapping as (source, sink), whichever of Data Factory's three notations it is written in."""
    pairs = []
    for key in MAPPING_KEYS:
        try:
            pairs += _pairs(key, translator[key]) if translator.get(key) else []
        except ValueError as error:
            raise UsageError(f"{file}: '{key}' {error}.") from None
    return pairs


def _is_mapping_list(value: object) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) and "sink" in item for item in value)


def _translators(value: object) -> Iterator[Json]:
    """Yields every translator in a JSON value, at any depth."""
    if isinstance(value, dict) and (value.get("type") == "TabularTranslator" or value.keys() & MAPPING_KEYS):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _translators(item)


def _pairs(key: str, value: object) -> list[tuple[Json, Json]]:
    """Parses the value of one of `MAPPING_KEYS`. Raises ValueError."""
    dynamic = value.get("type") == "Expression" if isinstance(value, dict) else str(value).startswith("@")
    if dynamic:
        raise ValueError("is dynamic content. Save the value that it takes in a run instead")
    if key == "mappings":
        return _listed(value)
    names = _split(value) if isinstance(value, str) else list(value.items()) if isinstance(value, dict) else []
    if not names or not all(len(pair) == 2 and isinstance(pair[1], str) for pair in names):
        raise ValueError('must pair source and sink names, as in {"Id": "code"} or "Id: code, Name: name"')
    return [(_side(source, key), _side(sink, key)) for source, sink in names]


def _listed(value: object) -> list[tuple[Json, Json]]:
    items: list[Any] = value if isinstance(value, list) else [value]
    for number, item in enumerate(items, 1):
        if not isinstance(item, dict) or not all(isinstance(item.get(side), dict) for side in ("source", "sink")):
            raise ValueError(
                f"must list objects that each have a 'source' and a 'sink' object; number {number} does not"
            )
    return [(item["source"], item["sink"]) for item in items]


def _split(text: str) -> list[tuple[str, ...]]:
    return [tuple(name.strip() for name in pair.split(":")) for pair in text.split(",") if pair.strip()]


def _side(name: str, key: str) -> Json:
    return {"path" if key == "schemaMapping" and name.startswith(("$", "[")) else "name": name}


@dataclass(frozen=True)
class MappedColumn:
    """What a translator says of one sink column. `layout` is its date format, in strftime."""

    name: str
    source: Selector
    sink_type: ColumnType | None
    source_type: ColumnType | None
    layout: str | None


def mapped_columns(translator: Json, mappings: Sequence[tuple[Json, Json]], notes: list[str]) -> list[MappedColumn]:
    """Converts the mappings. Whatever cannot be carried over is added to `notes`."""
    notes += _translator_notes(translator)
    columns: dict[str, MappedColumn] = {}
    for number, (source, sink) in enumerate(mappings, 1):
        try:
            column = _column(translator, source, sink, notes)
            if columns.setdefault(column.name.casefold(), column) is not column:
                raise ValueError("an earlier mapping has the same sink")
        except ValueError as error:
            notes.append(f"Mapping {number}, to '{sink.get('name') or sink.get('path') or '?'}', is left out: {error}.")
    for key in ("dateTimeFormat", "dateTimeOffsetFormat"):
        if _settings(translator).get(key) and not any(column.layout for column in columns.values()):
            notes.append(f"{key} is left out: no mapping turns text into a date. Set 'format' where one should.")
    return list(columns.values())


def _translator_notes(translator: Json) -> Iterator[str]:
    for key, value in translator.items():
        if key == "collectionReference" and value:
            yield f"collectionReference {value} is left out: each document gives one row, not one per element."
        elif key not in (*MAPPING_KEYS, "type", "typeConversion", "typeConversionSettings") and value:
            yield f"{key}={value} is left out: it has no counterpart."
    for key, value in _settings(translator).items():
        if key == "allowDataTruncation" and value:
            yield "allowDataTruncation is left out: a value that would be cut or rounded makes a bad row."
        elif key not in ("dateTimeFormat", "dateTimeOffsetFormat") and value:
            yield f"{key}={value} is left out: see 'decimal' in datasets.csv and 'format' in columns.csv."


def _settings(translator: Json) -> Json:
    settings = translator.get("typeConversionSettings")
    return settings if isinstance(settings, dict) else {}


def _column(translator: Json, source: Json, sink: Json, notes: list[str]) -> MappedColumn:
    name, selector = _name(sink).strip(), _selector(source, translator.get("collectionReference"))
    if name in ("", "*"):
        raise ValueError(f"'{name}' cannot be the name of a column")
    sink_type, source_type = (_type(name, side, notes) for side in (sink, source))
    for label, side, known in (("source", source, {*_SIDE_KEYS, "format"}), ("sink", sink, _SIDE_KEYS)):
        notes += [f"'{name}' is mapped without its {label}'s {key}={side[key]}." for key in side if key not in known]
    layout = _layout(name, source.get("format") or _default_format(translator, source, sink, sink_type), notes)
    return MappedColumn(name, selector, sink_type, source_type, layout)


def _name(side: Json) -> str:
    if isinstance(side.get("path"), str):
        return from_json_path(side["path"])
    name = side.get("name")
    if not name:
        raise ValueError("it needs a name or a path on both sides; only a source may go by ordinal")
    if not isinstance(name, str) or (name.startswith("@") and not name.startswith("@@")):
        raise ValueError(f"the name {name} is dynamic content")
    return name.removeprefix("@")


def _selector(source: Json, collection: object) -> Selector:
    if "ordinal" in source and not source.get("name"):
        if not str(source["ordinal"]).isdecimal() or not int(source["ordinal"]):
            raise ValueError(f"the ordinal {source['ordinal']} is no position from 1")
        return Selector("position", str(int(source["ordinal"])))
    if collection and "path" not in source:
        raise ValueError(f"'{source.get('name')}' lies in the array {collection}")
    return Selector("name", _name(source))


def _type(name: str, side: Json, notes: list[str]) -> ColumnType | None:
    try:
        return from_interim(side)
    except ValueError as error:
        notes.append(f"'{name}': {error}.")
        return None


def _default_format(translator: Json, source: Json, sink: Json, sink_type: ColumnType | None) -> object:
    """Returns the translator-wide date format, if this mapping turns text into a date or a timestamp."""
    if not sink_type or sink_type.kind not in ("date", "timestamp") or source.get("type", "String") != "String":
        return None
    zoned = str(sink.get("type")).casefold() == "datetimeoffset"
    return _settings(translator).get("dateTimeOffsetFormat" if zoned else "dateTimeFormat")


def _layout(name: str, dotnet: object, notes: list[str]) -> str | None:
    try:
        return to_strftime(str(dotnet)) if dotnet else None
    except ValueError as error:
        notes.append(f"'{name}' is mapped without its format: {error}.")
        return None
