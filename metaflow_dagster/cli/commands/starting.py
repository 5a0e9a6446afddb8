"""The commands that set a home up."""

from pathlib import Path
from typing import Annotated

import typer

from metaflow_dagster.cli import progress, terminal
from metaflow_dagster.cli.arguments import Table
from metaflow_dagster.cli.invocation import invocation
from metaflow_dagster.cli.reports import seeds
from metaflow_dagster.errors import UsageError

commands = typer.Typer()


@commands.command()
def init(
    context: typer.Context,
    folder: Annotated[Path | None, typer.Argument(metavar="DIR", help="Default: the home folder.")] = None,
) -> None:
    """Write a working sample home.

    The sample is a small retail star with invented data. No file is overwritten.

    \b
    Examples:
      mfd init shop
    """
    from metaflow_dagster.home import Home

    call = invocation(context)
    home = Home.init(folder or call.home.path)
    call.report({"home": home.path}, lambda _: seeds.show_new_home(home.path))


@commands.command()
def discover(
    context: typer.Context,
    source: Annotated[
        str,
        typer.Argument(metavar="CONNECTION_OR_PATH", help="A folder, a file, a database file, a URL or a connection."),
    ],
) -> None:
    """Draft seeds from real files or a database.

    Adds rows with types, keys and references to the seeds, in an empty folder too. It never overwrites a row, and
    never writes a password. Read the draft before you load it.

    A database's keys are those that it declares. Files whose names differ only in a date are one table. A key is
    guessed where a name such as id or code and every value agree. Ambiguous dates and decimal commas stay text.

    \b
    Examples:
      mfd discover incoming
      mfd discover erp.sqlite
      mfd discover 'postgresql://loader:${ERP_PASSWORD}@db/erp'
    """
    call = invocation(context)
    with progress.shown("Reading the source"):
        drafted = call.home.discover(source)
    call.report(drafted, seeds.show_drafted)


@commands.command()
def validate(context: typer.Context) -> None:
    """Check the metadata, offline.

    Reports every problem with its file and line. Opens neither the warehouse nor a source.

    \b
    Examples:
      mfd validate
    """
    call = invocation(context)
    catalog = call.home.validate()
    call.report({"ok": True, "tables": list(catalog.tables), "datasets": list(catalog.datasets)}, seeds.show_valid)


@commands.command()
def mapping(
    context: typer.Context,
    table: Table,
    file: Annotated[
        Path | None, typer.Option("--import", metavar="FILE", help="Add this mapping to columns.csv.")
    ] = None,
) -> None:
    """Print or take an Azure Data Factory column mapping.

    The format is the TabularTranslator JSON of a copy activity. What cannot be carried over is named on stderr.

    \b
    Examples:
      mfd mapping dw.customer > customer.json
      mfd mapping dw.customer --import customer.json
    """
    call = invocation(context)
    if file is None:
        call.report(call.home.mapping(table), seeds.show_exported)
    else:
        call.report(call.home.import_mapping(table, file), seeds.show_imported)


@commands.command()
def ui(
    context: typer.Context,
    port: Annotated[int, typer.Option(min=1, max=65535, metavar="PORT", help="The web server's port.")] = 3000,
) -> None:
    """Start Dagster's web server and daemon on this home.

    It listens on loopback only and keeps its runs from one start to the next. Ctrl-C stops it.

    \b
    Examples:
      mfd ui --port 3001
    """
    call = invocation(context)
    if call.json:
        raise UsageError("`mfd ui` reports nothing, so it has no --json.")
    call.home.validate()
    terminal.say("Starting Dagster.", err=True)
    from metaflow_dagster.orchestration.ui import serve

    raise typer.Exit(serve(call.home, port))
