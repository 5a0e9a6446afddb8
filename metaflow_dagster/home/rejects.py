"""Quarantined rows, newest load first, with sensitive values masked."""

import json
from collections.abc import Collection, Iterator
from itertools import islice

from metaflow_dagster.frames.names import UNPARSED
from metaflow_dagster.home.results import Reject
from metaflow_dagster.loading.ledger.format import COLUMNS, REJECTS
from metaflow_dagster.loading.ledger.ledger import Ledger, of_table
from metaflow_dagster.loading.ledger.records import Load
from metaflow_dagster.loading.rebinding import sensitive_sources
from metaflow_dagster.loading.writing.tally import MASK
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.warehouse.base import Condition


def rejects(catalog: Catalog, ledger: Ledger, table: str | None, limit: int) -> tuple[Reject, ...]:
    specs = [catalog.table(table)] if table else catalog.tables.values()
    loads = [(load, spec) for spec in specs for load in ledger.history(spec.name).standing if load.counts.rejected]
    newest_first = sorted(loads, key=lambda pair: -pair[0].id)
    return tuple(islice((row for load, spec in newest_first for row in _of_load(catalog, ledger, spec, load)), limit))


def _of_load(catalog: Catalog, ledger: Ledger, spec: TableSpec, load: Load) -> Iterator[Reject]:
    where = [of_table(spec.name), Condition("load_id", "=", load.id)]
    rows = ledger.warehouse.read(REJECTS, COLUMNS[REJECTS], where)
    line = rows["place"].str.extract(r"(\d+)$").str.to_integer(strict=False)
    hidden = sensitive_sources(catalog, spec, load.schema or ())
    secret = {column.name.casefold() for column in spec.columns if column.sensitive}
    for row in rows.sort(rows["place"].str.replace(r"\d+$", ""), line).iter_rows(named=True):
        raw = json.loads(row["raw"] or "{}")
        masked = (row["column_name"] or "").casefold() in secret
        reason = _without(row["reason"], [raw.get(name) for name in hidden]) if masked else row["reason"]
        yield Reject(spec.name, load.id, row["place"], row["column_name"], reason, _masked(raw, hidden))


def _masked(raw: dict[str, str | None], hidden: Collection[str]) -> dict[str, str | None]:
    """A record that could not be split may have a sensitive value anywhere."""
    secret = {*hidden, UNPARSED} if hidden else ()
    return {name: MASK if name in secret and value is not None else value for name, value in raw.items()}


def _without(reason: str, values: list[str | None]) -> str:
    """The column may have become sensitive after the reason was written."""
    for value in filter(None, values):
        reason = reason.replace(f"'{value}'", MASK)
    return reason
