"""The commands that only look."""

from typing import Annotated

import typer

from metaflow_dagster.cli import progress, terminal
from metaflow_dagster.cli.arguments import AnySelect, AnyTable, Table
from metaflow_dagster.cli.invocation import invocation
from metaflow_dagster.cli.reports import repairs, schemas, statuses
from metaflow_dagster.errors import UsageError

commands = typer.Typer()


@commands.command()
def status(
    context: typer.Context,
    select: AnySelect = None,
    everything: Annotated[bool, typer.Option("--all", help="List every table, however many there are.")] = False,
) -> None:
    """Show what is loaded, pending, held or stale, and why.

    Each problem comes with the command that fixes it. Exits 1 if a table is held, failed, waiting or stale.

    \b
    Examples:
      mfd status
      mfd status 'dw.*' --json
    """
    call = invocation(context)
    call.report(call.home.status(select or ()), lambda result: statuses.show_status(result, everything))


@commands.command()
def rejects(
    context: typer.Context,
    table: AnyTable = None,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="The most rows to show.")] = 100,
) -> None:
    """Show quarantined rows, with their place and reason.

    Sensitive values are masked. Once the metadata can read the rows, `mfd reload` loads them.

    \b
    Examples:
      mfd rejects dw.sale --limit 10
    """
    call = invocation(context)
    call.report(call.home.rejects(table, limit), lambda rows: repairs.show_rejects(rows, limit))


@commands.command()
def history(context: typer.Context, table: AnyTable = None) -> None:
    """Show how the sources' columns changed over time.

    \b
    Examples:
      mfd history dw.customer
    """
    call = invocation(context)
    call.report(call.home.history(table), schemas.show_history)


@commands.command()
def profile(context: typer.Context, table: Table) -> None:
    """Show each column's null share, distinct count and range.

    The warehouse computes them over all stored rows. The range of a sensitive column is masked.

    \b
    Examples:
      mfd profile dw.customer
    """
    call = invocation(context)
    with progress.shown("Profiling"):
        columns = call.home.profile(table)
    call.report(columns, schemas.show_profile)


@commands.command()
def query(
    context: typer.Context,
    sql: Annotated[str, typer.Argument(metavar="SQL", help="One SELECT statement.")],
    csv: Annotated[bool, typer.Option("--csv", help='Print CSV, where NULL is empty and empty text is "".')] = False,
) -> None:
    """Read the warehouse.

    A terminal shows the first 200 rows; a pipe, --csv and --json get them all. In JSON, decimals, NaN, infinities,
    times and binary values (in hex) are strings, so that nothing is rounded.

    \b
    Examples:
      mfd query "select * from dw.customer_current"
      mfd query "select * from dw.sale" --csv > sales.csv
    """
    from metaflow_dagster.cli.reports import frames

    call = invocation(context)
    if csv and call.json:
        raise UsageError("Give either --csv or --json, not both.")
    with progress.shown("Querying"):
        rows = call.home.query(sql)
    (frames.write_json if call.json else frames.write_csv if csv else frames.show_frame)(rows)


@commands.command()
def diagram(context: typer.Context, select: AnySelect = None) -> None:
    """Draw tables, references and lineage, as Mermaid.

    \b
    Examples:
      mfd diagram > warehouse.mmd
      mfd diagram +dw.sale
    """
    call = invocation(context)
    call.report({"mermaid": call.home.diagram(select or ())}, lambda result: terminal.write(result["mermaid"]))
