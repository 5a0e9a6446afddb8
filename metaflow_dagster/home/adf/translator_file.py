"""Finds the translator in a JSON file, and gives its mappings in one form whichever way they are written."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from metaflow_dagster.errors import UsageError

Json = dict[str, Any]
MAPPING_KEYS = ("mappings", "columnMappings", "schemaMapping")


def read_translator(file: Path) -> Json:
    """The file may hold the translator, its list of mappings, or an activity or a pipeline with one translator."""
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
    """Each mapping as (source, sink)."""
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
    if isinstance(value, dict) and (value.get("type") == "TabularTranslator" or value.keys() & MAPPING_KEYS):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _translators(item)


def _pairs(key: str, value: object) -> list[tuple[Json, Json]]:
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
