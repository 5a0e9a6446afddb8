"""Removes a table that has left the seeds."""

from metaflow_dagster.errors import Refused, UsageError, command, suggestion
from metaflow_dagster.ledger.history import History
from metaflow_dagster.ledger.ledger import Ledger
from metaflow_dagster.loading.loader import Loader
from metaflow_dagster.loading.results import Progress
from metaflow_dagster.sources.origins import take_over_from_staging
from metaflow_dagster.sources.queries import is_query, tables_of_query
from metaflow_dagster.sources.slots import release_slot
from metaflow_dagster.tables.renaming import drop_table, forget_table


def drop(loader: Loader, table: str) -> tuple[int | None, str | None]:
    """Drops the table with all that the ledger has of it. Gives its number of rows, and what became of its slot."""
    catalog, ledger = loader.catalog, loader.ledger
    if spec := next((spec for spec in catalog.tables.values() if spec.name.casefold() == table.casefold()), None):
        raise Refused(f"{spec.place}: {spec.name} is still in the seeds. Take it out of them first.")
    if table.casefold() not in (known := ledger.tables()):
        left = sorted(set(known) - {name.casefold() for name in catalog.tables})
        others = f" These have left the seeds: {', '.join(left)}." if left else " None has left the seeds."
        raise UsageError(f"No table '{table}' has been loaded.{suggestion(table, left) or others}")
    with ledger.warehouse.locked([table], lambda text: loader.progress(Progress("waiting", table, text))):
        ledger.create()
        ledger.refresh(known)
        _refuse_if_needed(loader, table.casefold())
        rows = ledger.history(table).rows
        note = release_slot(catalog, ledger, loader.connections, table)
        with ledger.transaction():
            _hand_files_down(ledger, table)
            drop_table(ledger, table)
            forget_table(ledger, table)
    return rows, note


def _hand_files_down(ledger: Ledger, staging: str) -> None:
    """Gives the loads that came through this table the files behind them, so that those are not loaded again."""
    for name in ledger.tables():
        settled = ledger.history(name).settled
        through_it = History(load for load in settled if staging.casefold() in map(str.casefold, load.upstream))
        take_over_from_staging(ledger, through_it)
        if through_it.unsaved:
            ledger.amend(name, list(through_it.unsaved.values()))


def _refuse_if_needed(loader: Loader, table: str) -> None:
    """Refuses to drop a table that is being renamed, or that another still reads or refers to."""
    seeded = {spec.name.casefold(): spec for spec in loader.catalog.tables.values()}
    for spec in seeded.values():
        if (spec.renamed_from or "").casefold() == table:
            raise Refused(
                f"{spec.place}: {table} is being renamed to {spec.name}. Run `mfd run`, or empty renamed_from."
            )
        if any(is_query(own) and table in tables_of_query(own, loader.catalog) for own in spec.by_source):
            raise Refused(f"The query of {spec.name} reads {table}. Change it first.")
    for name in set(loader.ledger.tables()) - {table}:
        history = loader.ledger.history(name)
        stored = history.records[-1].definition if history.records else None
        if stored:
            parents = [column.get("references") for column in stored["columns"].values()]
            inputs = [stored, *stored.get("later", {}).values()] if name in seeded else []
            used = [*parents, *(read for each in inputs for read in each["source"].get("tables", ()))]
        else:
            used = list((history.layout or {}).get("references", {}).values())
        if table in used:
            first = command("run", name) if name in seeded else command("drop", name)
            raise Refused(f"{name} still refers to {table}. Run `{first}` first. Nothing was changed.")
