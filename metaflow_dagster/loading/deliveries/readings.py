"""Opens a delivery for reading."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import polars as pl

from metaflow_dagster.datasets.files import read_files
from metaflow_dagster.errors import Held
from metaflow_dagster.frames.dtypes import type_of
from metaflow_dagster.frames.names import RECORD, source_field
from metaflow_dagster.frames.reading import Reading, SourceColumn
from metaflow_dagster.frames.spool import Spool
from metaflow_dagster.loading.deliveries.delivery import Delivery
from metaflow_dagster.loading.deliveries.sources import Sources
from metaflow_dagster.loading.ledger.records import Load
from metaflow_dagster.loading.outputs import Outputs
from metaflow_dagster.loading.tables.table import live_rows
from metaflow_dagster.loading.tables.work import Work
from metaflow_dagster.merge.fields import KEY, LOAD_ID, UNKNOWN_KEY
from metaflow_dagster.metadata.placeholders import fill_known, fill_sql, placeholder_names
from metaflow_dagster.metadata.specs import DatasetSpec, TableSpec
from metaflow_dagster.warehouse.base import Condition


@dataclass
class Spooled:
    """A reading of a source that can be read only once, or not while other things are."""

    place: str
    columns: tuple[SourceColumn, ...]
    spool: Spool

    def chunks(self) -> Iterator[pl.DataFrame]:
        return iter(self.spool)

    def locate(self, records: Sequence[int]) -> list[str]:
        return [f"{self.place}, row {record + 1}" for record in records]


@dataclass
class Opener:
    work: Work
    sources: Sources
    outputs: Outputs
    stack: ExitStack
    primary_key: tuple[str, ...] = ()
    digests: Mapping[str, str] = field(default_factory=dict)

    def spool(self) -> Spool:
        return self.stack.enter_context(Spool(self.work.catalog.settings.home / ".mfd" / "work"))

    def files(self, spec: TableSpec, delivery: Delivery) -> Reading:
        """The caller's stack checks, on closing, that the files did not change meanwhile."""
        assert spec.dataset
        store = self.sources.store(spec.dataset)
        return self.stack.enter_context(read_files(store, delivery.files, spec.dataset, _expected(spec)))

    def database(self, spec: TableSpec, since: tuple[str, object] | None) -> Reading:
        assert spec.dataset
        parameters = {**self.sources.parameters, **spec.parameters}
        with self.sources.databases.read(spec.dataset, parameters, spec.where, since) as reading:
            self.primary_key, spool = reading.primary_key, self.spool()
            for chunk in reading.chunks():
                spool.append(chunk)
            return Spooled(reading.place, reading.columns, spool)

    def query(self, spec: TableSpec) -> Reading:
        assert spec.dataset
        sql = _warehouse_sql(spec.dataset, {**self.sources.parameters, **spec.parameters})
        spool, schema = self.spool(), pl.Schema()
        for chunk in self.work.warehouse.query(sql):
            schema = chunk.schema
            spool.append(_numbered(chunk, spool.rows))
        columns = tuple(SourceColumn(name, type_of(dtype)) for name, dtype in schema.items())
        return Spooled(spec.dataset.path, columns, spool)

    def table(self, source: TableSpec, delivery: Delivery) -> Reading:
        history = self.work.ledger.history(source.name)
        if delivery.one_load:
            loads = [history.by_id[delivery.upstream[source.name]]]
        else:
            loads = (
                history.newest_by_scope(self.work.redo.loads)
                if source.load in ("replace", "consolidate")
                else history.standing
            )
        return self._written(source, loads) if source.target else self._stored(source, loads, delivery.one_load)

    def _stored(self, source: TableSpec, loads: list[Load], one_load: bool) -> Reading:
        table = self.work.table(source.name)
        fields = [name for name in table.design.names if name == KEY or name.startswith(".")]
        if source.load != "merge":  # a column that the delivery lacked is missing here too, and not just NULL
            given = {
                table.history.renamer(load.id, table.design.renamed)(f) for load in loads for f in load.fields or ()
            }
            fields = [name for name in fields if name == KEY or name in given or name in table.columns]
        where = [Condition(LOAD_ID, "=", loads[0].id)] if one_load else live_rows(table.layout.versioned)
        where += [Condition(KEY, "!=", UNKNOWN_KEY)] if table.has_surrogate else []
        spool = self.spool()
        for chunk in table.stored.stream(fields, where, [KEY] if table.has_surrogate else []):
            spool.append(_numbered(chunk, spool.rows))
        columns = tuple(SourceColumn(table.design.names[name], table.design.types[name]) for name in fields)
        return Spooled(source.name, columns, spool)

    def _written(self, source: TableSpec, loads: list[Load]) -> Reading:
        assert source.target
        paths = list(dict.fromkeys(load.output for load in loads if load.output))
        store, files = self.outputs.find(source, paths)
        if len(files) < len(paths):
            gone = [path for path in paths if path not in {file.path for file in files}]
            raise Held(
                f"{gone[0]}, which {source.name} wrote, is gone. Write it again with `mfd reload {source.name}`."
            )
        plain = [replace(file, parameters={}, date=None) for file in files]
        return self.stack.enter_context(read_files(store, plain, source.target))


def _numbered(chunk: pl.DataFrame, start: int) -> pl.DataFrame:
    chunk.columns = [source_field(position) for position in range(chunk.width)]
    return chunk.with_columns(pl.int_range(start, start + chunk.height, dtype=pl.Int64, eager=True).alias(RECORD))


def _expected(spec: TableSpec) -> list[str]:
    selectors = (s for column in spec.columns for alternatives in column.source for s in alternatives)
    return [selector.value for selector in selectors if selector.kind == "name"]


def _warehouse_sql(dataset: DatasetSpec, parameters: Mapping[str, str]) -> str:
    if missing := placeholder_names(dataset.query or dataset.path) - set(parameters):
        name = min(missing)
        raise Held(f"{dataset.place}: {{{name}}} has no value. Give one in `parameters`, or with --param {name}=VALUE.")
    if dataset.query is None:
        path = fill_known(dataset.path.replace('"', ""), parameters)
        return "select * from " + ".".join('"{}"'.format(part.replace('"', '""')) for part in path.split(".", 1))
    return fill_sql(dataset.query, parameters)
