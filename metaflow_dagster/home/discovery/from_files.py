"""Drafts tables from files. Types and keys are judged on every row."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import polars as pl

from metaflow_dagster.conform.conversion import Conversion
from metaflow_dagster.conform.inference import Evidence, infer_types, sound_chunks
from metaflow_dagster.datasets.files import read_files
from metaflow_dagster.datasets.formats.names import format_of
from metaflow_dagster.datasets.stores import open_store
from metaflow_dagster.datasets.stores.base import SourceFile
from metaflow_dagster.errors import Held
from metaflow_dagster.frames.names import RECORD, source_field
from metaflow_dagster.frames.reading import Reading
from metaflow_dagster.home.discovery import file_keys
from metaflow_dagster.home.discovery.draft import Draft, DraftColumn, DraftTable
from metaflow_dagster.home.discovery.file_sets import FileSet, escaped, file_sets
from metaflow_dagster.home.discovery.places import Place
from metaflow_dagster.metadata.column_types import BIGINT, INT, MAX_PRECISION, TEXT, ColumnType
from metaflow_dagster.metadata.seed_layouts import FOLDER
from metaflow_dagster.metadata.specs import DatasetSpec, LoadKind, TableSpec

_ROOMY_DIGITS = 14  # before the decimal mark


def draft_files(place: Place, existing: Sequence[TableSpec]) -> Draft:
    return _Folder(place).draft(existing)


class _Folder:
    def __init__(self, place: Place) -> None:
        self._connection, self._inside = place.connection, place.inside
        self._store = open_store(place.connection)
        self._draft = Draft()
        self._values: dict[str, pl.DataFrame] = {}

    def draft(self, existing: Sequence[TableSpec]) -> Draft:
        headers = dict(self._headers(self._new_files(existing)))
        root = self._inside[: self._inside.rfind("/") + 1]
        sets = file_sets(root, headers, self._matching)
        for each in sets:
            try:
                self._draft.tables.append(self._table(each, [other.name for other in sets]))
            except Held as error:
                self._draft.notes.append(f"Left out: {error}")
        for table in self._draft.tables:
            table.references.extend(file_keys.find_references(table, self._draft.tables, self._values))
        return self._draft

    def _dataset(self, pattern: str) -> DatasetSpec:
        return DatasetSpec("draft", pattern, self._connection)

    def _matching(self, pattern: str) -> set[str]:
        try:
            return {file.path for file in self._store.files(self._dataset(pattern), {})}
        except Held:  # the pattern meets an impossible date
            return set()

    def _new_files(self, existing: Sequence[TableSpec]) -> list[SourceFile]:
        is_folder = not self._inside or self._inside.endswith("/")
        files = self._store.files(self._dataset(escaped(self._inside) + "**/*" * is_folder), {})
        files = [file for file in files if not file.path.startswith(f"{FOLDER}/") and self._is_data(file)]
        used = {
            file.path
            for table in existing
            for dataset, parameters in ((table.dataset, table.parameters), (table.target, table.target_parameters))
            if dataset and dataset.connection.name == self._connection.name
            for file in self._store.files(dataset, parameters)
        }
        if left := sum(file.path in used for file in files):
            self._draft.notes.append(f"The seeds already cover {left} of the files. Their rows were left as they are.")
        return [file for file in files if file.path not in used]

    def _is_data(self, file: SourceFile) -> bool:
        try:
            return bool(format_of(file.path, self._dataset(""), file.path))
        except Held:
            return False

    def _headers(self, files: Sequence[SourceFile]) -> Iterator[tuple[str, list[str]]]:
        for file in files:
            try:
                with read_files(self._store, [file], self._dataset(escaped(file.path))) as reading:
                    yield file.path, [column.name for column in reading.columns]
            except Held as error:
                self._draft.notes.append(f"Left out: {error}")

    def _table(self, files: FileSet, table_names: Sequence[str]) -> DraftTable:
        dataset = self._dataset(files.pattern)
        listed = self._store.files(dataset, {})
        with read_files(self._store, listed, dataset) as reading:
            columns = _columns(reading)
        scope = [n for n, column in enumerate(reading.columns) if column.origin == "parameter"]
        wanted = {n: c.header for n, c in enumerate(columns) if n in scope or _may_relate(c, table_names)}
        values = self._values[files.pattern] = pl.concat(self._values_by_file(dataset, listed, wanted))
        key = file_keys.find_key(files.name, columns, values, scope)
        load = self._load(files, listed[0].date is not None, values, key)
        name = files.name or self._connection.name
        return DraftTable(files.pattern, name, f"{name}_files", files.pattern, columns, key, load)

    def _values_by_file(
        self, dataset: DatasetSpec, files: Sequence[SourceFile], headers: Mapping[int, str]
    ) -> Iterator[pl.DataFrame]:
        for number, file in enumerate(files):
            with read_files(self._store, [file], dataset) as reading:
                for chunk in _values(reading, headers):
                    yield chunk.with_columns(pl.lit(number).alias(file_keys.FILE)).drop(RECORD)

    def _load(self, files: FileSet, dated: bool, values: pl.DataFrame, key: Sequence[int]) -> LoadKind:
        if key and not file_keys.is_unique(values, list(map(source_field, key))):
            self._draft.notes.append(
                f"{files.pattern}: the key repeats from file to file, so later files update earlier rows. "
                "If each file holds new rows, set load to append."
            )
        if key:
            return "merge"
        load: LoadKind = "append" if dated else "consolidate"
        self._draft.notes.append(f"{files.pattern}: no business key was found, so load is {load}.")
        return load


def _columns(reading: Reading) -> tuple[DraftColumn, ...]:
    """All but {date}, which comes last."""
    columns = [column for column in reading.columns if column.origin != "date"]
    if not any(column.origin == "data" for column in columns):
        raise Held(f"{reading.place}: it has no columns.")
    untyped = {
        n: Evidence(Conversion(TEXT, canonical=column.canonical), None)
        for n, column in enumerate(columns)
        if column.type is None and column.origin == "data"
    }
    types = {n: _roomy(kind) for n, kind in infer_types(reading, untyped).items() if untyped[n].needs}
    return tuple(
        DraftColumn(column.name, column.type or types.get(n, TEXT), optional=column.missing_in is not None)
        for n, column in enumerate(columns)
    )


def _roomy(kind: ColumnType) -> ColumnType:
    """A declared type is not widened by later files, so it leaves room for them."""
    if kind.kind == "decimal":
        return replace(kind, precision=min(MAX_PRECISION, max(kind.precision, _ROOMY_DIGITS + kind.scale)))
    return BIGINT if kind == INT else kind


def _may_relate(column: DraftColumn, table_names: Sequence[str]) -> bool:
    simple = column.type is not None and column.type.kind != "binary"
    return file_keys.may_be_key(column) or (
        simple and any(file_keys.names_table(column.header, t) for t in table_names)
    )


def _values(reading: Reading, headers: Mapping[int, str]) -> Iterator[pl.DataFrame]:
    """One file's columns as text, under their positions in the whole set."""
    own = {column.name.casefold(): n for n, column in enumerate(reading.columns) if column.origin != "date"}
    found = {n: own.get(header.casefold()) for n, header in headers.items()}
    fields = {source_field(n): pl.lit(None) if at is None else pl.col(source_field(at)) for n, at in found.items()}
    for chunk in sound_chunks(reading):
        yield chunk.with_columns(**fields).select(RECORD, pl.col(list(fields)).cast(pl.String))
