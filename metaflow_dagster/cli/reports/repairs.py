"""Quarantined rows, and what `skip`, `undo`, `drop`, `erase` and `compact` did."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

from metaflow_dagster.cli.reports.wording import changes, counted
from metaflow_dagster.cli.terminal import one_line, say

if TYPE_CHECKING:
    from metaflow_dagster.home.results import Compacted, Dropped, Erased, Reject, Settled


def show_rejects(rejects: Sequence["Reject"], limit: int) -> None:
    for reject in rejects:
        say(one_line(f"{reject.table}  {reject.place}: {reject.reason}"))
        say(json.dumps(dict(reject.raw), ensure_ascii=False), indent=2)
    if len(rejects) == limit:
        say(f"Stopped at {counted(limit, 'row')}. Raise --limit to see any others.")
    else:
        say(f"{counted(len(rejects), 'row')} in quarantine." if rejects else "No rows are in quarantine.")


def show_skipped(skipped: "Settled") -> None:
    say(f"{skipped.table}: skipped {skipped.delivery} until it changes. `mfd run` loads what waited for it.")


def show_undone(undone: "Settled") -> None:
    counts = f" ({changes(undone.counts)})" if undone.counts else ""
    then = "The next run reads the source again." if undone.read_again else "It is skipped until it changes."
    say(f"{undone.table}: took back the load of {undone.delivery}{counts}. {then}")


def show_dropped(dropped: "Dropped") -> None:
    rows = "" if dropped.rows is None else f" its {counted(dropped.rows, 'row')} and"
    say(f"{dropped.table}: dropped, with{rows} all that the ledger had of it.")


def show_compacted(compacted: "Compacted") -> None:
    say(f"The warehouse took {compacted.bytes_before / 1e6:,.1f} MB, and now takes {compacted.bytes_after / 1e6:,.1f}.")


def show_erased(erased: "Erased") -> None:
    say(f"{erased.table}: blanked {', '.join(erased.columns)}.")
    for name, count in erased.rows.items():
        say(f"{name}: {counted(count, 'row')}", indent=2)
    for note in erased.notes:
        say(note)
    if erased.files:
        say("These files may still hold the values. Purge them yourself:", "yellow")
        say("\n".join(map(one_line, erased.files)), indent=2)
