"""A dimension and a fact whose seeds the tests edit."""

import shlex
from datetime import datetime

from tests.homes import DATED

TRACKED = {"scd": "2"}
FEEDS = [{"dataset": "feed", "path": DATED}, {"dataset": "sales", "path": "sales/{date}.csv"}]


def star(home, parent, name="dw.part", table=None, fact=None, keyed=False, **reference):
    sale = [
        {"column": "id", "type": "int", "key": "business" if keyed else ""},
        {"column": "sold", "type": "date"},
        {"column": "part", "references": name, "source": "code", **reference},
    ]
    home.seeds(
        datasets=FEEDS,
        tables=[
            {"table": name, "source": "feed", **(table or {})},
            {"table": "dw.sale", "source": "sales", "load": "merge" if keyed else "append", **(fact or {})},
        ],
        columns=[*parent, *({"table": "dw.sale", **row} for row in sale)],
    )


def sold(home, column, parent="dw.part"):
    return home.rows(f"id, {column}", f"dw.sale left join {parent} on sk = part")


def status(home, table="dw.part"):
    return next(each for each in home.status().tables if each.table == table)


def follow_remedies(home):
    """Runs, and does what `status` says until all is loaded. Gives the commands that it named."""
    named = []
    for _ in range(5):
        home.run()
        if not (due := [t.remedy for t in home.status().tables if t.state not in ("loaded", "empty", "waiting")]):
            return named
        named.append(due[0])
        _, verb, table, *options = shlex.split(due[0])
        if verb == "reload":
            home.reload(table, datetime.fromisoformat(options[1]) if options else None)
        elif verb == "rebuild":
            home.rebuild(table, lose_history=bool(options))
    raise AssertionError(f"The remedies lead nowhere: {named}")
