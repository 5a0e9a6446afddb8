"""Queries on the `warehouse` connection as sources."""

from collections.abc import Iterator, Mapping, Sequence

import polars as pl

from metaflow_dagster.errors import Held
from metaflow_dagster.frames.dtypes import type_of
from metaflow_dagster.frames.names import source_field
from metaflow_dagster.frames.reading import Reading, SourceColumn, SpooledReading, as_chunk
from metaflow_dagster.ledger.records import Load
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.lineage import tables_read_by, warehouse_dialect
from metaflow_dagster.metadata.name_checks import VIEW_SUFFIX
from metaflow_dagster.metadata.placeholders import fill_known, fill_sql, placeholder_names
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.metadata.sql import double_quoted, quoted_table, tables_read, without_semicolon
from metaflow_dagster.sources.base import Delivery, OpenDelivery
from metaflow_dagster.sources.databases import PolledSource
from metaflow_dagster.sources.origins import origins
from metaflow_dagster.sources.query_faults import held_if_it_fails, hold_if_view_hides_sensitive, query_place
from metaflow_dagster.sources.repeats import digest_of
from metaflow_dagster.sources.upstream import ContentSource
from metaflow_dagster.warehouse.seed_queries import run_seed_query


class QuerySource(PolledSource):
    """A warehouse query that reads none of the seeds' tables, and so is polled like a database."""

    def open(self, opened: OpenDelivery) -> Reading:
        return self._read(opened)

    def _read(self, opened: OpenDelivery, since: object = None) -> Reading:
        place, spool, schema = query_place(self.spec, self.connections.parameters), opened.spool(), pl.Schema()
        hold_if_view_hides_sensitive(self.spec, place, self.context)
        for chunk in self._result(since=since):
            schema = chunk.schema
            spool.append(as_chunk(chunk, spool.rows))
        columns = tuple(SourceColumn(name, type_of(dtype)) for name, dtype in schema.items())
        return SpooledReading(place, columns, spool)

    def _chunks_again(
        self, first: Reading, watermark: object, positions: Sequence[int] | None = None, only_new: bool = False
    ) -> Iterator[pl.DataFrame]:
        """Gives the first reading again. The query gave all its rows then, so none has been written since."""
        return iter(()) if only_new else first.chunks()

    def _result(self, columns: Sequence[str] = (), since: object = None) -> Iterator[pl.DataFrame]:
        """Run the query, and turn the dataset's `null_values` into NULL.

        It may be limited to some columns, or to the rows from a load id on.
        """
        assert self.spec.dataset
        text, null_values = pl.col(pl.String), self.spec.dataset.null_values
        sql, settings = query_text(self.spec, self.connections.parameters), self.catalog.settings
        if columns or isinstance(since, int):
            mark = double_quoted(settings.audit_columns["load_id"])
            sql = (
                f"select {', '.join(map(double_quoted, columns)) or '*'} "
                f"from (\n{without_semicolon(sql, warehouse_dialect(settings)[0])}\n) as result"
            ) + (f" where {mark} >= {since} or {mark} is null" if isinstance(since, int) else "")
        with held_if_it_fails(self.spec, sql, self.context):
            for chunk in run_seed_query(self.ledger.warehouse, settings, sql):
                yield chunk.with_columns(pl.when(~text.is_in(null_values)).then(text)) if null_values else chunk


class TableQuerySource(ContentSource, QuerySource):
    """A warehouse query over the seeds' tables. Its result is a delivery whenever one of them has changed."""

    def open(self, opened: OpenDelivery) -> Reading:
        reading = self._read(opened, self._watermark(opened.delivery).since[1] if self._is_marked_by_load_id else None)
        if self._reads_more:
            opened.record.digest = digest_of(reading.chunks(), len(reading.columns))
        return reading

    @property
    def _is_marked_by_load_id(self) -> bool:
        return self.spec.watermark == self.catalog.settings.audit_columns["load_id"] and not self._reads_more

    def _chunks_again(
        self, first: Reading, watermark: object, positions: Sequence[int] | None = None, only_new: bool = False
    ) -> Iterator[pl.DataFrame]:
        """Runs the query again for all its rows, if the first read took only the changed ones.

        By load id, only the changed rows were read. The query's tables are locked, so it gives the same again.
        """
        if only_new or not self._is_marked_by_load_id:
            yield from super()._chunks_again(first, watermark, positions, only_new)
            return
        fields = {source_field(read): source_field(at) for read, at in enumerate(positions or ())}
        records = 0
        for chunk in self._result([first.columns[at].name for at in positions or ()]):
            yield as_chunk(chunk, records).rename(fields)
            records += chunk.height

    @property
    def _reads_more(self) -> bool:
        return changes_unseen(self.spec, self.catalog, self.connections.parameters)

    @property
    def _reads_outside_tables(self) -> bool:
        return changes_unseen(self.spec, self.catalog, {})

    def _has_other_changes(self) -> bool:
        """Runs the query, as often as a database would be read, to see whether it now gives other rows."""
        name, memo = self.spec.name, self.context.memo
        due = not self.reload.tables and (self.ledger.hold(name) or self._is_due())
        if not (due and self._reads_more):
            return False
        if name not in memo:
            memo[name] = digest_of(self._result())
        return bool(memo[name] != self.history.settled[-1].digest)

    def lost(self, loads: Sequence[Load]) -> list[tuple[Load, str]]:
        """A load cannot be made again if its date came from a table that the query no longer reads."""
        lost = {load.id: (load, needs) for load, needs in super().lost(loads)}
        histories = map(self.ledger.history, self.catalog.sources(self.spec.name))
        dates = {load.date for history in histories for load in history.standing}
        for load in loads:
            if load.date and load.date not in dates and self._had_other_tables(load) and not self._comes_again(load):
                lost.setdefault(load.id, (load, f"{load.delivery}, from a table that its query no longer reads"))
        return list(lost.values())

    def _comes_again(self, load: Load) -> bool:
        """Whether today's tables have the files of the load's own date."""
        files = {p: d for o in origins(self.ledger, load) if o.date == load.date for p, (d, _) in o.files.items()}
        return bool(files) and self.can_give(files, load.date)

    def _as_due(self, delivery: Delivery) -> Delivery:
        return self._read_again(delivery) if self.spec.watermark else super()._as_due(delivery)

    def held_delivery(self, name: str) -> Delivery | None:
        return None


def is_query(spec: TableSpec) -> bool:
    return spec.dataset is not None and spec.dataset.connection.kind == "warehouse"


def query_text(spec: TableSpec, run: Mapping[str, str]) -> str:
    """Gives the dataset's query with its parameters filled in, or one that selects all of the table that it names."""
    assert spec.dataset
    dataset, parameters = spec.dataset, {**run, **spec.parameters}
    if missing := placeholder_names(dataset.query or dataset.path) - set(parameters):
        name = min(missing)
        raise Held(f"{dataset.place}: {{{name}}} has no value. Give one in `parameters`, or with --param {name}=VALUE.")
    if dataset.query is None:
        return "select * from " + quoted_table(fill_known(dataset.path.replace('"', ""), parameters))
    return fill_sql(dataset.query, parameters)


def is_polled(spec: TableSpec, catalog: Catalog) -> bool:
    """Whether it is a query that must be asked for news, as a database is."""
    return is_query(spec) and (not catalog.sources(spec.name) or changes_unseen(spec, catalog, {}))


def changes_unseen(spec: TableSpec, catalog: Catalog, run: Mapping[str, str]) -> bool:
    """Whether a query over the catalog's tables also depends on something of which the ledger knows nothing."""
    if not (is_query(spec) and spec.dataset and spec.dataset.query and catalog.sources(spec.name)):
        return False
    if unset := placeholder_names(spec.dataset.query) - set(spec.parameters):
        return unset <= set(run)
    dialect, default = warehouse_dialect(catalog.settings)
    read = {f"{schema or default}.{name}".casefold() for schema, name in tables_read(query_text(spec, run), dialect)}
    known = {name.casefold() + suffix for name in catalog.sources(spec.name) for suffix in ("", VIEW_SUFFIX)}
    return not read <= known


def tables_of_query(spec: TableSpec, catalog: Catalog) -> set[str]:
    """Names the tables that a warehouse query reads, in lower case, whether or not the seeds have them."""
    assert spec.dataset
    return {
        name.casefold().removesuffix(VIEW_SUFFIX)
        for name in tables_read_by(spec.dataset, spec.parameters, catalog.settings)
    }
