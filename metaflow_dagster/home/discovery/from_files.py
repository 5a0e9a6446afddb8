"""Drafts tables from the files in a folder or an object store."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import polars as pl
from python_calamine import CalamineError, CalamineWorkbook

from metaflow_dagster.datasets.files import read_files
from metaflow_dagster.datasets.formats.names import format_of
from metaflow_dagster.datasets.stores import open_store
from metaflow_dagster.datasets.stores.base import SourceFile
from metaflow_dagster.errors import Held
from metaflow_dagster.frames.names import RECORD, source_field
from metaflow_dagster.home.discovery import file_keys
from metaflow_dagster.home.discovery.draft import Draft, DraftColumn, DraftTable
from metaflow_dagster.home.discovery.file_columns import columns_of, header_is_data, values_of
from metaflow_dagster.home.discovery.file_sets import escaped, file_sets
from metaflow_dagster.home.discovery.places import Place
from metaflow_dagster.metadata.seed_layouts import FOLDER
from metaflow_dagster.metadata.specs import DatasetSpec, FileFormat, LoadKind, TableSpec


def draft_files(place: Place, existing: Sequence[TableSpec]) -> Draft:
    return _Folder(place).draft(existing)


class _Folder:
    def __init__(self, place: Place) -> None:
        self._connection, self._inside = place.connection, place.inside
        self._store = open_store(place.connection)
        self._draft = Draft()
        self._values: dict[str, pl.DataFrame] = {}

    def draft(self, existing: Sequence[TableSpec]) -> Draft:
        datasets = list(self._datasets(self._new_files(existing)))
        for dataset in datasets:
            with self._or_left_out():
                self._draft.tables.append(self._table(dataset, [other.name for other in datasets]))
        for table in self._draft.tables:
            table.references.extend(file_keys.find_references(table, self._draft.tables, self._values))
        return self._draft

    @contextmanager
    def _or_left_out(self) -> Iterator[None]:
        try:
            yield
        except Held as error:
            self._draft.notes.append(f"Left out: {error}")

    def _dataset(self, pattern: str, name: str = "draft", sheet: str | None = None) -> DatasetSpec:
        return DatasetSpec(name, pattern, self._connection, sheet=sheet)

    def _new_files(self, existing: Sequence[TableSpec]) -> list[SourceFile]:
        is_folder = not self._inside or self._inside.endswith("/")
        files = self._store.files(self._dataset(escaped(self._inside) + "**/*" * is_folder), {})
        files = [file for file in files if not file.path.startswith(f"{FOLDER}/") and self._format(file)]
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

    def _format(self, file: SourceFile) -> FileFormat | None:
        try:
            return format_of(file.path, self._dataset(""), file.path)
        except Held:
            return None

    def _datasets(self, files: Sequence[SourceFile]) -> Iterator[DatasetSpec]:
        """One for each set of files, or for each of its sheets, named as its table will be."""
        sheets = {file.path: self._sheets(file) for file in files}
        headers: dict[str, Sequence[str]] = {}
        for file in files:
            alone = self._dataset(escaped(file.path))
            with self._or_left_out():
                headers[file.path] = sheets[file.path] or self._header(file, alone)
        for each in file_sets(self._inside[: self._inside.rfind("/") + 1], headers, self._matching):
            name = each.name or self._connection.name
            by_sheet = [self._dataset(each.pattern, f"{name}_{sheet}", sheet) for sheet in sheets[each.paths[0]]]
            yield from by_sheet or [self._dataset(each.pattern, name)]

    def _sheets(self, file: SourceFile) -> list[str]:
        """A workbook's sheets, if it has several. Reading one that is broken gives the better message."""
        if self._format(file) != "xlsx":
            return []
        try:
            with self._store.local(file) as path, CalamineWorkbook.from_path(path) as workbook:
                names = workbook.sheet_names
        except CalamineError:
            return []
        return names if len(names) > 1 else []

    def _header(self, file: SourceFile, dataset: DatasetSpec) -> list[str]:
        with read_files(self._store, [file], dataset) as reading:
            return [column.name for column in reading.columns]

    def _matching(self, pattern: str) -> set[str]:
        try:
            return {file.path for file in self._store.files(self._dataset(pattern), {})}
        except Held:  # the pattern meets an impossible date
            return set()

    def _table(self, dataset: DatasetSpec, table_names: Sequence[str]) -> DraftTable:
        files, place = self._store.files(dataset, {}), dataset.path + (f" ({dataset.sheet})" if dataset.sheet else "")
        dataset, columns, scope = self._columns(dataset, files)
        wanted = {n: c.header for n, c in enumerate(columns) if n in scope or file_keys.may_relate(c, table_names)}
        values = self._values[place] = pl.concat(self._values_by_file(dataset, files, wanted))
        key = file_keys.find_key(dataset.name, columns, values, scope)
        load = self._load(place, files[0].date is not None, values, key)
        options = {"sheet": dataset.sheet or "", "header": "" if dataset.header else "false"}
        return DraftTable(place, dataset.name, f"{dataset.name}_files", dataset.path, columns, key, load, options)

    def _columns(
        self, dataset: DatasetSpec, files: Sequence[SourceFile]
    ) -> tuple[DatasetSpec, tuple[DraftColumn, ...], list[int]]:
        """The dataset as it has to be read, its columns, and the positions of those that come from the path."""
        with read_files(self._store, files, dataset) as reading:
            columns = columns_of(reading)
        if dataset.header and self._format(files[0]) in ("csv", "xlsx") and header_is_data(columns):
            self._draft.notes.append(f"{dataset.path}: it seems to have no header. Name its columns in columns.csv.")
            return self._columns(replace(dataset, header=False), files)
        return dataset, columns, [n for n, column in enumerate(reading.columns) if column.origin == "parameter"]

    def _values_by_file(
        self, dataset: DatasetSpec, files: Sequence[SourceFile], headers: Mapping[int, str]
    ) -> Iterator[pl.DataFrame]:
        for number, file in enumerate(files):
            with read_files(self._store, [file], dataset) as reading:
                for chunk in values_of(reading, headers):
                    yield chunk.with_columns(pl.lit(number).alias(file_keys.FILE)).drop(RECORD)

    def _load(self, place: str, dated: bool, values: pl.DataFrame, key: Sequence[int]) -> LoadKind:
        load: LoadKind = "merge" if key else "append" if dated else "consolidate"
        if not key:
            self._draft.notes.append(f"{place}: no business key was found, so load is {load}.")
        elif not file_keys.is_unique(values, list(map(source_field, key))):
            self._draft.notes.append(
                f"{place}: the key repeats from file to file, so later files update earlier rows. "
                "If each file holds new rows, set load to append."
            )
        return load
