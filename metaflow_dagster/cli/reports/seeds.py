"""Prints the results of `init`, `validate`, `discover` and `mapping`."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from metaflow_dagster.cli.json_text import to_json
from metaflow_dagster.cli.reports.wording import counted, number
from metaflow_dagster.cli.terminal import one_line, say, table, write
from metaflow_dagster.errors import shell_word

if TYPE_CHECKING:
    from metaflow_dagster.home.adf.exporting import MappingExport
    from metaflow_dagster.home.adf.importing import MappingImport
    from metaflow_dagster.home.comparing import Comparison
    from metaflow_dagster.home.discovery.discover import Drafted


def show_new_home(path: Path) -> None:
    say(f"Wrote a sample home to {path}. Next:")
    if path.resolve() != Path.cwd().resolve():
        say(f"cd {shell_word(str(path))}", indent=2)
    say("mfd run    # load it\nmfd ui     # or open it in Dagster", indent=2)


def show_valid(summary: Mapping[str, Any]) -> None:
    tables, datasets = counted(len(summary["tables"]), "table"), counted(len(summary["datasets"]), "dataset")
    for warning in summary["warnings"]:
        say(warning, "yellow")
    say(f"The seeds are valid: {tables}, {datasets}.", "green")


def show_comparison(comparison: "Comparison") -> None:
    for name, changes in comparison.changes.items():
        say(name, "cyan")
        for change in changes:
            say(one_line(str(change)), "red" if change.kind == "breaking" else None, indent=2)
    if not comparison.ok:
        say("A breaking change holds its table until `mfd reload` or `mfd rebuild`.", "red")
    else:
        say(f"The seeds are valid, and {'no change is breaking' if comparison.changes else 'the same'}.", "green")


def show_drafted(drafted: "Drafted") -> None:
    rows = [
        [entry.table, entry.load, number(entry.columns), ", ".join(entry.business_key), ", ".join(entry.parents)]
        for entry in drafted.tables
    ]
    if rows:
        table(["table", "load", "columns", "business key", "refers to"], rows, right=(2,))
        say()
    for note in drafted.notes:
        say(note, "yellow")
    done = f"Drafted {counted(len(rows), 'table')} in metadata_seeds/. Read the draft, then try `mfd plan`."
    say(done if rows else "There was nothing new to draft.")


def show_exported(exported: "MappingExport") -> None:
    write(to_json(exported.translator) + "\n")
    for note in exported.notes:
        say(note, "yellow", err=True)


def show_imported(imported: "MappingImport") -> None:
    for note in imported.notes:
        say(note, "yellow", err=True)
    say(f"{imported.table}: added or changed {counted(len(imported.columns), 'column')} in metadata_seeds/columns.csv.")
