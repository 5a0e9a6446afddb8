"""The commands that read the sources."""

from collections.abc import Mapping, Sequence

import click

from metaflow_dagster.cli import progress
from metaflow_dagster.cli.invocation import Invocation, optional_select_argument, param_option
from metaflow_dagster.cli.reports import runs, schemas

commands = click.Group()


@commands.command()
@optional_select_argument
@param_option
@click.pass_obj
def plan(call: Invocation, select: Sequence[str], params: Mapping[str, str]) -> None:
    """Show what `run` would do, and change nothing.

    Shows schema changes, drift, row counts and example rows. It does a real run and rolls it back, and writes no file.

    \b
    Examples:
      mfd plan
      mfd plan +dw.sale
    """
    with progress.shown("Planning") as on_progress:
        result = call.home.plan(select, params, on_progress)
    call.report(result, runs.show_plan)


@commands.command()
@optional_select_argument
@param_option
@click.pass_obj
def run(call: Invocation, select: Sequence[str], params: Mapping[str, str]) -> None:
    """Load every pending delivery.

    Tables load in the order of their dependencies. A delivery that cannot be loaded correctly is held: the tables that
    need it wait, all others load, and the exit code is 1. It is safe to repeat or interrupt a run at any time.

    \b
    Examples:
      mfd run
      mfd run 'staging.*' dw.customer+
      mfd run project:retail --param region=north
    """
    with progress.shown("Loading") as on_progress:
        result = call.home.run(select, params, on_progress)
    call.report(result, runs.show_run)


@commands.command()
@click.pass_obj
def harvest(call: Invocation) -> None:
    """Record the sources' tables and columns in the repository.

    It looks at every active connection, and finds the tables of each schema.* row. It also records the seeds, and the
    source columns that loads have seen. A connection that fails does not stop the others.

    \b
    Examples:
      mfd harvest
    """
    with progress.shown("Harvesting"):
        harvested = call.home.harvest()
    call.report(harvested, schemas.show_harvested)
