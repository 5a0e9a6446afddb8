"""Reads a column back from a definition that the ledger stores."""

from collections.abc import Sequence
from typing import Any

from metaflow_dagster.metadata.specs import Alternatives, ColumnSpec, Selector
from metaflow_dagster.tables.definition import Json

_OF_ITS_VALUE = ("expression", "formats", "normalize", "optional", "sensitive")


def stored_column(name: str, settings: Json) -> ColumnSpec:
    """Gives a plain, untyped column that makes its value from the source as the stored one did."""
    kept: dict[str, Any] = {
        key: tuple(v) if isinstance(v, list) else v for key, v in settings.items() if key in _OF_ITS_VALUE
    }
    return ColumnSpec(name, source=tuple(map(stored_alternatives, settings.get("source") or ())), **kept)


def stored_alternatives(texts: Sequence[str]) -> Alternatives:
    return tuple(map(_selector, texts))


def _selector(text: str) -> Selector:
    if text[:1] == "#" and text[1:].isdecimal():
        return Selector("position", text[1:])
    is_pattern = len(text) > 2 and text[0] == text[-1] == "/"
    return Selector("pattern", text[1:-1]) if is_pattern else Selector("name", text)
