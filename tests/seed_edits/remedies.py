"""Does what `mfd status` advises, through the Python API."""

import re
import shlex
from datetime import datetime

from metaflow_dagster.errors import Refused

_MOST_REMEDIES = 12


def follow_remedies(home, before_each=lambda trouble: None):
    """Run the first command that `status` names, until it names none. Returns the commands."""
    tried, commands = [], []
    while True:
        tables = home.status().tables
        switched_off = any(table.state == "inactive" for table in tables)  # others may wait for it for good
        first = next(filter(_is_troubled, tables), None)
        if first is None or (first.pending_until and switched_off):
            waiting = [table.reason for table in tables if table.state == "waiting"]
            assert switched_off or not waiting, f"no remedy is named: {waiting}"
            return commands
        tried.append(f"{first.table} is {first.state}: {first.reason} -> {first.remedy}")
        commands.append(first.remedy)
        assert len(tried) <= _MOST_REMEDIES and tried.count(tried[-1]) < 4, f"the remedies lead nowhere: {tried[-2:]}"
        before_each(first)
        _obey(home, first)


def run(home, select=()):
    """Run, and expect no table to fail. One may be held."""
    result = home.run(select)
    failures = [table.failure for table in result.tables if table.failure]
    assert not failures, failures[0]
    return result


def _is_troubled(table):
    """A table that has never had a delivery, or has had all undone, is stale, and no command could help it."""
    unfed = table.state == "stale" and not (table.last_delivery or table.pending)
    return not unfed and table.state not in ("loaded", "empty", "inactive", "waiting")


def _is_emptied_by_a_file(table):
    """A new file with no good row rightly waits for a person before it empties a `replace` table."""
    return re.search(r" would remove (\d+) of the \1 rows ", table.reason)


def _is_twin_from_a_later_source(table):
    """A further source that brings site `02` beside a member of site `2` rightly asks whether the two are one."""
    return re.search(r"other_part/.* has the key .*'02'.* looks like its member .*'2'", table.reason)


def _has_a_row_for_a_footer(table):
    """The star's files have no footers. Where `where` hid that in the file before, the guard rightly asks."""
    return "skip_footer would drop a record that reads as a good data row" in table.reason


def _is_for_a_person(table):
    return _is_emptied_by_a_file(table) or _is_twin_from_a_later_source(table) or _has_a_row_for_a_footer(table)


def _reload(home, select):
    """`status` does not look into a database. If that has fewer rows than the table, the refusal names the way on."""
    try:
        home.reload(select)
    except Refused as refusal:
        if not (
            named := re.search(r"no longer gives \d+ of the rows .* `mfd reload (\S+) --from (\S+)`", str(refusal))
        ):
            raise
        home.reload(named[1], datetime.fromisoformat(named[2]))


def _obey(home, trouble):
    match shlex.split(trouble.remedy):
        case ["mfd", "run", *select]:
            run(home, select)
        case ["mfd", "reload", *select, "--from", since]:
            home.reload(select, datetime.fromisoformat(since))
        case ["mfd", "reload", *select]:
            _reload(home, select)
        case ["mfd", "rebuild", *select, "--lose-history"]:
            home.rebuild(select, lose_history=True)
        case ["mfd", "rebuild", *select]:
            home.rebuild(select)
        case ["mfd", "accept", table] if _is_for_a_person(trouble):
            home.accept(table)
        case ["mfd", "skip", table] if " has the same rows as " in trouble.reason:
            home.skip(table)
        case ["mfd", "skip", table] if re.search("reload would be refused: .*(changed since|undone)", trouble.reason):
            home.skip(table)  # a late file, behind a correction that was undone
        case _:
            raise AssertionError(f"`{trouble.remedy}` is no remedy for an edit: {trouble.reason}")
