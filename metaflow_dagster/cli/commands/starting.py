"""The commands that set a home up."""

from pathlib import Path

import click

from metaflow_dagster.cli import progress, terminal
from metaflow_dagster.cli.invocation import PATH, Invocation, table_argument
from metaflow_dagster.cli.reports import seeds
from metaflow_dagster.errors import UsageError

commands = click.Group()


@commands.command()
@click.argument("dir", type=PATH, required=False, help="The folder to write. Default: the home.")
@click.pass_obj
def init(call: Invocation, dir: Path | None) -> None:
    """Create a home with a working sample.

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
@click.argument("table", nargs=-1, help="With --star, the source tables to make facts of.")
@click.option("--star", is_flag=True, help="Draft facts and dimensions from a database.")
@click.option("--vault", is_flag=True, help="Draft a Data Vault from a database.")
@click.pass_obj
def discover(call: Invocation, connection_or_path: str, table: tuple[str, ...], star: bool, vault: bool) -> None:
    """Draft seeds from your files or a database.

    Adds rows with types, keys and references to the seeds, and works in an empty folder too. It never overwrites a row,
    and never writes a password. Read the draft before you load it.

    From a database, it takes the declared keys. Among files, those whose names differ only in a date become one table.
    A column is taken for the key if it has a name such as id or code, and its values are unique. Ambiguous dates and
    numbers stay text. To give options for some files, first add a row for them to datasets.csv that no table uses. The
    report lists each guess, and each file that was left out.

    With --star or --vault it drafts staging tables and a model on top of them, with the queries in sql/.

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
@click.option("--against", type=PATH, metavar="DIR", help="Another home, whose seeds to compare with.")
@click.pass_obj
def validate(call: Invocation, against: Path | None) -> None:
    """Check the seeds, without opening the warehouse or a source.

    Reports every problem with its file and line.

    With --against, it compares the seeds with another home's, says what class of change each difference is, and exits 1
    if one is breaking. That needs no password, so it can run in your CI against a checkout of main.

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
@table_argument
@click.option("--import", "file", type=PATH, metavar="FILE", help="Add this mapping to columns.csv.")
@click.pass_obj
def mapping(call: Invocation, table: str, file: Path | None) -> None:
    """Export or import an Azure Data Factory column mapping.

    Prints the table's mapping as the TabularTranslator JSON of a copy activity, or reads such a file into columns.csv.
    Whatever cannot be converted is listed on stderr.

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
    """Start Dagster's web server and daemon for this home.

    It accepts connections only from this machine, and keeps its runs from one start to the next. Ctrl-C stops it.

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
