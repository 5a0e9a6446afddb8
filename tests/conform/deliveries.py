"""Deliveries and tables made in memory."""

from dataclasses import dataclass

import polars as pl

from metaflow_dagster.conform.mapping import bind
from metaflow_dagster.frames.dtypes import type_of
from metaflow_dagster.frames.names import PROBLEM, RECORD, UNPARSED, source_field
from metaflow_dagster.frames.reading import SourceColumn
from metaflow_dagster.metadata.column_types import parse_type
from metaflow_dagster.metadata.specs import ColumnSpec, ConnectionSpec, DatasetSpec, Selector, TableSpec

AUDIT = ("_inserted", "_row_hash")


@dataclass
class Delivery:
    columns: tuple
    frame: pl.DataFrame
    size: int = 1_000_000
    place: str = "in/1.csv"
    passes: int = 0

    def chunks(self):
        self.passes += 1
        for start in range(0, max(len(self.frame), 1), self.size):
            yield self.frame.slice(start, self.size)

    def locate(self, records):
        return [f"{self.place}:{record + 2}" for record in records]


def text(*lines, size=1_000_000, **traits):
    """Lines with `;` between the cells. `traits` are SourceColumn's other fields, by column name."""
    names, *rows = [line.split(";") for line in lines]
    cells = {source_field(at): [(row[at] if at < len(row) else "") or None for row in rows] for at in range(len(names))}
    ragged = [len(row) != len(names) for row in rows]
    if any(ragged):
        cells[PROBLEM] = ["The record is ragged." if each else None for each in ragged]
        cells[UNPARSED] = [line if each else None for line, each in zip(lines[1:], ragged, strict=True)]
    frame = _numbered(pl.DataFrame(cells, schema=dict.fromkeys(cells, pl.String)))
    return Delivery(tuple(SourceColumn(name, **traits.get(name, {})) for name in names), frame, size)


def typed(**columns):
    series = [pl.Series(source_field(at), values) for at, values in enumerate(columns.values())]
    sources = tuple(SourceColumn(name, type_of(each.dtype)) for name, each in zip(columns, series, strict=True))
    return Delivery(sources, _numbered(pl.DataFrame(series)))


def _numbered(frame):
    return frame.with_columns(pl.int_range(pl.len()).alias(RECORD))


def column(name, kind=None, source=None, **options):
    parts = (source or ("" if name == "*" or "expression" in options else name)).split(" + ")
    selectors = tuple(tuple(map(_selector, part.split("|"))) for part in parts if part)
    return ColumnSpec(name, parse_type(kind) if kind else None, source=selectors, **options)


def _selector(spelling):
    if spelling.startswith("#"):
        return Selector("position", spelling[1:])
    return Selector("pattern", spelling[1:-1]) if spelling.startswith("/") else Selector("name", spelling)


def dataset(kind="folder", path="in/*.csv", **options):
    return DatasetSpec("feed", path, ConnectionSpec("home", kind, "/"), **options)


def bound(delivery, *columns, stored=(), key_parts=(), accepted=(), **options):
    table = TableSpec(
        "dw.part",
        columns=tuple(each for each in columns if each.name != "*"),
        rules=tuple(each for each in columns if each.name == "*"),
        **{"dataset": dataset(), **options},
    )
    types = {name: parse_type(kind) for name, kind in dict(stored).items()}
    return bind(table, delivery, types, dict(key_parts), AUDIT, accepted=accepted)


def load(delivery, *columns, **options):
    """The good rows as tuples, and the bad rows' reasons."""
    conformed = bound(delivery, *columns, **options).conform(delivery.frame)
    return conformed.rows.drop(RECORD).rows(), conformed.bad["reason"].to_list()
