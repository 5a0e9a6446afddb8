"""The commands that resolve a hold, repair tables or maintain the warehouse."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

import click

from metaflow_dagster.cli import progress
from metaflow_dagster.cli.invocation import Invocation, param_option, select_argument, table_argument
from metaflow_dagster.cli.reports import repairs, runs
from metaflow_dagster.errors import UsageError

commands = click.Group()


@commands.command()
@table_argument
@param_option
@click.pass_obj
def accept(call: Invocation, table: str, params: Mapping[str, str]) -> None:
    """Load a held delivery in spite of the guard that held it.

    This overrules a guard, such as max_deletes or max_rejects, for this one delivery. It never loads a wrong value: bad
    rows go to quarantine.

    \b
    Examples:
      mfd accept dw.product
    """
    with progress.shown("Loading") as on_progress:
        result = call.home.accept(table, on_progress, params)
    call.report(result, runs.show_run)


@commands.command()
@table_argument
@click.pass_obj
def skip(call: Invocation, table: str) -> None:
    """Skip a held delivery, so that later ones can load.

    If its file changes, it is tried again.

    \b
    Examples:
      mfd skip dw.product
    """
    call.report(call.home.skip(table), repairs.show_skipped)


@commands.command()
@table_argument
@click.option("--delivery", metavar="NAME", help="Undo this dated delivery or file instead, however old it is.")
@click.pass_obj
def undo(call: Invocation, table: str, delivery: str | None) -> None:
    """Undo a table's last load, and skip that delivery.

    You can undo up to ten loads of a merge or append table, one of any other table, and none of a file target. Inferred
    parents, schema changes and the surrogate key counter stay as they are. It refuses if a later load depends on this
    one.

    \b
    Examples:
      mfd undo dw.sale
      mfd undo dw.customer --delivery in/2026-03-02.csv
    """
    with progress.shown("Undoing"):
        undone = call.home.undo(table, delivery)
    call.report(undone, repairs.show_undone)


@commands.command()
@select_argument
@click.option("--from", "since", metavar="DATE", help="Reload only the deliveries from this date or UTC time on.")
@param_option
@click.pass_obj
def reload(call: Invocation, select: Sequence[str], since: str | None, params: Mapping[str, str]) -> None:
    """Load past deliveries again, under the current seeds.

    Loads the tables and their dependents again in one transaction, with each delivery at its original time. Rows in
    quarantine are tried again, and surrogate keys stay the same. It refuses if a delivery that it needs is gone.

    \b
    Examples:
      mfd reload dw.customer
      mfd reload dw.sale --from 2026-03-02
    """
    start = None if since is None else _utc_time(since)
    with progress.shown("Reloading") as on_progress:
        result = call.home.reload(select, start, params, on_progress)
    call.report(result, runs.show_run)


@commands.command()
@select_argument
@click.option("--lose-history", is_flag=True, help="Rebuild even if some past deliveries are gone.")
@param_option
@click.pass_obj
def rebuild(call: Invocation, select: Sequence[str], lose_history: bool, params: Mapping[str, str]) -> None:
    """Drop tables and build them again from their sources.

    Use it for a change that cannot be made in place, such as another business key or kind of load. Members keep their
    surrogate keys where they can, and references to them are updated. It is one transaction, and refuses if a delivery
    that it needs is gone.

    \b
    Examples:
      mfd rebuild dw.customer
    """
    with progress.shown("Rebuilding") as on_progress:
        result = call.home.rebuild(select, lose_history, params, on_progress)
    call.report(result, runs.show_run)


@commands.command()
@click.argument("table", help="A table that is no longer in the seeds.")
@click.pass_obj
def drop(call: Invocation, table: str) -> None:
    """Drop a table that you have removed from the seeds.

    Its rows, view, history and ledger records are deleted for good. It refuses while another table refers to it.

    \b
    Examples:
      mfd drop dw.old_customer
    """
    call.report(call.home.drop(table), repairs.show_dropped)


@commands.command()
@table_argument
@click.argument("key", nargs=-1, required=True, help="One value for each part of the business key.")
@click.pass_obj
def erase(call: Invocation, table: str, key: Sequence[str]) -> None:
    """Blank one member's sensitive columns for good.

    It blanks them in every version, in columns derived from them, in the tables upstream and downstream, and in the
    quarantine, the journal and the undo data. They stay blank on later loads. It lists the files that you still have to
    purge, and exits 1 if the warehouse may still have the values. This cannot be undone.

    \b
    Examples:
      mfd erase dw.customer C003
    """
    with progress.shown("Erasing"):
        erased = call.home.erase(table, key)
    call.report(erased, repairs.show_erased)


@commands.command()
@click.pass_obj
def compact(call: Invocation) -> None:
    """Shrink a DuckDB warehouse's file.

    The new file is compressed, has no free space, and opens in DuckDB 1.2 and later. It replaces the old one once it is
    complete, so the disk needs room for both. No row changes.

    \b
    Examples:
      mfd compact
    """
    with progress.shown("Compacting"):
        compacted = call.home.compact()
    call.report(compacted, repairs.show_compacted)


@commands.command()
@click.option("--to", required=True, metavar="URL", help="An empty database, written as `warehouse` is in settings.")
@click.option("--dry-run", is_flag=True, help="Copy nothing, and only list the queries that would not run there.")
@click.pass_obj
def migrate(call: Invocation, to: str, dry_run: bool) -> None:
    """Copy the warehouse to another database, with all its history.

    It copies the tables, the ledger, views and indexes in one transaction, and compares each table's rows. It exits 1
    if one of your queries on the warehouse would not work there. It changes neither the old warehouse nor
    settings.toml.

    \b
    Examples:
      mfd migrate --to 'postgresql://loader:${DW_PASSWORD}@db/dw'
    """
    with progress.shown("Migrating") as on_progress:
        migrated = call.home.migrate(to, dry_run, on_progress)
    call.report(migrated, repairs.show_migrated)


def _utc_time(text: str) -> datetime:
    """Parses `--from` into a naive UTC time."""
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise UsageError(f"--from '{text}' is not a date. Write it like 2026-03-01 or 2026-03-01T06:00.") from None
    return time.astimezone(UTC).replace(tzinfo=None) if time.tzinfo else time
