"""Decides what a delivery's fingerprints are taken from, and takes them.

A live row's fingerprint makes one promise: the last record delivered for the member had this fingerprint, and the
row holds that record's values. So it is taken at the earliest stage at which the record alone decides those values,
and salted with all the rest.
"""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from functools import cache
from importlib.metadata import PackageNotFoundError, version

import polars as pl

from metaflow_dagster.conform.mapping import Mapping
from metaflow_dagster.conform.sql_rewrite import is_stable
from metaflow_dagster.datasets.files import FileReading
from metaflow_dagster.datasets.formats.csv.skipping import RecordFilter
from metaflow_dagster.frames.names import DELETE, FINGERPRINT, PROBLEM, RECORD, source_field
from metaflow_dagster.frames.reading import Reading
from metaflow_dagster.merge.unchanged import fingerprints_of_rows, fingerprints_of_texts
from metaflow_dagster.metadata.specs import ColumnSpec, DatasetSpec, TableSpec
from metaflow_dagster.tables.changes import CLASSES, COSMETIC
from metaflow_dagster.tables.definition import Json
from metaflow_dagster.tables.table import Table


class Stage(Enum):
    """What a delivery's fingerprints are taken from. The earlier the stage, the less an unchanged row costs."""

    RECORD = "the record as it is written"  # one delimited file, all of whose columns are stored
    FIELDS = "the source's values that the table uses"
    VALUES = "the converted values"  # where something besides the record has a say in them


class Fingerprinter:
    """Takes the fingerprints of one delivery. `settings` are those of the table's definition."""

    def __init__(self, table: Table, settings: Json, reading: Reading, mapping: Mapping, parts: list[str]) -> None:
        self._table, self._reading, self._parts = table, reading, parts
        self._inputs = mapping.inputs
        self.stage = _stage(table, reading, mapping)
        salt: list[object] = [self.stage.name, _release(), _without_cosmetic(settings), table.history.last_renaming()]
        salt += [sorted(mapping.absent), table.schema.renamed, {**table.layout.stored(), "comments": None}]
        if self.stage != Stage.VALUES:
            salt += [mapping.recipe, [reading.columns[at] for at in self._inputs]]
        if self.stage == Stage.RECORD:
            assert isinstance(reading, FileReading)
            salt += [reading.record_grammar, self._inputs]
        self._salt = _number(salt)

    def of_records(self, records: pl.Series) -> pl.Series:
        return fingerprints_of_texts(records, self._salt)

    def chunks(self, known: RecordFilter) -> Iterator[pl.DataFrame]:
        """Gives the reading's chunks, with FINGERPRINT unless it is taken from the converted values."""
        if self.stage == Stage.RECORD:
            assert isinstance(self._reading, FileReading)
            return self._reading.chunks(known)
        chunks = self._reading.chunks()
        return map(self._with_fingerprints, chunks) if self.stage == Stage.FIELDS else chunks

    def _with_fingerprints(self, chunk: pl.DataFrame) -> pl.DataFrame:
        fingerprints = self._of_rows(chunk.select(map(source_field, self._inputs)))
        if PROBLEM in chunk:
            fingerprints = fingerprints.scatter(chunk[PROBLEM].is_not_null().arg_true(), None)
        return chunk.with_columns(fingerprints)

    def converted(self, rows: pl.DataFrame, chunk: pl.DataFrame) -> pl.DataFrame:
        """Adds FINGERPRINT to the rows that were conformed from a chunk.

        A delete has none, and nor has a row that waits for a parent.
        """
        if self.stage == Stage.VALUES:
            fingerprints = self._of_rows(rows.select(sorted(self._table.merge_spec.dtypes)))
        elif rows.is_empty():  # a file with no records gives a chunk with no FINGERPRINT
            fingerprints = self.of_records(pl.Series(dtype=pl.String))
        elif rows.height == chunk.height:
            fingerprints = chunk[FINGERPRINT]
        else:
            fingerprints = chunk[FINGERPRINT].gather(chunk[RECORD].search_sorted(rows[RECORD]))
        rows = rows.with_columns(fingerprints)
        doubts = [pl.col(part).is_not_null() for part in self._parts] + [pl.col(DELETE)] * (DELETE in rows.columns)
        return rows.with_columns(pl.when(~pl.any_horizontal(doubts)).then(FINGERPRINT)) if doubts else rows

    def _of_rows(self, rows: pl.DataFrame) -> pl.Series:
        return fingerprints_of_rows(rows, _number([self._salt, rows.dtypes]))


def _stage(table: Table, reading: Reading, mapping: Mapping) -> Stage:
    """Chooses the earliest stage at which the record alone decides the row's values.

    It does not where the row has a parent's key or today's date, which may change while the record stays the same.

    Nor may a fingerprint cover a value that the table does not hold, such as a card number of which an expression keeps
    four digits: a reader could find the rest by trying.
    """
    spec, columns = table.spec, table.columns.values()
    sql = [*(column.expression for column in columns), *(column.check for column in columns), spec.deletes_where]
    sql += [spec.where] * mapping.filters_rows
    if any(column.references for column in columns) or not all(map(is_stable, filter(None, sql))):
        return Stage.VALUES
    if not mapping.inputs or not mapping.stores_all_it_reads:
        return Stage.VALUES
    data = [at for at, column in enumerate(reading.columns) if column.origin == "data"]
    whole = sorted(mapping.inputs) == data and isinstance(reading, FileReading) and reading.record_grammar
    return Stage.RECORD if whole else Stage.FIELDS


def _without_cosmetic(settings: Json) -> Json:
    """Leaves out what cannot change a record's values: descriptions, limits and the like, and where the source is."""

    def kept(own: Json, spec: type) -> Json:
        return {name: value for name, value in own.items() if CLASSES[spec].get(name) != COSMETIC}

    return {
        **settings,
        "source": None,
        "table": kept(settings["table"], TableSpec),
        "reading": kept(settings["reading"], DatasetSpec),
        "columns": {field: kept(column, ColumnSpec) for field, column in settings["columns"].items()},
        "rules": [kept(rule, ColumnSpec) for rule in settings["rules"]],
    }


@cache
def _release() -> str | None:
    """Gives the installed release, for the salt: another release may read the same record differently."""
    with suppress(PackageNotFoundError):
        return version("metaflow_dagster")
    return None


def _number(salt: object) -> int:
    return int.from_bytes(hashlib.sha256(json.dumps(salt, sort_keys=True, default=repr).encode()).digest()[:8])
