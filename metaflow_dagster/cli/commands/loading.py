"""The commands that read the sources."""

from collections.abc import Mapping, Sequence

import click

from metaflow_dagster.cli import progress
from metaflow_dagster.cli.invocation import Invocation, any_select, with_params
from metaflow_dagster.cli.reports import runs, schemas

commands = click.Group()


@commands.command()
@any_select
@with_params
@click.pass_obj
def plan(call: Invocation, select: Sequence[str], params: Mapping[str, str]) -> None:
    """Show what `run` would do, and change nothing.

    Gives schema changes, drift, counts and example rows. It is a real run that is rolled back, and it writes no file.

    \b
    Examples:
      mfd plan
      mfd plan +dw.sale
    """
    with progress.shown("Planning") as on_progress:
        result = call.home.plan(select, params, on_progress)
    call.report(result, runs.show_plan)


@commands.command()
@any_select
@with_params
@click.pass_obj
def run(call: Invocation, select: Sequence[str], params: Mapping[str, str]) -> None:
    """Load all that is pending, in order.

    A delivery that cannot be loaded right is held, the tables that need it wait, all others load, and the exit code
    is 1. A run may be repeated or interrupted at any time.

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
    """Record what each active connection holds.

    The repository takes in the sources' tables and columns, the seeds, and the schemas that loads have seen.
    A connection that fails does not stop the others.

    \b
    Examples:
      mfd harvest
    """
    with progress.shown("Harvesting"):
        harvested = call.home.harvest()
    call.report(harvested, schemas.show_harvested)
