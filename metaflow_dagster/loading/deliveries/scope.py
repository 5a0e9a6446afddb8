"""Which path parameters limit what a complete delivery speaks for."""

import re

from metaflow_dagster.conform.likeness import bare
from metaflow_dagster.metadata.path_patterns import PathPattern
from metaflow_dagster.metadata.specs import ColumnSpec, Selector, TableSpec

_NAME = re.compile(r"""'[^']*'|("[^"]*"|(?:\w|[^\0-\x7f])+)""")  # in SQL; \w alone would end at a combining mark


def open_parameters(spec: TableSpec) -> list[str]:
    """Those that take their values from the files' paths."""
    if not (spec.dataset and spec.dataset.holds_files):
        return []
    return [name for name in PathPattern(spec.dataset.path).parameters if name not in spec.parameters]


def scoping_parameters(spec: TableSpec) -> list[str]:
    names = open_parameters(spec)
    if spec.load == "merge":
        return [name for name in names if any(_feeds(name, column) for column in spec.business_key)]
    return [] if spec.load == "consolidate" else names


def scoping_columns(spec: TableSpec) -> list[ColumnSpec]:
    names = open_parameters(spec)
    return [column for column in spec.business_key if any(_feeds(name, column) for name in names)]


def _feeds(parameter: str, column: ColumnSpec) -> bool:
    if column.expression:
        return bare(parameter) in map(bare, filter(None, _NAME.findall(column.expression)))
    return any(_finds(selector, parameter) for alternatives in column.source for selector in alternatives)


def _finds(selector: Selector, parameter: str) -> bool:
    if selector.kind == "pattern":
        return re.search(selector.value, parameter) is not None
    return selector.kind == "name" and bare(selector.value) == bare(parameter)
