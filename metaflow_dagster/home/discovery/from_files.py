"""Drafts tables from the files in a folder or an object store."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import polars as pl

from metaflow_dagster.conform.column_names import listed
from metaflow_dagster.datasets.files import read_files
from metaflow_dagster.datasets.formats.content import FileContent
from metaflow_dagster.datasets.formats.workbook.reader import filled_sheets
from metaflow_dagster.datasets.stores import open_store
from metaflow_dagster.datasets.stores.base import SourceFile
from metaflow_dagster.errors import Held
from metaflow_dagster.frames.names import RECORD, source_field
from metaflow_dagster.home.discovery import file_keys
from metaflow_dagster.home.discovery.draft import DeclaredDataset, Draft, DraftTable
from metaflow_dagster.home.discovery.file_columns import columns_of, values_of
from metaflow_dagster.home.discovery.file_options import FileOptions
from metaflow_dagster.home.discovery.file_sets import FileSet, alike, escaped, file_sets
from metaflow_dagster.home.discovery.source_location import SourceLocation
from metaflow_dagster.metadata.file_formats import format_of, is_zip
from metaflow_dagster.metadata.seed_files import FOLDER
from metaflow_dagster.metadata.specs import WORKBOOK_FORMATS, DatasetSpec, FileFormat, LoadKind, TableSpec

_NO_DATA = re.compile(
    r"\.(md|rst|pdf|docx?|png|jpe?g|svg|sql|py|pyc|sh|toml|ya?ml|lock|log|duckdb|wal|crc)$|(^|/)(_[A-Za-z]\w*|LICENSE)$"
    r"|(^|/)(readme|licen[cs]e)\.txt$",
    re.IGNORECASE,
)


def draft_files(location: SourceLocation, existing: Sequence[TableSpec], declared: Sequence[DeclaredDataset]) -> Draft:
    """Drafts a table for each set of files that no `existing` table reads or writes."""
    return _FolderDrafter(location, declared).draft(existing)


class _FolderDrafter:
    """Lists a folder's files, groups them into sets, and drafts a table for each set."""

    def __init__(self, location: SourceLocation, declared: Sequence[DeclaredDataset]) -> None:
        self._connection, self._inside = location.connection, location.inside
        self._store = open_store(location.connection)
        self._draft = Draft()
        self._values: dict[str, pl.DataFrame] = {}
        own = (each for each in declared if each.dataset.connection.name == self._connection.name)
        self._matches = [(each, self._matching(each.dataset.path)) for each in own]
        narrowest_last = sorted(self._matches, key=lambda match: -len(match[1]))
        self._declared = {path: each for each, paths in narrowest_last for path in paths}

    def draft(self, existing: Sequence[TableSpec]) -> Draft:
        datasets = list(self._datasets(self._new_files(existing)))
        for dataset in datasets:
            with self._noting_unreadable():
                self._draft.tables.append(self._table(dataset, [other.name for other in datasets]))
        for table in self._draft.tables:
            table.references.extend(file_keys.find_references(table, self._draft.tables, self._values))
        if any(note.startswith("Left out") and "datasets.csv" in note for note in self._draft.notes):
            self._draft.notes.append(
                f"To set an option for files that were left out, add a row with dataset, path and the option to "
                f"{FOLDER}/datasets.csv, and discover again."
            )
        return self._draft

    @contextmanager
    def _noting_unreadable(self) -> Iterator[None]:
        """Turns a hold inside the block into a note that the files were left out."""
        try:
            yield
        except Held as error:
            self._draft.notes.append(f"Left out: {error}")

    def _dataset(self, pattern: str, name: str = "draft", sheet: str | None = None) -> DatasetSpec:
        return DatasetSpec(name, pattern, self._connection, sheet=sheet)

    def _options(self, dataset: DatasetSpec, files: Sequence[SourceFile]) -> FileOptions:
        """Starts the options for these files, from any that are declared for the first of them."""
        if declared := self._declared.get(files[0].path):
            sheet = dataset.sheet or declared.dataset.sheet
            dataset = replace(declared.dataset, name=dataset.name, path=dataset.path, sheet=sheet)
        return FileOptions(self._store, files, dataset, declared.options if declared else ())

    def _new_files(self, existing: Sequence[TableSpec]) -> list[SourceFile]:
        """Lists the data files of a known format that the seeds do not cover yet, and notes what is left out."""
        is_folder = not self._inside or self._inside.endswith("/")
        files = self._store.files(self._dataset(escaped(self._inside) + "**/*" * is_folder), {})
        files = [file for file in files if not file.path.startswith(f"{FOLDER}/")]
        files = self._outside_delta_tables(files)
        files = [file for file in files if not (is_folder and _NO_DATA.search(file.path))]
        used = {
            file.path
            for table in existing
            for dataset, parameters in (
                *((each, table.parameters) for each in table.datasets),
                (table.target or table.publish, table.target_parameters),
            )
            if dataset and dataset.kind != "delta" and dataset.connection.name == self._connection.name
            for file in self._store.files(dataset, parameters)
        }
        if left := sum(file.path in used for file in files):
            self._draft.notes.append(f"The seeds already cover {left} of the files. Their rows were left as they are.")
        files = [file for file in files if file.path not in used]
        if unknown := [file.path for file in files if not self._format(file)]:
            self._draft.notes.append(
                f"Left out: {listed(unknown, 5)}. The name does not tell the format: set format in datasets.csv."
            )
        return [file for file in files if self._format(file)]

    def _outside_delta_tables(self, files: list[SourceFile]) -> list[SourceFile]:
        """Drops the files of Delta tables. Those include old versions, so they are no dataset of their own."""
        tables = tuple(sorted({file.path.partition("_delta_log/")[0] for file in files if "_delta_log/" in file.path}))
        if tables:
            names = listed([table or "./" for table in tables], 5)
            self._draft.notes.append(f"Left out: {names}. To read a Delta table, give it a dataset of format 'delta'.")
        return [file for file in files if not file.path.startswith(tables)]

    def _format(self, file: SourceFile) -> FileFormat | None:
        try:
            return format_of(file.path, self._options(self._dataset(""), [file]).dataset, file.path)
        except Held:
            return None

    def _datasets(self, files: Sequence[SourceFile]) -> Iterator[DatasetSpec]:
        """Yields a dataset for each set of files, or for each of its sheets, named as its table will be."""
        sheets = {file.path: self._sheets(file) for file in files}
        headers: dict[str, Sequence[str]] = {}
        for file in files:
            with self._noting_unreadable():
                headers[file.path] = sheets[file.path] or self._header(file)
        for each, name in self._sets(headers):
            by_sheet = [self._dataset(each.pattern, f"{name}_{sheet}", sheet) for sheet in sheets[each.paths[0]]]
            yield from by_sheet or [self._dataset(each.pattern, name)]

    def _sets(self, headers: dict[str, Sequence[str]]) -> Iterator[tuple[FileSet, str]]:
        """Yields each set of files with its name.

        A declared dataset's files are one set, if their columns are alike.
        """
        for declared, paths in self._matches:
            whole = paths and paths <= headers.keys() and "{table}" not in declared.dataset.path
            own = whole and all(self._declared[path] is declared for path in paths)
            if own and alike([headers[path] for path in sorted(paths)]):
                yield FileSet(declared.dataset.path, tuple(sorted(paths))), declared.dataset.name
                headers = {path: header for path, header in headers.items() if path not in paths}
        for each in file_sets(self._inside[: self._inside.rfind("/") + 1], headers, self._matching):
            yield each, each.name or self._inside.rstrip("/").rpartition("/")[2] or self._connection.name

    def _sheets(self, file: SourceFile) -> list[str]:
        """Lists a workbook's sheets, if it has several and none is declared.

        A broken one is reported when it is read.
        """
        declared = self._declared.get(file.path)
        if self._format(file) not in WORKBOOK_FORMATS or is_zip(file.path) or (declared and declared.dataset.sheet):
            return []
        try:
            with self._store.local(file) as path:
                names = filled_sheets(FileContent(path, file.path, file.size, 0))
        except Held:
            return []
        return names if len(names) > 1 else []

    def _header(self, file: SourceFile) -> list[str]:
        options = self._options(self._dataset(escaped(file.path)), [file])
        options.find_top()
        columns = options.columns
        if is_zip(file.path) and 2 * sum(column.missing_in is not None for column in columns) > len(columns):
            raise Held(f"{self._store.place(file.path)}: its files have different columns. Unpack it.")
        return [column.name for column in columns]

    def _matching(self, pattern: str) -> set[str]:
        try:
            return {file.path for file in self._store.files(self._dataset(pattern), {})}
        except Held:  # the pattern meets an impossible date
            return set()

    def _table(self, dataset: DatasetSpec, table_names: Sequence[str]) -> DraftTable:
        """Drafts one table: its options, column types, key and kind of load."""
        files, place = self._store.files(dataset, {}), dataset.path + (f" ({dataset.sheet})" if dataset.sheet else "")
        options = self._options(dataset, files)
        options.find_top()
        options.find_end()
        columns, sources = options.read(lambda reading: (columns_of(reading, options), reading.columns))
        self._draft.notes += [f"{place}: {note}" for note in options.notes]
        scope = [n for n, column in enumerate(sources) if column.origin == "parameter"]
        wanted = {n: c.header for n, c in enumerate(columns) if n in scope or file_keys.needs_values(c, table_names)}
        values = self._values[place] = pl.concat(self._values_by_file(options.dataset, files, wanted))
        key = file_keys.find_key(dataset.name, columns, values, scope)
        load = self._load_kind(place, files[0].date is not None, values, key)
        cells = {"sheet": dataset.sheet, **options.cells} if dataset.sheet else options.cells
        table = DraftTable(place, dataset.name, f"{dataset.name}_files", dataset.path, columns, key, load, cells)
        if (declared := self._declared.get(files[0].path)) is None:
            return table
        if declared.dataset.path == dataset.path and not dataset.sheet:
            return replace(table, declared=declared.dataset.name)
        return replace(table, options={**declared.options, **cells})

    def _values_by_file(
        self, dataset: DatasetSpec, files: Sequence[SourceFile], headers: Mapping[int, str]
    ) -> Iterator[pl.DataFrame]:
        for number, file in enumerate(files):
            with read_files(self._store, [file], dataset) as reading:
                for chunk in values_of(reading, headers):
                    yield chunk.with_columns(pl.lit(number).alias(file_keys.FILE)).drop(RECORD)

    def _load_kind(self, place: str, dated: bool, values: pl.DataFrame, key: Sequence[int]) -> LoadKind:
        """Chooses `merge` if there is a key, else `append` for dated files, else `consolidate`."""
        load: LoadKind = "merge" if key else "append" if dated else "consolidate"
        if not key:
            self._draft.notes.append(f"{place}: no business key was found, so load is {load}.")
        elif not file_keys.is_unique(values, list(map(source_field, key))):
            self._draft.notes.append(
                f"{place}: the key repeats from file to file, so later files update earlier rows. "
                "If each file holds new rows, set load to append."
            )
        return load
