"""The commands that read the sources."""

import typer

from metaflow_dagster.cli import progress
from metaflow_dagster.cli.arguments import AnySelect, Params, parameters
from metaflow_dagster.cli.invocation import invocation
from metaflow_dagster.cli.reports import plans, runs, schemas

commands = typer.Typer()


@commands.command()
def plan(context: typer.Context, select: AnySelect = None, params: Params = None) -> None:
    """Show what `run` would do, and change nothing.

    Gives schema changes, drift, counts and example rows. It is a real run that is rolled back, and it writes no file.

    \b
    Examples:
      mfd plan
      mfd plan +dw.sale
    """
    call = invocation(context)
    with progress.shown("Planning") as on_progress:
        result = call.home.plan(select or (), parameters(params), on_progress)
    call.report(result, plans.show_plan)


@commands.command()
def run(context: typer.Context, select: AnySelect = None, params: Params = None) -> None:
    """Load all that is pending, in order.

    A delivery that cannot be loaded right is held, the tables that need it wait, all others load, and the exit code
    is 1. A run may be repeated or interrupted at any time.

    \b
    Examples:
      mfd run
      mfd run 'staging.*' dw.customer+
      mfd run project:retail --param region=north
    """
    call = invocation(context)
    with progress.shown("Loading") as on_progress:
        result = call.home.run(select or (), parameters(params), on_progress)
    call.report(result, runs.show_run)


@commands.command()
def harvest(context: typer.Context) -> None:
    """Record what each active connection holds.

    The repository takes in the sources' tables and columns, the seeds, and the schemas that loads have seen.
    A connection that fails does not stop the others.

    \b
    Examples:
      mfd harvest
    """
    call = invocation(context)
    with progress.shown("Harvesting"):
        harvested = call.home.harvest()
    call.report(harvested, schemas.show_harvested)
