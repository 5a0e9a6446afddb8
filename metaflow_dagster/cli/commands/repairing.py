"""The commands for a bad day."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

import click

from metaflow_dagster.cli import progress
from metaflow_dagster.cli.invocation import Invocation, one_table, some_select, with_params
from metaflow_dagster.cli.reports import repairs, runs
from metaflow_dagster.errors import UsageError

commands = click.Group()


@commands.command()
@one_table
@with_params
@click.pass_obj
def accept(call: Invocation, table: str, params: Mapping[str, str]) -> None:
    """Load a held delivery past the guard that held it.

    Only a limit such as max_deletes or max_rejects can be lifted, and for this delivery alone. A wrong value is never
    loaded: bad rows go to quarantine.

    \b
    Examples:
      mfd accept dw.product
    """
    with progress.shown("Loading") as on_progress:
        result = call.home.accept(table, on_progress, params)
    call.report(result, runs.show_run)


@commands.command()
@one_table
@click.pass_obj
def skip(call: Invocation, table: str) -> None:
    """Pass over a held delivery until it changes.

    \b
    Examples:
      mfd skip dw.product
    """
    call.report(call.home.skip(table), repairs.show_skipped)


@commands.command()
@one_table
@click.option("--delivery", metavar="NAME", help="Take out this dated delivery or file, however old it is.")
@click.pass_obj
def undo(call: Invocation, table: str, delivery: str | None) -> None:
    """Take back a table's last load, and skip its delivery.

    It goes ten loads deep for merge and append, one for other tables, and never for files. Inferred parents, schema
    changes and the key counter stay. It refuses where a later load depends on this one.

    \b
    Examples:
      mfd undo dw.sale
      mfd undo dw.customer --delivery in/2026-03-02.csv
    """
    with progress.shown("Undoing"):
        undone = call.home.undo(table, delivery)
    call.report(undone, repairs.show_undone)


@commands.command()
@some_select
@click.option("--from", "since", metavar="DATE", help="Only deliveries from this date or UTC time on.")
@with_params
@click.pass_obj
def reload(call: Invocation, select: Sequence[str], since: str | None, params: Mapping[str, str]) -> None:
    """Load settled deliveries again, under today's metadata.

    Replays the tables with their dependents at the original times, quarantined rows included, in one transaction.
    Keys stay. It refuses where input that it needs is gone.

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
@some_select
@click.option("--lose-history", is_flag=True, help="Go on although some input cannot be had again.")
@with_params
@click.pass_obj
def rebuild(call: Invocation, select: Sequence[str], lose_history: bool, params: Mapping[str, str]) -> None:
    """Build tables again from their sources, under any seeds.

    This is for changes that a table cannot be altered to, such as another business key or kind of load. Members keep
    their keys where they can, and children follow. It is one transaction, and refuses where input is gone.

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
    """Remove a table that has left the seeds.

    Its rows, view, history and ledger records go for good. It refuses while another table refers to it.

    \b
    Examples:
      mfd drop dw.old_customer
    """
    call.report(call.home.drop(table), repairs.show_dropped)


@commands.command()
@one_table
@click.argument("key", nargs=-1, required=True, help="One value for each part of the business key.")
@click.pass_obj
def erase(call: Invocation, table: str, key: Sequence[str]) -> None:
    """Blank one member's sensitive columns for good.

    It reaches every version, derived columns, the tables upstream and downstream, quarantine, journal and undo data,
    and the values stay blank on later loads. It lists the files that are still to be purged, and exits 1 if the
    warehouse still has the values. This cannot be undone.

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
    """Rewrite a DuckDB warehouse as small as it can be.

    The new file is compressed, has no free space, and opens in DuckDB 1.2 and later. It replaces the old one once it
    is whole, so the disk needs room for both. No row changes.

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
    if a query on the warehouse would not work there. It changes neither the origin nor settings.toml.

    \b
    Examples:
      mfd migrate --to 'postgresql://loader:${DW_PASSWORD}@db/dw'
    """
    with progress.shown("Migrating") as on_progress:
        migrated = call.home.migrate(to, dry_run, on_progress)
    call.report(migrated, repairs.show_migrated)


def _utc_time(text: str) -> datetime:
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise UsageError(f"--from '{text}' is not a date. Write it like 2026-03-01 or 2026-03-01T06:00.") from None
    return time.astimezone(UTC).replace(tzinfo=None) if time.tzinfo else time
