"""One table's records, oldest first, and what follows from them."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from metaflow_dagster.ledger.records import INHERITED, Load

_SETTLES = ("loaded", "skipped", "undone", "outdated")


class History:
    def __init__(self, records: Iterable[Load] = (), revision: int = 0) -> None:
        self.revision = revision  # of the row that was written last
        self.records: list[Load] = []
        self.by_id: dict[int, Load] = {}
        self.by_path: dict[str, Load] = {}  # the last record that settled each file
        self.settled: list[Load] = []  # those that dealt with a delivery, one way or another
        self.erasures: list[Load] = []
        self.last_key = 0
        self.undo_floor = 0
        self._standing: dict[int, Load] = {}
        self._renaming: list[Load] = []
        for load in records:
            self.add(load)

    def add(self, load: Load) -> None:
        for name in INHERITED:
            if self.records and getattr(load, name) is None:
                setattr(load, name, getattr(self.records[-1], name))
        self.records.append(load)
        self.by_id[load.id] = load
        self.last_key, self.undo_floor = max(self.last_key, load.last_key), max(self.undo_floor, load.undo_floor)
        if load.outcome in _SETTLES:
            self.settled.append(load)
            self.by_path.update(dict.fromkeys(load.files, load))
        if load.outcome == "loaded":
            for corrected in load.corrects:
                self._standing.pop(corrected, None)
            self._standing[load.id] = load
        if load.erased:
            self.erasures.append(load)
        if load.renamed:
            self._renaming.append(load)

    @property
    def standing(self) -> list[Load]:
        """The loads that were neither undone nor corrected."""
        return list(self._standing.values())

    @property
    def last(self) -> Load | None:
        return next(reversed(self._standing.values()), None)

    @property
    def version(self) -> int:
        """The load that gave the table its present content; 0 before the first."""
        return next((load.id for load in reversed(self._standing.values()) if load.changed), 0)

    @property
    def layout(self) -> Mapping[str, Any] | None:
        return self.records[-1].layout if self.records else None

    @property
    def rows(self) -> int | None:
        return self.records[-1].rows if self.records else None

    def newest_by_scope(self, but: Collection[int] = ()) -> list[Load]:
        """For `replace`: the loads whose rows the table holds."""
        loads = (load for load in self._standing.values() if load.id not in but)
        return list({tuple(sorted(load.parameters.items())): load for load in loads}.values())

    def origin(self, load_id: int) -> int:
        load = self.by_id.get(load_id)
        return (load and load.origin) or load_id

    def renamer(self, load_id: int, latest: Mapping[str, str]) -> Callable[[str], str]:
        """Gives today's name for a field as that load knew it. `latest` are renamings not yet recorded."""
        steps = [load.renamed for load in self._renaming if load.id > load_id] + [latest]

        def rename(field: str) -> str:
            for step in steps:
                field = step.get(field, field)
            return field

        return rename

    def last_renaming(self) -> int:
        return self._renaming[-1].id if self._renaming else 0
