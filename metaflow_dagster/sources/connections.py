"""A run's connections: each folder is listed once, and each file hashed once."""

import time
from collections.abc import Mapping
from contextlib import ExitStack
from threading import Lock
from typing import TYPE_CHECKING

from metaflow_dagster.datasets.stores import open_store
from metaflow_dagster.datasets.stores.base import SourceFile, Store
from metaflow_dagster.errors import Held
from metaflow_dagster.metadata.placeholders import fill_known
from metaflow_dagster.metadata.specs import DatasetSpec, TableSpec

if TYPE_CHECKING:
    from metaflow_dagster.datasets.databases import Databases
    from metaflow_dagster.datasets.python.calling import Functions

# A file this young may yet change again within its file system's clock tick, and keep its signature.
_SETTLING_SECONDS = 2


class Connections(ExitStack):
    """Opens a run's stores, databases and Python functions when first needed, and closes them at its end."""

    def __init__(self, parameters: Mapping[str, str]) -> None:
        super().__init__()
        self.parameters = parameters
        self._stores: dict[str, Store] = {}
        self._listings: dict[str, dict[str, tuple[float, list[SourceFile]]]] = {}  # by table and source
        self._digests: dict[tuple[str, str, str], str] = {}
        self._databases: Databases | None = None
        self._functions: Functions | None = None
        self._lock = Lock()

    def store(self, dataset: DatasetSpec) -> Store:
        name = dataset.connection.name
        return self._stores.get(name) or self._stores.setdefault(name, open_store(dataset.connection))

    def files(self, spec: TableSpec) -> list[SourceFile]:
        """Lists the table's files. The run's parameters choose among them, and remain source columns."""
        assert spec.dataset
        listings = self._listings.setdefault(spec.name, {})
        if spec.source_name not in listings:
            listed_at, files = time.time(), self.store(spec.dataset).files(spec.dataset, spec.parameters)
            for name, value in self.parameters.items():
                files = [file for file in files if file.parameters.get(name, value) == value]
            listings[spec.source_name] = listed_at, files
        return listings[spec.source_name][1]

    def forget(self, spec: TableSpec) -> None:
        """Drops the table's listing, so that its folder is listed again."""
        self._listings.pop(spec.name, None)

    def digest(self, spec: TableSpec, file: SourceFile) -> str:
        assert spec.dataset
        identity = spec.dataset.connection.name, file.path, file.signature
        if identity not in self._digests:
            self._digests[identity] = self.store(spec.dataset).digest(file)
        return self._digests[identity]

    def mark(self, spec: TableSpec, file: SourceFile, digest: str | None = None) -> list[str]:
        """What the ledger keeps of a file: its digest, and its signature if that can stand in for the digest."""
        assert spec.dataset
        if digest:
            self._digests[spec.dataset.connection.name, file.path, file.signature] = digest
        settled = self._listings[spec.name][spec.source_name][0] - file.modified > _SETTLING_SECONDS
        return [self.digest(spec, file), file.signature if settled else ""]

    @property
    def databases(self) -> "Databases":
        with self._lock:
            if self._databases is None:
                from metaflow_dagster.datasets.databases import Databases

                self._databases = Databases()
                self.callback(self._databases.close)
            return self._databases

    @property
    def functions(self) -> "Functions":
        with self._lock:
            if self._functions is None:
                from metaflow_dagster.datasets.python.calling import Functions

                self._functions = self.enter_context(Functions())
            return self._functions


def refuse_case_collisions(spec: TableSpec, connections: Connections) -> None:
    """Holds a wildcard's table that its source has under several names, which differ only in case."""
    if spec.case_collisions:
        raise Held(
            f"{' and '.join(_place(spec, name, connections) for name in spec.case_collisions)} would load into "
            f"one table, {spec.name}, since their names differ only in case. Rename one. Or add a row for "
            f"{spec.name} to tables.csv with table=NAME in 'parameters', and load the other by another name."
        )


def _place(spec: TableSpec, name: str, connections: Connections) -> str:
    assert spec.dataset
    dataset, parameters = spec.dataset, {**spec.parameters, "table": name}
    files = connections.store(dataset).files(dataset, parameters) if dataset.holds_files else []
    return connections.store(dataset).place(files[-1].path) if files else fill_known(dataset.path, parameters)
