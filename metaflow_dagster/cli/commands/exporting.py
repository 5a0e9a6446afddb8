"""The command that describes the warehouse for other tools and people."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from metaflow_dagster.cli import progress, terminal
from metaflow_dagster.cli.arguments import PATH, any_select
from metaflow_dagster.cli.invocation import Invocation
from metaflow_dagster.cli.reports.wording import counted
from metaflow_dagster.errors import UsageError

if TYPE_CHECKING:
    from metaflow_dagster.home.exports.files import Exported

commands = click.Group()


@commands.command()
@click.argument("kind", type=click.Choice(["dbt", "docs"]), help="`dbt` or `docs`.")
@any_select
@click.option("--to", type=PATH, metavar="FILE", help="Default: sources.yml or dictionary.md in the home.")
@click.option("--prefix", metavar="NAME", help="For dbt: the prefix of the home's asset keys, if it has one.")
@click.pass_obj
def export(call: Invocation, kind: str, select: Sequence[str], to: Path | None, prefix: str | None) -> None:
    """Write dbt's sources.yml, or a data dictionary.

    The sources have descriptions, freshness, and tests of keys and references. The dictionary is Markdown, with each
    table's grain, columns, rules, lineage and profile, and with sensitive values masked. A file that this command did
    not write is never overwritten.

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
    call.report(exported, _show)


def _show(exported: "Exported") -> None:
    for note in exported.notes:
        terminal.say(note, "yellow")
    terminal.say(f"Described {counted(len(exported.tables), 'table')} in {exported.path}.")
