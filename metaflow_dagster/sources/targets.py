"""File targets. A file is staged under a hidden name, committed to the ledger, and only then given its own."""

import hashlib
import shutil
import tempfile
import uuid
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path

from metaflow_dagster.datasets.stores import open_store
from metaflow_dagster.datasets.stores.base import SourceFile, Store
from metaflow_dagster.frames.reading import Reading
from metaflow_dagster.frames.work_folder import work_folder
from metaflow_dagster.ledger.format import COLUMNS, RENAMES, frame
from metaflow_dagster.ledger.ledger import of_table
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.file_formats import format_of
from metaflow_dagster.metadata.output_paths import is_file_of
from metaflow_dagster.metadata.path_patterns import PathPattern
from metaflow_dagster.metadata.secrets import safe_url
from metaflow_dagster.metadata.specs import ConnectionSpec, DatasetSpec, TableSpec
from metaflow_dagster.sources.connections import Connections
from metaflow_dagster.warehouse.base import Warehouse


class FileTargets:
    """Writes the tables that have a `target`. Where all loads share `one_transaction`, files go to a scratch folder."""

    def __init__(self, catalog: Catalog, connections: Connections, one_transaction: bool = False) -> None:
        self._catalog, self._connections, self._drafting = catalog, connections, one_transaction
        self._work = work_folder(catalog.settings.home)
        self._drafts: dict[str, dict[str, Path]] = defaultdict(dict)  # by table, then by path

    @cached_property
    def _scratch(self) -> Path:
        return Path(self._connections.enter_context(tempfile.TemporaryDirectory(prefix="spool-", dir=self._work)))

    def _store(self, spec: TableSpec) -> Store:
        assert spec.target
        return self._connections.store(spec.target)

    def write(self, warehouse: Warehouse, spec: TableSpec, path: str, write: Callable[[Path], object]) -> None:
        """Has `write` make the file, as a draft or under a hidden name. `publish` gives it its own after the commit."""
        if self._drafting:
            name = f"{_short_hash(spec.name + path)}{''.join(Path(path).suffixes[-2:])}"
            write(self._drafts[spec.name].setdefault(path, self._scratch / name))
            return
        hidden = f".mfd-{uuid.uuid4().hex}.tmp"
        self._notes(spec).mkdir(parents=True, exist_ok=True)
        (self._notes(spec) / hidden).write_bytes(path.encode())
        with self._store(spec).stage(path, hidden) as local:
            write(local)
        warehouse.insert(RENAMES, frame(RENAMES, [(spec.name.casefold(), path, hidden)]))

    def _notes(self, spec: TableSpec) -> Path:
        """Where each staged file is noted beforehand, so that it is found even if its load never commits."""
        return self._work / "staged" / _short_hash(f"{safe_url(self._catalog.settings.warehouse)} {spec.name}")

    def stage_drafts(self, warehouse: Warehouse) -> list[TableSpec]:
        """Stages all that was drafted, and gives the tables to `publish` after the commit."""
        self._drafting = False
        specs = [self._catalog.table(name) for name, drafts in self._drafts.items() if drafts]
        for spec in specs:
            for path, draft in self._drafts[spec.name].items():
                self.write(warehouse, spec, path, partial(shutil.copyfile, draft))
        return specs

    def publish(self, warehouse: Warehouse, spec: TableSpec) -> None:
        """Renames the files that committed loads have staged, be it just now or before a crash, and removes others."""
        if not spec.target:
            return
        staged = warehouse.read(RENAMES, COLUMNS[RENAMES], [of_table(spec.name)])
        for _, path, hidden in staged.iter_rows():
            self._store(spec).publish(path, hidden)
            (self._notes(spec) / hidden).unlink(missing_ok=True)
        if not staged.is_empty():
            warehouse.delete(RENAMES, [of_table(spec.name)])
        self._discard_uncommitted(spec)

    def _discard_uncommitted(self, spec: TableSpec) -> None:
        """Deletes the hidden files of loads that never committed."""
        for note in self._notes(spec).glob(".mfd-*.tmp"):
            if path := note.read_bytes().decode(errors="replace"):
                self._store(spec).discard(path, note.name)
            note.unlink()

    def exists(self, spec: TableSpec, path: str) -> bool:
        return path in self._drafts[spec.name] or self._store(spec).exists(path)

    def has_content(self, spec: TableSpec, path: str, write: Callable[[Path], object]) -> bool:
        """Whether the stored file has exactly the bytes that `write` gives."""
        assert spec.target
        store, draft = self._store(spec), self._scratch / f"{uuid.uuid4().hex}{''.join(Path(path).suffixes[-2:])}"
        stored = [file for file in store.files(spec.target, spec.target_parameters) if file.path == path]
        write(draft)
        with draft.open("rb") as content:
            digest = hashlib.file_digest(content, "sha256").hexdigest()
        draft.unlink()
        return any(store.digest(file) == digest for file in stored)

    def find(self, spec: TableSpec, paths: Sequence[str]) -> tuple[Store, list[SourceFile]]:
        """Those of the table's files that exist, in the order given, and the store to read them from."""
        assert spec.target
        store, drafts = self._store(spec), self._drafts[spec.name]
        files = {file.path: file for file in store.files(spec.target, spec.target_parameters)}
        if not any(path in drafts for path in paths):
            return store, [files[path] for path in paths if path in files]
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        for path in paths:
            _copy(store, files.get(path), drafts.get(path), folder / path.replace("..", "__").lstrip("/"))
        connection = ConnectionSpec("home", "folder", str(folder))
        scratch = open_store(connection)
        return scratch, scratch.files(DatasetSpec("drafts", "**/*", connection), {})


def _copy(store: Store, file: SourceFile | None, draft: Path | None, to: Path) -> None:
    to.parent.mkdir(parents=True, exist_ok=True)
    if draft:
        shutil.copyfile(draft, to)
    elif file:
        with store.local(file) as local:
            shutil.copyfile(local, to)


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def keeps_each_date(spec: TableSpec) -> bool:
    """Whether the table writes a file for each date."""
    return spec.target is not None and PathPattern(spec.target.path).dated


def with_original_text(reading: Reading, target: DatasetSpec, files: Sequence[SourceFile]) -> Reading:
    """Gives a reading of a target's files without the apostrophes that keep formulas from running."""
    if target.formulas == "keep" or any(format_of(file.path, target, file.path) != "csv" for file in files):
        return reading
    from metaflow_dagster.datasets.formula_escaping import UnescapedReading

    return UnescapedReading(reading)


def target_of(catalog: Catalog, connection: ConnectionSpec, path: str) -> DatasetSpec | None:
    """Finds the target that a file belongs to, if a table writes it."""
    tables = catalog.tables.values()
    return next(
        (t.target for t in tables if t.target and is_file_of(connection, path, t.target, t.target_parameters)), None
    )
