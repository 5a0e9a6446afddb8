"""Reads a small delimited file, such as a seed, whole and without Polars."""

from collections.abc import Collection
from pathlib import Path

from metaflow_dagster.delimited.encodings import as_utf8
from metaflow_dagster.delimited.layout import LayoutOptions, find_layout
from metaflow_dagster.delimited.lines import line_blocks
from metaflow_dagster.errors import Held


def read_table(path: Path, place: str, expected: Collection[str]) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """Gives the header, and the line and cells of each record that is not empty. No record is padded or cut."""
    text = b"".join(line_blocks(lambda: as_utf8([path.read_bytes()]), place)).decode()
    layout = find_layout(text, place, LayoutOptions(expected=expected))
    rows = []
    for record in layout.dialect.records(text[layout.start :]):
        line = layout.line + record.line - 1
        if not record.well_quoted:
            raise Held(
                f"{place}:{line}: a cell opens a quote that does not close at its end. "
                "Put the whole cell in quotes, and double the quotes inside it."
            )
        if any(record.cells):
            rows.append((line, record.cells))
    return list(layout.names), rows
