"""A fingerprint of all the metadata that decides what a delivery's rows become."""

import hashlib

from metaflow_dagster.metadata.specs import ColumnSpec, DatasetSpec, TableSpec

_TABLE = ("where", "deletes_missing", "deletes_where", "changed_at", "source_table")
_COLUMN = ("key", "scd", "expression", "formats", "references", "on_missing", "as_of")
_DATASET = (
    "query",
    "delimiter",
    "quote",
    "encoding",
    "header",
    "skip_rows",
    "skip_footer",
    "sheet",
    "decimal",
    "null_values",
    "timezone",
)


def mapping_fingerprint(spec: TableSpec) -> str:
    """Defaults are left out, so that a release that adds a setting does not change it. So is a column's type, and a
    column goes by its former name, since widening and renaming change no value."""
    columns = sorted(_column(column) for column in (*spec.columns, *spec.rules))
    parts = [_settings(spec, _TABLE), _settings(spec.dataset, _DATASET) if spec.dataset else "", *columns]
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:12]


def _column(column: ColumnSpec) -> str:
    source = " + ".join("|".join(map(str, alternatives)) for alternatives in column.source)
    return f"{(column.renamed_from or column.name).casefold()} {source} {_settings(column, _COLUMN)}"


def _settings(spec: TableSpec | ColumnSpec | DatasetSpec, names: tuple[str, ...]) -> str:
    defaults = type(spec)  # a dataclass keeps them as its own attributes
    return ",".join(f"{name}={getattr(spec, name)}" for name in names if getattr(spec, name) != getattr(defaults, name))
