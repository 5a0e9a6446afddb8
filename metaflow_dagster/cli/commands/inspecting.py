"""The commands that report on the warehouse and the seeds, and load nothing."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from metaflow_dagster.cli import progress, terminal
from metaflow_dagster.cli.invocation import (
    PATH,
    Invocation,
    optional_select_argument,
    optional_table_argument,
    table_argument,
)
from metaflow_dagster.cli.reports import checks, repairs, schemas, statuses
from metaflow_dagster.cli.reports.wording import counted
from metaflow_dagster.errors import UsageError

if TYPE_CHECKING:
    from metaflow_dagster.home.exports.files import Exported

commands = click.Group()


@commands.command()
@optional_select_argument
@click.option("--all", "everything", is_flag=True, help="List every table, however many there are.")
@click.pass_obj
def status(call: Invocation, select: Sequence[str], everything: bool) -> None:
    """Show what is loaded, pending, held or stale, and why.

    Each problem comes with the command that fixes it. Exits 1 if a table is held, failed, waiting or stale.

    \b
    Examples:
      mfd status
      mfd status 'dw.*' --json
    """
    call.report(call.home.status(select), lambda result: statuses.show_status(result, everything))


@commands.command()
@optional_select_argument
@click.option("--record", is_flag=True, help="Keep the results in the ledger, for `mfd status` and Dagster to show.")
@click.pass_obj
def check(call: Invocation, select: Sequence[str], record: bool) -> None:
    """Run the checks of checks.csv on the stored tables.

    It changes no row. Exits 1 if a check fails that would hold a delivery. Sensitive values are masked.

    \b
    Examples:
      mfd check
      mfd check 'dw.*' --json
    """
    with progress.shown("Checking"):
        checked = call.home.check(select, record)
    call.report(checked, checks.show_checks)


@commands.command()
@optional_table_argument
@click.option("--limit", type=click.IntRange(min=1), default=100, metavar="N", help="Show at most this many rows.")
@click.pass_obj
def rejects(call: Invocation, table: str | None, limit: int) -> None:
    """Show the bad rows in quarantine, with their place and reason.

    Sensitive values are masked. Once you have changed the seeds so that the rows are valid, `mfd reload` loads them.

    \b
    Examples:
      mfd rejects dw.sale --limit 10
    """
    call.report(call.home.rejects(table, limit), lambda rows: repairs.show_rejects(rows, limit))


@commands.command()
@optional_table_argument
@click.pass_obj
def history(call: Invocation, table: str | None) -> None:
    """Show how the sources' columns changed over time.

    \b
    Examples:
      mfd history dw.customer
    """
    call.report(call.home.history(table), schemas.show_history)


@commands.command()
@table_argument
@click.pass_obj
def profile(call: Invocation, table: str) -> None:
    """Show each column's share of NULLs, distinct count and range.

    The warehouse computes them over all stored rows. The range of a sensitive column is masked.

    \b
    Examples:
      mfd profile dw.customer
    """
    with progress.shown("Profiling"):
        columns = call.home.profile(table)
    call.report(columns, schemas.show_profile)


@commands.command()
@click.argument("sql", help="One SELECT statement.")
@click.option("--csv", is_flag=True, help='Print CSV, where NULL is empty and empty text is "".')
@click.option("--raw", is_flag=True, help="With --csv: do not escape text that a spreadsheet would run as a formula.")
@click.pass_obj
def query(call: Invocation, sql: str, csv: bool, raw: bool) -> None:
    """Run a SELECT on the warehouse.

    A terminal shows the first 200 rows; a pipe, --csv and --json get them all. In JSON, decimals, NaN, infinities,
    times and binary values (in hex) are strings, so that nothing is rounded.

    \b
    Examples:
      mfd query "select * from dw.customer_current"
      mfd query "select * from dw.sale" --csv > sales.csv
    """
    from metaflow_dagster.cli.reports import frames

    if csv and call.json:
        raise UsageError("Give either --csv or --json, not both.")
    if raw and not csv:
        raise UsageError("--raw goes with --csv. Other output is never escaped.")
    with progress.shown("Querying"):
        rows = call.home.query(sql)
    if csv:
        frames.write_csv(rows, raw)
    else:
        (frames.write_json if call.json else frames.show_frame)(rows)


@commands.command()
@optional_select_argument
@click.pass_obj
def diagram(call: Invocation, select: Sequence[str]) -> None:
    """Draw tables, references and lineage, as Mermaid.

    \b
    Examples:
      mfd diagram > warehouse.mmd
      mfd diagram +dw.sale
    """
    call.report({"mermaid": call.home.diagram(select)}, lambda result: terminal.write(result["mermaid"]))


@commands.command()
@click.argument("kind", type=click.Choice(["dbt", "docs"]), help="`dbt` for sources.yml, or `docs` for the dictionary.")
@optional_select_argument
@click.option(
    "--to", type=PATH, metavar="FILE", help="The file to write. Default: sources.yml or dictionary.md in the home."
)
@click.option("--prefix", metavar="NAME", help="For dbt: the prefix of the home's asset keys, if it has one.")
@click.pass_obj
def export(call: Invocation, kind: str, select: Sequence[str], to: Path | None, prefix: str | None) -> None:
    """Write dbt's sources.yml, or a data dictionary.

    The dbt sources have descriptions, freshness, and tests of keys and references. The dictionary is Markdown, with
    each table's grain, columns, rules, lineage and profile, and with sensitive values masked. A file that this command
    did not write is never overwritten.

    \b
    Examples:
      mfd export dbt --to ../analytics/models/sources.yml
      mfd export docs 'dw.*'
    """
    if prefix and kind != "dbt":
        raise UsageError("--prefix goes with `mfd export dbt`.")
    with progress.shown("Describing the tables"):
        exported = (
            call.home.export_dbt(select, to, prefix or "") if kind == "dbt" else call.home.export_docs(select, to)
        )
    call.report(exported, _show_export)


def _show_export(exported: "Exported") -> None:
    for note in exported.notes:
        terminal.say(note, "yellow")
    terminal.say(f"Described {counted(len(exported.tables), 'table')} in {exported.path}.")
