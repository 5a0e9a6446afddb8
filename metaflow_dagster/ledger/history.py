"""One table's records, oldest first, and what follows from them."""

from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import groupby
from math import inf
from typing import Any

from metaflow_dagster.ledger.records import INHERITED, Load, Texts

_SETTLES = ("loaded", "skipped", "undone", "outdated")
_READS = ("loaded", "undone", "outdated", "rebuilt")


def _concerns(load: Load, source: str) -> bool:
    """Whether a record belongs in one source's history: it is that source's delivery, or no delivery at all."""
    return load.source == source or load.outcome not in _SETTLES


class History:
    """One table's ledger records, oldest first, indexed for the questions that loads ask.

    A delivery is *settled* once it has been loaded, skipped, undone or passed over as outdated. A load is *standing*
    until it is undone, corrected by a later one, or set aside by a rebuild.
    """

    def __init__(self, records: Iterable[Load] = (), revision: int = 0, writes: int = 0) -> None:
        self.writes = writes  # how often the records had been written when they were read, and since by this run
        self.revision = revision  # of the row that was written last
        self.records: list[Load] = []
        self.by_id: dict[int, Load] = {}
        self.by_path: dict[str, Load] = {}  # the last record that settled each file
        self.settled: list[Load] = []  # those that dealt with a delivery, one way or another
        self.erasures: list[Load] = []
        self.log: Mapping[str, Any] | None = None  # of the last record that has one
        self.last_key = 0
        self.undo_floor = 0
        self.rebuilt_at = 0  # the record from which the table was last built anew
        self.unsaved: dict[int, Load] = {}  # records that were edited in memory, for `Ledger.amend`
        self._standing: dict[int, Load] = {}
        self._renaming: list[Load] = []
        self._has_later_sources = False
        self._of_source: dict[str, History] = {}
        for load in records:
            self.add(load)

    def add(self, load: Load) -> None:
        """Appends a record, fills in what it inherits from the one before, and updates the indexes."""
        for name in INHERITED if self.records else ():
            own, before = getattr(load, name), getattr(self.records[-1], name)
            if own is None or own == before:  # one object for both makes them quick to compare
                setattr(load, name, before)
        self.records.append(load)
        self._has_later_sources |= bool(load.source)
        self.by_id[load.id] = load
        self.last_key, self.undo_floor = max(self.last_key, load.last_key), max(self.undo_floor, load.undo_floor)
        if load.outcome in _SETTLES:
            self.settled.append(load)
            self.by_path.update(dict.fromkeys(load.files, load))
        if load.outcome == "loaded":
            for corrected in load.corrects:
                self._standing.pop(corrected, None)
            self._standing[load.id] = load
        if load.outcome == "rebuilt":
            self._set_loads_aside(load.id)
        if load.log is not None:
            self.log = load.log
        if load.erased:
            self.erasures.append(load)
        if load.renamed:
            self._renaming.append(load)
        for source, history in self._of_source.items():
            if _concerns(load, source):
                history.add(load)

    def of_source(self, source: str) -> "History":
        """Gives the history without the deliveries of the table's other sources."""
        if not (source or self._has_later_sources):
            return self
        if source not in self._of_source:
            self._of_source[source] = History(load for load in self.records if _concerns(load, source))
        return self._of_source[source]

    def last_schema(self, source: str = "") -> Texts | None:
        """Gives the columns that a source last had. A record that read none repeats those of the record before."""
        reads = (load for load in reversed(self.records) if load.outcome in _READS)
        own = (load for load in reads if load.source == source or load.outcome == "rebuilt")
        return next((load.schema for load in own), None)

    def _set_loads_aside(self, load_id: int) -> None:
        """Makes every delivery pending again, but for those that an operator did not want."""
        self.rebuilt_at, self._standing = load_id, {}
        self.settled = [load for load in self.settled if load.is_unwanted]
        self.by_path = {path: load for path, load in self.by_path.items() if load.is_unwanted}

    def edited(self, load: Load) -> None:
        """Takes note that a record has been given files."""
        self.unsaved[load.id] = load
        self.by_path.update({path: load for path in load.files if self.by_path.get(path, load).id <= load.id})

    def move_file(self, old: str, new: str) -> None:
        """Gives a file another path in every record that has it."""
        del self.by_path[old]
        for load in (load for load in self.settled if old in load.files):
            load.files = {new if path == old else path: mark for path, mark in load.files.items()}
            load.delivery = load.delivery.replace(old, new)
            self.edited(load)

    def by_definition(self, newest_only: bool) -> list[list[Load]]:
        """Groups the standing loads by the definition that they go by, which is that of each group's first record.

        Loads before the last reload go by its definition: it went back as far as it was asked to, or could.
        """
        loads = sorted(self.newest_by_scope(), key=lambda load: load.id) if newest_only else self.standing
        reload = self.last_reload
        earlier = [load for load in loads if reload and load.id < reload.id]
        groups = [[reload, *earlier]] if reload and earlier else []
        later = groupby(loads[len(earlier) :], key=lambda load: (load.definition, load.layout, load.mapping))
        return groups + [list(alike) for _, alike in later]

    def with_corrected(self, load: Load) -> list[Load]:
        """Lists the load, the loads that it corrected, those that they corrected, and so on."""
        loads = [load]
        for each in loads:
            loads += [self.by_id[number] for number in each.corrects]
        return loads

    @property
    def last_reload(self) -> Load | None:
        """The record that ended the last reload or rebuild. Format 1 had none, so there it is the last load of one."""
        ends = (load for load in reversed(self.records) if load.outcome == "altered" or not load.definition)
        return next((load for load in ends if load.again), None)

    @property
    def standing(self) -> list[Load]:
        """The loads that were neither undone nor corrected."""
        return list(self._standing.values())

    @property
    def last(self) -> Load | None:
        """The last standing load."""
        return next(reversed(self._standing.values()), None)

    @property
    def last_unwanted(self) -> Load | None:
        """The last delivery's record, if it was skipped or undone."""
        return next((load for load in self.settled[-1:] if load.is_unwanted), None)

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
        """Gives the first load of a chain of corrections, or the load itself if it corrects none."""
        load = self.by_id.get(load_id)
        return (load and load.origin) or load_id

    def renamer(self, load_id: int, latest: Mapping[str, str], until: float = inf) -> Callable[[str], str]:
        """Gives today's name for a field as that load knew it. `latest` are renamings not yet recorded."""
        steps = [load.renamed for load in self._renaming if load_id < load.id <= until] + [latest]

        def rename(field: str) -> str:
            for step in steps:
                field = step.get(field, field)
            return field

        return rename

    def first_name(self, field: str) -> str:
        """Gives the name that a field had before any renaming."""
        for load in reversed(self._renaming):
            field = next((former for former, name in load.renamed.items() if name == field), field)
        return field

    def last_renaming(self) -> int:
        """Gives the id of the last record that renamed a column, or 0."""
        return self._renaming[-1].id if self._renaming else 0
