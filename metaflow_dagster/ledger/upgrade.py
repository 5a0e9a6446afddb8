"""Brings a ledger of an earlier format up to today's. It needs neither the seeds nor a source."""

from functools import cache

import polars as pl

from metaflow_dagster.frames.dtypes import dtype_of
from metaflow_dagster.frames.text import without_trailing_zeros
from metaflow_dagster.ledger.history import History
from metaflow_dagster.ledger.records import Load
from metaflow_dagster.metadata.column_types import parse_type
from metaflow_dagster.metadata.path_patterns import from_hive


def from_format_1(history: History) -> list[Load]:
    """Edits one table's records for format 2, and gives those that changed.

    Format 1 wrote the values of keys in two other text forms, in scopes and in erasures. The stored definition, which
    it lacked, is added when the table is next migrated: see `Definitions`.
    """
    edited = []
    for load in history.records:
        if (decoded := _decoded_parameters(load)) != load.parameters:
            load.parameters = decoded
            edited.append(load)
    for load in (load for load in history.records if load.layout and (load.scope or load.erased)):
        before = load.scope, load.erased
        if load.scope:
            load.scope = {field: _as_key_text(load, field, text) or "" for field, text in load.scope.items()}
        if erased := load.erased:
            members = [
                [_as_key_text(load, *part) for part in zip(erased["key"], key, strict=True)]
                for key in erased["members"]
            ]
            load.erased = {**erased, "members": members}
        edited += [load] if (load.scope, load.erased) != before else []
    return list({load.id: load for load in edited}.values())


def _decoded_parameters(load: Load) -> dict[str, str]:
    """Format 1 did not decode the value in a Hive folder. A load from staging has the file's path as its name."""
    paths = "\n".join([load.delivery, *load.files]) if load.parameters else ""
    return {name: from_hive(value) if f"={value}/" in paths else value for name, value in load.parameters.items()}


def _as_key_text(load: Load, field: str, text: str | None) -> str | None:
    kind = (load.layout or {})["types"].get(field, "text")
    return _without_zeros(text, kind) if kind.startswith(("decimal", "double", "time")) else text


@cache
def _without_zeros(text: str | None, kind: str) -> str | None:
    found: str | None = pl.select(without_trailing_zeros(pl.lit(text, pl.String), dtype_of(parse_type(kind)))).item()
    return found
