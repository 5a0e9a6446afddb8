"""Opens a delivery for reading."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from shlex import quote

import polars as pl

from metaflow_dagster.datasets.files import read_files
from metaflow_dagster.errors import Held
from metaflow_dagster.frames.dtypes import type_of
from metaflow_dagster.frames.names import value_field
from metaflow_dagster.frames.reading import Reading, SourceColumn
from metaflow_dagster.frames.spool import Spool
from metaflow_dagster.loading.deliveries.delivery import Delivery
from metaflow_dagster.loading.deliveries.queries import query_text
from metaflow_dagster.loading.deliveries.sources import Sources
from metaflow_dagster.loading.deliveries.spooled import Spooled, as_chunk
from metaflow_dagster.loading.ledger.records import Load
from metaflow_dagster.loading.outputs import Outputs
from metaflow_dagster.loading.tables.children import unknown_field
from metaflow_dagster.loading.tables.table import Table, live_rows
from metaflow_dagster.loading.tables.work import Work
from metaflow_dagster.merge.fields import KEY, LOAD_ID, UNKNOWN_KEY
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.warehouse.base import Condition


@dataclass
class Opener:
    work: Work
    sources: Sources
    outputs: Outputs
    stack: ExitStack
    primary_key: tuple[str, ...] = ()
    digests: Callable[[], dict[str, str]] = dict  # of the files, once they have been read

    def spool(self) -> Spool:
        return self.stack.enter_context(Spool(self.work.catalog.settings.home / ".mfd" / "work"))

    def files(self, spec: TableSpec, delivery: Delivery) -> Reading:
        """The caller's stack checks, on closing, that the files did not change meanwhile."""
        assert spec.dataset
        store = self.sources.store(spec.dataset)
        reading = self.stack.enter_context(read_files(store, delivery.files, spec.dataset, _expected(spec)))
        self.digests = reading.digests
        return reading

    def database(self, spec: TableSpec, since: tuple[str, object] | None) -> Reading:
        assert spec.dataset
        parameters = {**self.sources.parameters, **spec.parameters}
        reading = self.stack.enter_context(self.sources.databases.read(spec.dataset, parameters, spec.where, since))
        self.primary_key = reading.primary_key
        return reading

    def query(self, spec: TableSpec) -> Reading:
        assert spec.dataset
        spool, schema = self.spool(), pl.Schema()
        for chunk in self.work.warehouse.query(query_text(spec, self.sources.parameters)):
            schema = chunk.schema
            spool.append(as_chunk(chunk, spool.rows))
        columns = tuple(SourceColumn(name, type_of(dtype)) for name, dtype in schema.items())
        return Spooled(spec.dataset.path, columns, spool)

    def table(self, source: TableSpec, delivery: Delivery) -> Reading:
        history = self.work.ledger.history(source.name)
        if delivery.one_load:
            loads = [history.by_id[delivery.upstream[source.name]]]
        elif source.load in ("replace", "consolidate"):
            loads = history.newest_by_scope(self.work.redo.loads)
        else:
            loads = history.standing
        return self._written(source, loads) if source.target else self._stored(source, loads, delivery.one_load)

    def _stored(self, source: TableSpec, loads: list[Load], one_load: bool) -> Reading:
        table = self.work.table(source.name)
        fields = _fields(table, loads)
        where = [Condition(LOAD_ID, "=", loads[0].id)] if one_load else live_rows(table.layout.versioned)
        where += [Condition(unknown, "!=", UNKNOWN_KEY)] if (unknown := unknown_field(self.work, table)) else []
        spool = self.spool()
        for chunk in table.stored.stream(fields, where, [KEY] if table.has_surrogate else []):
            spool.append(as_chunk(chunk, spool.rows))
        columns = tuple(SourceColumn(table.design.names[name], table.design.types[name]) for name in fields)
        return Spooled(source.name, columns, spool)

    def _written(self, source: TableSpec, loads: list[Load]) -> Reading:
        assert source.target
        paths = list(dict.fromkeys(load.output for load in loads if load.output))
        store, files = self.outputs.find(source, paths)
        if len(files) < len(paths):
            gone = [path for path in paths if path not in {file.path for file in files}]
            raise Held(
                f"{gone[0]}, which {source.name} wrote, is gone. Write it again with `mfd reload {quote(source.name)}`."
            )
        plain = [replace(file, parameters={}, date=None) for file in files]
        return self.stack.enter_context(read_files(store, plain, source.target))


def _fields(table: Table, loads: list[Load]) -> list[str]:
    """A column that the table is no longer given stays in it, but is missing to its dependents, not NULL or stale."""
    fields = [name for name in table.design.names if name == KEY or name.startswith(".")]
    spec = table.spec
    if spec.load == "merge" and (spec.rules or spec.on_drift == "add"):
        return fields
    rename = table.history.renamer
    loads = loads[-1:] if spec.load == "merge" else loads
    given = {rename(load.id, table.design.renamed)(field) for load in loads for field in load.fields or ()}
    dropped = set(table.layout.types) - given - {value_field(column.name) for column in spec.columns}
    return [name for name in fields if name not in dropped]


def _expected(spec: TableSpec) -> list[str]:
    selectors = (s for column in spec.columns for alternatives in column.source for s in alternatives)
    return [selector.value for selector in selectors if selector.kind == "name"]
