"""`mfd rejects`: reads the quarantined rows."""

import json
from collections.abc import Iterator
from itertools import islice

from metaflow_dagster.home.results import Reject
from metaflow_dagster.ledger.format import COLUMNS, REJECTS
from metaflow_dagster.ledger.ledger import Ledger, of_table
from metaflow_dagster.ledger.records import Load
from metaflow_dagster.loading.load import writer_for
from metaflow_dagster.loading.rebinding import sensitive_sources
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.secrets import MASK
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.tables.erasures import raw_without, reason_without
from metaflow_dagster.tables.sensitivity import sensitivity
from metaflow_dagster.warehouse.base import Condition


def loads_with_rejects(ledger: Ledger, spec: TableSpec) -> list[Load]:
    """Lists the table's loads whose rejected rows are still in quarantine."""
    return writer_for(spec).quarantining(ledger.history(spec.name))


def rejects(catalog: Catalog, ledger: Ledger, table: str | None, limit: int) -> tuple[Reject, ...]:
    """Returns up to `limit` quarantined rows, newest load first, with sensitive values masked."""
    specs = [catalog.table(table)] if table else catalog.tables.values()
    loads = [(load, spec) for spec in specs for load in loads_with_rejects(ledger, spec)]
    newest_first = sorted(loads, key=lambda pair: -pair[0].id)
    return tuple(islice((row for load, spec in newest_first for row in _of_load(catalog, ledger, spec, load)), limit))


def _of_load(catalog: Catalog, ledger: Ledger, spec: TableSpec, load: Load) -> Iterator[Reject]:
    """Yields one load's quarantined rows in the order of their files and lines, with sensitive values masked."""
    rows = ledger.warehouse.read(REJECTS, COLUMNS[REJECTS], [of_table(spec.name), Condition("load_id", "=", load.id)])
    file, line = rows["place"].str.replace(r"\d+$", ""), rows["place"].str.extract(r"(\d+)$").str.to_integer()
    hidden = sensitive_sources(catalog, ledger, spec.for_source(load.source), load.schema or ())
    columns = sensitivity(catalog, ledger).applied(spec.name, spec.columns)
    computed = {column.name for column in columns if column.sensitive and column.expression}
    for place, column, reason, text in (
        rows.sort(file, line).select("place", "column_name", "reason", "raw").iter_rows()
    ):
        raw = json.loads(text or "{}")
        if column in computed and MASK not in reason:  # it became sensitive later, and its value is not among the raw
            reason = f"'{column}' is '{MASK}', which was bad."
        yield Reject(
            spec.name, load.id, place, column, reason_without(reason, raw, hidden), raw_without(raw, hidden, MASK)
        )
