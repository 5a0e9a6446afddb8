"""File targets. A file is staged under a hidden name, committed to the ledger, and only then given its own."""

import hashlib
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from metaflow_dagster.datasets.stores import open_store
from metaflow_dagster.datasets.stores.base import SourceFile, Store
from metaflow_dagster.loading.deliveries.sources import Sources
from metaflow_dagster.loading.ledger.format import COLUMNS, RENAMES, frame
from metaflow_dagster.loading.ledger.ledger import of_table
from metaflow_dagster.metadata.specs import ConnectionSpec, DatasetSpec, TableSpec
from metaflow_dagster.warehouse.base import Warehouse


class Outputs:
    """While `drafting`, as `plan` and `reload` do in their one transaction, files go to a scratch folder instead."""

    def __init__(self, sources: Sources, drafting: bool = False) -> None:
        self._sources = sources
        self._folder = Path(sources.enter_context(tempfile.TemporaryDirectory())) if drafting else None
        self._drafts: dict[str, tuple[TableSpec, dict[str, Path]]] = {}

    def _store(self, spec: TableSpec) -> Store:
        assert spec.target
        return self._sources.store(spec.target)

    def write(self, warehouse: Warehouse, spec: TableSpec, path: str, write: Callable[[Path], object]) -> None:
        if self._folder:
            drafts = self._drafts.setdefault(spec.name, (spec, {}))[1]
            name = f"{_short_hash(spec.name + path)}{''.join(Path(path).suffixes[-2:])}"
            drafts[path] = self._folder / name
            write(drafts[path])
            return
        hidden = f".mfd-{_short_hash(path)}.tmp"
        with self._store(spec).stage(path, hidden) as local:
            write(local)
        warehouse.insert(RENAMES, frame(RENAMES, [(spec.name.casefold(), path, hidden)]))

    def stage_drafts(self, warehouse: Warehouse) -> list[TableSpec]:
        """Stages all that was drafted, and gives the tables to `publish` after the commit."""
        self._folder = None
        for spec, drafts in self._drafts.values():
            for path, draft in drafts.items():
                self.write(warehouse, spec, path, lambda local, draft=draft: shutil.copyfile(draft, local))  # type: ignore[misc]
        return [spec for spec, _ in self._drafts.values()]

    def publish(self, warehouse: Warehouse, spec: TableSpec) -> None:
        """Renames the files that committed loads have staged, be it just now or before a crash."""
        if spec.target and not self._folder:
            staged = warehouse.read(RENAMES, COLUMNS[RENAMES], [of_table(spec.name)])
            for _, path, hidden in staged.iter_rows():
                self._store(spec).publish(path, hidden)
            if not staged.is_empty():
                warehouse.delete(RENAMES, [of_table(spec.name)])

    def exists(self, spec: TableSpec, path: str) -> bool:
        return path in self._drafts.get(spec.name, (spec, {}))[1] or self._store(spec).exists(path)

    def find(self, spec: TableSpec, paths: Sequence[str]) -> tuple[Store, list[SourceFile]]:
        """Those of the table's files that exist, in the order given, and the store to read them from."""
        assert spec.target
        store, drafts = self._store(spec), self._drafts.get(spec.name, (spec, {}))[1]
        files = {file.path: file for file in store.files(spec.target, spec.target_parameters)}
        if not any(path in drafts for path in paths):
            return store, [files[path] for path in paths if path in files]
        assert self._folder
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        for path in paths:
            self._copy(store, files.get(path), drafts.get(path), folder / path.replace("..", "__").lstrip("/"))
        connection = ConnectionSpec("home", "folder", str(folder))
        scratch = open_store(connection)
        return scratch, scratch.files(DatasetSpec("drafts", "**/*", connection), {})

    @staticmethod
    def _copy(store: Store, file: SourceFile | None, draft: Path | None, to: Path) -> None:
        to.parent.mkdir(parents=True, exist_ok=True)
        if draft:
            shutil.copyfile(draft, to)
        elif file:
            with store.local(file) as local:
                shutil.copyfile(local, to)


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
