"""Lets several small loads share a commit, which would otherwise be a good part of the time of each.

DuckDB has no savepoints. So if one of the loads is held or fails, all are rolled back, those before it are made again,
and it is left to a transaction of its own. Only loads from files share a commit, since a file can be read twice.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import polars as pl

from metaflow_dagster.ledger.ledger import Ledger

Item = TypeVar("Item")
Result = TypeVar("Result")


class NeedsOwnCommit(Exception):
    """The load at this position cannot share the commit."""

    def __init__(self, position: int) -> None:
        self.position = position


def in_one_commit(
    ledger: Ledger, items: Sequence[Item], load: Callable[[Sequence[Item]], Iterator[Result | None]], least: int
) -> list[Result]:
    """Loads as many of the first items as load without trouble, and gives their results.

    If that is fewer than `least`, it loads none. `load` gives a result for each item in turn, or None for one that was
    held.
    """
    while len(items) >= least:
        results: list[Result] = []
        try:
            with ledger.shared_transaction() as deferred:
                for result in load(items):
                    if result is None or deferred.spoilt:
                        raise NeedsOwnCommit(len(results))
                    results.append(result)
        except NeedsOwnCommit as trouble:
            items = items[: trouble.position]
        except (Exception, pl.exceptions.PanicException):  # the load meets it again on its own, and reports it then
            items = items[: len(results) % len(items)]
        else:
            return results
    return []
