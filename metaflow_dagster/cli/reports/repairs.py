"""Prints quarantined rows, and the results of `skip`, `undo`, `drop`, `erase`, `compact` and `migrate`."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

from metaflow_dagster.cli.reports.wording import counted, counts_text
from metaflow_dagster.cli.terminal import one_line, say

if TYPE_CHECKING:
    from metaflow_dagster.home.results import Compacted, Dropped, Erased, Reject, SkippedDelivery
    from metaflow_dagster.repairs.migrate import Migrated


def show_rejects(rejects: Sequence["Reject"], limit: int) -> None:
    for reject in rejects:
        say(one_line(f"{reject.table}  {reject.place}: {reject.reason}"))
        say(json.dumps(dict(reject.raw), ensure_ascii=False), indent=2)
    if len(rejects) == limit:
        say(f"Stopped at {counted(limit, 'row')}. Raise --limit to see any others.")
    else:
        say(f"{counted(len(rejects), 'row')} in quarantine." if rejects else "No rows are in quarantine.")


def show_skipped(skipped: "SkippedDelivery") -> None:
    then = " until it changes. `mfd run` loads what waited for it."
    if skipped.read_again:
        then = " for now. The next run reads the source again, so mend the rows there."
    say(f"{skipped.table}: skipped {skipped.delivery}{then}")


def show_undone(undone: "SkippedDelivery") -> None:
    counts = f" ({counts_text(undone.counts)})" if undone.counts else ""
    then = "The next run reads the source again." if undone.read_again else "It is skipped until it changes."
    say(f"{undone.table}: took back the load of {undone.delivery}{counts}. {then}")


def show_dropped(dropped: "Dropped") -> None:
    rows = "" if dropped.rows is None else f" its {counted(dropped.rows, 'row')} and"
    say(f"{dropped.table}: dropped, with{rows} all that the ledger had of it.")
    if dropped.note:
        say(dropped.note)


def show_compacted(compacted: "Compacted") -> None:
    say(f"The warehouse took {compacted.bytes_before / 1e6:,.1f} MB, and now takes {compacted.bytes_after / 1e6:,.1f}.")


def show_migrated(migrated: "Migrated") -> None:
    rows = [count for table, count in migrated.rows.items() if not table.startswith("_mfd.")]
    what = f"the ledger and {counted(len(rows), 'table')} with {counted(sum(rows), 'row')}"
    say(
        {
            "copied": f"Copied {what} to {migrated.to}, and found them equal there.",
            "already there": f"{migrated.to} already has {what}, and they are equal.",
            "dry run": f"Would copy {what} to {migrated.to}.",
        }[migrated.outcome]
    )
    if migrated.left_behind:
        say("These are not from the seeds, and cannot be copied. Make them there yourself:", "yellow")
        say("\n".join(map(one_line, migrated.left_behind)), indent=2)
    if migrated.queries:
        say("These queries do not work there:", "red")
        say("\n".join(one_line(f"{place}: {fault}") for place, fault in migrated.queries.items()), indent=2)
    if migrated.outcome != "dry run":
        dialect = f', and query_dialect to "{migrated.query_dialect}"' if migrated.query_dialect else ""
        say(f"To load there, set warehouse in settings.toml to that URL{dialect}. The old warehouse is unchanged.")


def show_erased(erased: "Erased") -> None:
    say(f"{erased.table}: blanked {', '.join(erased.columns)}.")
    for name, count in erased.rows.items():
        say(f"{name}: {counted(count, 'row')}", indent=2)
    for note in erased.notes:
        say(note)
    if erased.files:
        say("These files may still hold the values. Purge them yourself:", "yellow")
        say("\n".join(map(one_line, erased.files)), indent=2)
