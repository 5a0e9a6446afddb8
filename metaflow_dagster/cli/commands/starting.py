"""The commands that set a home up."""

from pathlib import Path

import click

from metaflow_dagster.cli import progress, terminal
from metaflow_dagster.cli.invocation import PATH, Invocation, one_table
from metaflow_dagster.cli.reports import seeds
from metaflow_dagster.errors import UsageError

commands = click.Group()


@commands.command()
@click.argument("dir", type=PATH, required=False, help="Default: the home folder.")
@click.pass_obj
def init(call: Invocation, dir: Path | None) -> None:
    """Write a working sample home.

    The sample is a small retail star with invented data. No file is overwritten.

    \b
    Examples:
      mfd init shop
    """
    from metaflow_dagster.home import Home

    home = Home.init(dir or call.home.path)
    call.report({"home": home.path}, lambda _: seeds.show_new_home(home.path))


@commands.command()
@click.argument("connection_or_path", help="A folder, a file, a database file, a URL or a connection.")
@click.argument("table", nargs=-1, help="With --star, the source's tables that are to be facts.")
@click.option("--star", is_flag=True, help="Draft facts and dimensions from a database.")
@click.option("--vault", is_flag=True, help="Draft a Data Vault from a database.")
@click.pass_obj
def discover(call: Invocation, connection_or_path: str, table: tuple[str, ...], star: bool, vault: bool) -> None:
    """Draft seeds from real files or a database.

    Adds rows with types, keys and references to the seeds, in an empty folder too. It never overwrites a row, and
    never writes a password. Read the draft before you load it.

    A database's keys are those that it declares. Files whose names differ only in a date are one table. A key is
    guessed where a name such as id or code and every value agree. Ambiguous dates and numbers stay text.
    The options of a dataset that no table uses yet apply to its files. Each guess, and each file that was left out, is
    named beside the draft.

    With --star or --vault it drafts staging tables and a model on them, with their queries in sql/.

    \b
    Examples:
      mfd discover incoming
      mfd discover erp.sqlite
      mfd discover erp.sqlite --star orders payments
      mfd discover 'postgresql://loader:${ERP_PASSWORD}@db/erp'
    """
    if table and not star:
        raise UsageError("Give one source at a time. Tables are named only after --star.")
    with progress.shown("Reading the source"):
        drafted = call.home.discover(connection_or_path, table if star else False, vault)
    call.report(drafted, seeds.show_drafted)


@commands.command()
@click.option("--against", type=PATH, metavar="DIR", help="Classify the differences from this home's seeds.")
@click.pass_obj
def validate(call: Invocation, against: Path | None) -> None:
    """Check the metadata, offline.

    Reports every problem with its file and line. Opens neither the warehouse nor a source.

    With --against, it also gives each difference from another home's seeds its class, and exits 1 if one is breaking.
    That needs no password, so it can run in your CI against a checkout of main.

    \b
    Examples:
      mfd validate
      mfd validate --against ../main
    """
    if against:
        return call.report(call.home.compare(against), seeds.show_comparison)
    from metaflow_dagster.home.query_warnings import query_warnings
    from metaflow_dagster.metadata.python_sources import code_warnings

    catalog = call.home.validate()
    summary = {"ok": True, "tables": list(catalog.tables), "datasets": list(catalog.datasets)}
    call.report(
        summary | {"warnings": [*query_warnings(catalog), *code_warnings(catalog.datasets.values())]}, seeds.show_valid
    )


@commands.command()
@one_table
@click.option("--import", "file", type=PATH, metavar="FILE", help="Add this mapping to columns.csv.")
@click.pass_obj
def mapping(call: Invocation, table: str, file: Path | None) -> None:
    """Print or take an Azure Data Factory column mapping.

    The format is the TabularTranslator JSON of a copy activity. What cannot be carried over is named on stderr.

    \b
    Examples:
      mfd mapping dw.customer > customer.json
      mfd mapping dw.customer --import customer.json
    """
    if file is None:
        call.report(call.home.mapping(table), seeds.show_exported)
    else:
        call.report(call.home.import_mapping(table, file), seeds.show_imported)


@commands.command()
@click.option("--port", type=click.IntRange(1, 65535), default=3000, metavar="PORT", help="The web server's port.")
@click.pass_obj
def ui(call: Invocation, port: int) -> None:
    """Start Dagster's web server and daemon on this home.

    It listens on loopback only and keeps its runs from one start to the next. Ctrl-C stops it.

    \b
    Examples:
      mfd ui --port 3001
    """
    if call.json:
        raise UsageError("`mfd ui` reports nothing, so it has no --json.")
    call.home.validate()
    terminal.say("Starting Dagster.", err=True)
    from metaflow_dagster.orchestration.ui import serve

    raise click.exceptions.Exit(serve(call.home, port))
