"""Drops what neither a report nor an undo can ask for any more."""

from itertools import takewhile

from metaflow_dagster.loading.ledger.format import REJECTS
from metaflow_dagster.loading.ledger.ledger import Ledger, of_table
from metaflow_dagster.loading.ledger.records import Load
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.warehouse.base import Condition


def prune(ledger: Ledger, spec: TableSpec, floor_before: int) -> None:
    """After a load, which may have raised the undo floor."""
    history = ledger.history(spec.name)
    recent = list(takewhile(lambda load: load.id >= floor_before, reversed(history.records)))
    final = [load for load in recent if floor_before < load.id <= history.undo_floor and load.outcome == "loaded"]
    superseded = [history.by_id[corrected] for load in final for corrected in load.corrects]
    if spec.load == "consolidate":
        superseded += [load for load in recent if load.id < history.undo_floor]
        _forget_files(ledger, spec, [load for load in superseded if load.files])
    if ids := [load.id for load in superseded if load.counts.rejected]:
        ledger.warehouse.delete(REJECTS, [of_table(spec.name), Condition("load_id", "in", ids)])


def _forget_files(ledger: Ledger, spec: TableSpec, loads: list[Load]) -> None:
    """Every consolidation lists all the files, so the lists would grow with the square of their number."""
    for load in loads:
        load.files = {}
    if loads:
        ledger.amend(spec.name, loads)
