"""Checks on a delivery, mostly of files, that need to know what its table holds already."""

import re
from collections.abc import Collection, Iterator
from typing import Protocol

import polars as pl

from metaflow_dagster.conform.column_names import bare_name, listed
from metaflow_dagster.conform.expressions import names_in
from metaflow_dagster.conform.source_columns import SourceColumns
from metaflow_dagster.datasets.files import FileReading
from metaflow_dagster.delimited.headers import looks_like_data
from metaflow_dagster.delimited.layout import default_column_names
from metaflow_dagster.errors import Held, command
from metaflow_dagster.frames.names import source_field
from metaflow_dagster.frames.reading import Reading
from metaflow_dagster.ledger.history import History
from metaflow_dagster.ledger.ledger import Ledger
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.graph import reach
from metaflow_dagster.metadata.specs import ColumnSpec, Selector, TableSpec

HEADER, SPELLING = "header", "spelling"  # the guards
_CAST = re.compile(r"cast\s*\(|::", re.IGNORECASE)
_GROUPED = r"[0-9]\.[0-9]{3}\b"


def check_headers(spec: TableSpec, reading: FileReading, history: History, sensitive: bool) -> None:
    """Holds a file whose first record would be taken for its header, and add columns named after its values.

    Where the seeds name the columns, the missing names hold such a file anyway. But that message and the drift show the
    record, so a file that may be `sensitive` is checked here all the same.
    """
    is_named = bool(spec.columns) and not spec.rules and spec.on_drift != "add"
    if is_named and not sensitive:
        return
    heads = [(place, head, head.rows[head.header]) for place, head in reading.heads() if head.header is not None]
    earlier = next((load.schema for load in reversed(history.standing) if load.schema), ())
    known = {bare_name(name) for name, _, origin in earlier if origin == "data"} - {
        "",
        *default_column_names(len(earlier)),
    }
    wanted = {bare_name(s.value) for c in spec.columns for each in c.source for s in each if s.kind == "name"}
    for place, head, header in heads:
        names = set(map(bare_name, header)) - {""}
        if is_named and (names & wanted or not (known or wanted)):
            continue
        if is_named and names and not known:
            raise _no_header(spec, place, "has none of the names that columns.csv maps")
        if known and names and not names & known:
            raise _no_header(spec, place, "has none of the names that the files before it had")
        if 2 * len(names & known) <= len(names) and looks_like_data(header, head.body):
            raise _no_header(spec, place, "reads like the records below it")
        known |= names


def _no_header(spec: TableSpec, place: str, why: str) -> Held:
    return Held(
        f"{place}: the first row {why}, so the file may have no header. Deliver it with one, or set header to false "
        f"in datasets.csv. If the row is the header, run `{command('accept', spec.name)}`.",
        guard=HEADER,
    )


class Respelling(Reading, Protocol):
    """A reading that can tell which of its columns release 0.1.0 read differently."""

    def respelt(self) -> set[int]:
        """The positions of the columns that release 0.1.0 read differently."""


def check_key_spellings(
    spec: TableSpec, reading: Respelling, catalog: Catalog, ledger: Ledger, primary_key: Collection[str] = ()
) -> None:
    """Holds a delivery with a key that release 0.1.0 read differently, if rows that it loaded may have that key.

    It read `="0012"` as it is written, for one, and the member would now be added again as `0012`. Call this once the
    chunks have been read. An operator who accepts one such delivery accepts all later ones.
    """
    if any(SPELLING in load.accepted for load in ledger.history(spec.name).records):
        return
    for table, positions in _key_sources(spec, reading, catalog, ledger, primary_key):
        if names := [reading.columns[at].name for at in sorted(positions)]:
            # A reload takes in the staging of files by itself, but not that of a database.
            reloaded = [table] if isinstance(reading, FileReading) else dict.fromkeys([spec.name, table])
            raise Held(
                f"{reading.place}: values of {listed(names)} are now read differently than when release 0.1.0 loaded "
                f"{table}, so its rows could double. Run `{command('reload', *reloaded)}`. If it has no such values "
                f"yet, `{command('accept', spec.name)}` will do.",
                guard=SPELLING,
            )


def _key_sources(
    spec: TableSpec, reading: Respelling, catalog: Catalog, ledger: Ledger, primary_key: Collection[str]
) -> Iterator[tuple[str, Collection[int]]]:
    """Gives each table with rows of format 1, and the respelt source columns by which this delivery finds them.

    Rows that a reload has made again no longer count.
    """

    def is_old(table: str) -> bool:
        return any(alike[0].definition is None for alike in ledger.history(table).by_definition(newest_only=False))

    respelt, sources = reading.respelt(), SourceColumns(reading)
    if respelt and spec.load == "merge" and not spec.business_key and is_old(spec.name):
        yield spec.name, {at for at in respelt if reading.columns[at].name in primary_key}
    for column in (*spec.business_key, *spec.references):
        tables = [spec.name] * bool(column.key) + [column.references] * bool(column.references)
        for table in filter(is_old, filter(None, tables)):
            yield table, _respelt_inputs(column, spec, reading, sources, respelt)
    for table in reach([spec.name], catalog.dependents)[1:] if respelt else ():
        dependent = catalog.table(table)
        if (dependent.business_key or dependent.references) and is_old(table):
            yield table, respelt  # which of them reach its keys cannot be told through the tables between


def _respelt_inputs(
    column: ColumnSpec, spec: TableSpec, reading: Respelling, sources: SourceColumns, respelt: set[int]
) -> set[int]:
    """Finds those of a column's inputs that are now read differently, by the reader or by a cast."""
    names = names_in(column.expression, column.name, reading.place) if column.expression else ()
    selectors = [*(each for part in column.source for each in part), *(Selector("name", name) for name in names)]
    inputs = {at for selector in selectors for at in sources.matches(selector)}
    found = inputs & respelt
    if spec.dataset and spec.dataset.decimal == "," and _CAST.search(column.expression or ""):
        for chunk in reading.chunks():
            texts = (at for at in inputs if chunk[source_field(at)].dtype == pl.String)
            found |= {at for at in texts if chunk[source_field(at)].str.contains(_GROUPED).any()}
    return found
