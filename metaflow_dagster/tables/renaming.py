"""Renames a table in the warehouse and throughout the ledger, or takes it out of both."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from metaflow_dagster.errors import Held, command, suggestion
from metaflow_dagster.ledger.copies import Copies
from metaflow_dagster.ledger.ledger import Ledger
from metaflow_dagster.ledger.records import Load
from metaflow_dagster.metadata.name_checks import VIEW_SUFFIX
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.tables.definition import with_tables_renamed
from metaflow_dagster.tables.journal import journal_name
from metaflow_dagster.tables.layout import FILE, StoredLayout
from metaflow_dagster.warehouse.schema_changes import DropTable, DropView, RenameTable


def rename_table(ledger: Ledger, former: str, spec: TableSpec) -> list[str]:
    """Gives the table its new name, with its journal, keys, erasures and holds. Gives the DDL that it ran."""
    if ledger.history(spec.name).records:
        raise Held(
            f"{spec.place}: {spec.name} is renamed from {former}, but both have been loaded. Empty renamed_from; or "
            f"take {spec.name} out of the seeds, run `{command('drop', spec.name)}`, and put it back."
        )
    warehouse, ddl = ledger.warehouse, []
    if warehouse.describe(former) is not None and (ledger.history(former).layout or {}).get("load") != FILE:
        if warehouse.describe(spec.name) is not None:
            raise Held(
                f"{spec.place}: {former} cannot become {spec.name}, which is there already. Drop or rename that."
            )
        warehouse.alter(change := RenameTable(former, spec.name))
        ddl.append(str(change))
    if warehouse.describe(journal_name(former)) is not None:
        warehouse.alter(RenameTable(journal_name(former), journal_name(spec.name)))
    ledger.rename(former, spec.name)
    Copies(warehouse).rename(former, spec.name)
    _in_every_record(ledger, lambda load: _follow_renaming(load, former, spec.name))
    return ddl


def hold_if_misspelt(ledger: Ledger, spec: TableSpec, seeded: Iterable[str]) -> None:
    """Holds a table that would start afresh, without its keys and erasures, only because `renamed_from` has a typo."""
    if spec.renamed_from and not ledger.history(spec.name).records:
        left = sorted(set(ledger.tables()) - {name.casefold() for name in seeded})
        if hint := suggestion(spec.renamed_from, left):
            raise Held(
                f"{spec.place}: {spec.name} is renamed from {spec.renamed_from}, which was never loaded.{hint} "
                "Mend renamed_from, or empty it to start a new table."
            )


def follow_respelling(ledger: Ledger, spec: TableSpec, sources: Sequence[str]) -> None:
    """Makes the table's records follow a source table whose name the seeds now write in another case."""
    history, spellings = ledger.history(spec.name), {name.casefold(): name for name in sources}
    for former in list(history.last.upstream) if history.last else ():
        if (name := spellings.get(former.casefold(), former)) != former:
            for load in history.records:
                _follow_renaming(load, former, name)
            ledger.amend(spec.name, history.records)


def drop_table(ledger: Ledger, table: str) -> None:
    """Drops the table, its view and its journal. Its records stay: `forget_table` deletes those."""
    warehouse, layout = ledger.warehouse, ledger.history(table).layout or {"load": FILE}
    if layout.get("view"):
        warehouse.alter(DropView(table + VIEW_SUFFIX))
    for name in [table] * (layout["load"] != FILE) + [journal_name(table)]:
        if warehouse.describe(name) is not None:
            warehouse.alter(DropTable(name))


def forget_table(ledger: Ledger, table: str) -> None:
    """Deletes all that the ledger has of a table. A table that takes its name later is another to its old children."""
    ledger.forget(table)
    Copies(ledger.warehouse).forget(table)
    _in_every_record(ledger, lambda load: _follow_renaming(load, table, f"{table} (dropped)"))


def _in_every_record(ledger: Ledger, change: Callable[[Load], None]) -> None:
    """Applies `change` to every record of every table, and stores those of the tables where it altered one."""

    def mentions(load: Load) -> tuple[Any, ...]:
        return load.source, load.upstream, load.referrers, load.definition, load.layout

    for table in ledger.tables():
        records = ledger.history(table).records
        before = list(map(mentions, records))
        for load in records:
            change(load)
        if before != list(map(mentions, records)):
            ledger.amend(table, records)


def _follow_renaming(load: Load, former: str, name: str) -> None:
    """Rewrites all that one record says of the table `former` to its new name."""

    def renamed(table: str) -> str:
        return name if table.casefold() == former.casefold() else table

    for source in load.upstream:
        if renamed(source) != source:
            load.delivery = load.delivery.replace(source, name)
    load.upstream = {" -> ".join(map(renamed, key.split(" -> "))): each for key, each in load.upstream.items()}
    load.source = renamed(load.source).casefold()
    load.referrers = load.referrers and [renamed(child).casefold() for child in load.referrers]
    load.definition = load.definition and with_tables_renamed(load.definition, {former: name})
    load.layout = load.layout and StoredLayout(**load.layout).with_parents_renamed({former: name}).stored()
