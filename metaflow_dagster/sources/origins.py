"""Knows a delivery by the files that it came from, whichever way it took.

So nothing is loaded twice when a folder moves, when staging is put in front of a table or taken away, or when a table
is rebuilt.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import PurePosixPath

from metaflow_dagster.datasets.stores.base import SourceFile
from metaflow_dagster.ledger.history import History
from metaflow_dagster.ledger.ledger import Ledger
from metaflow_dagster.ledger.records import Load
from metaflow_dagster.metadata.path_patterns import PathPattern
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.sources.base import Delivery, Rebuild, ReloadState

Files = Mapping[str, str]  # path: digest


def origins(ledger: Ledger, load: Load) -> list[Load]:
    """Follows a load upstream to the loads that read its input from outside."""
    return _behind(ledger, load.upstream) if load.upstream else [load]


def _behind(ledger: Ledger, upstream: Mapping[str, int]) -> list[Load]:
    """Follows these upstream loads to those that read their input from outside."""
    taken = (ledger.history(name).by_id.get(load_id) for name, load_id in upstream.items() if " -> " not in name)
    return [origin for load in taken if load for origin in origins(ledger, load)]


def _files(loads: Iterable[Load]) -> dict[str, str]:
    return {path: digest for load in loads for path, (digest, _) in load.files.items()}


def origin_files(ledger: Ledger, load: Load) -> Files:
    """Gives the files that a load's rows came from, directly or through staging."""
    return _files(origins(ledger, load))


def has_same_files(ledger: Ledger, load: Load, delivery: Delivery) -> bool:
    """Whether a delivery from other tables has the files that the load had, by content. True if it had none."""
    had = sorted(origin_files(ledger, load).values())
    return not had or had == sorted(_files(_behind(ledger, delivery.upstream)).values())


class EarlierWay:
    """What a table took by another way than today's source: straight from the files, or from other staging."""

    def __init__(self, ledger: Ledger, table: str, sources: Sequence[str]) -> None:
        self._ledger, history = ledger, ledger.history(table)
        rebuilt = {name: ledger.history(name).rebuilt_at for name in sources}

        def is_other(load: Load) -> bool:
            return any(load.upstream.get(name, -1) < since for name, since in rebuilt.items())

        self.standing = [load for load in history.standing if is_other(load)]
        passed_over = [load for load in history.settled if load.outcome != "loaded" and is_other(load)]
        loads = sorted([*self.standing, *passed_over], key=lambda load: load.id)
        self._loads = [(load, origin_files(ledger, load)) for load in loads]
        since = [load for load in history.settled if loads and not load.dated and not is_other(load)]
        self._overwritten = {path for load in since for path in origin_files(ledger, load)}

    def __bool__(self) -> bool:
        return bool(self._loads)

    def took(self, delivery: Delivery, reload: ReloadState) -> bool:
        """Whether the table has loaded or skipped the delivery's files as they are, and need not have them again."""
        if not (matches := self._matches(delivery)):
            return False
        load, files = matches[-1]
        behind = _behind(self._ledger, delivery.upstream)
        if sorted(files.values()) != sorted(_files(behind).values()) or not all(origin.files for origin in behind):
            return False
        return load.outcome != "loaded" or not (
            load.id in reload.loads or any(o.again and o.id > load.id for o in behind)
        )

    def correcting(self, delivery: Delivery, reload: ReloadState, appends: bool) -> Delivery:
        """Makes the delivery take the place of the loads that had its files."""
        earlier = [load for load, _ in self._matches(delivery) if load.outcome == "loaded"]
        if earlier and not delivery.date:
            whole = not any(origin.extends for origin in _behind(self._ledger, delivery.upstream))
            earlier = [load for load in earlier if whole and (appends or load.id in reload.loads)]
        return replace(delivery, corrects=tuple({x.id: x for x in (*delivery.corrects, *earlier)}.values()))

    def _matches(self, delivery: Delivery) -> list[tuple[Load, Files]]:
        """Lists the earlier loads that had the delivery's files, each with the files that it had."""
        files = _files(_behind(self._ledger, delivery.upstream)) if self._loads else {}
        alike = [(load, theirs) for load, theirs in self._loads if load.date == delivery.date and theirs]
        if not delivery.date:
            return [(load, theirs) for load, theirs in alike if (files.keys() & theirs.keys()) - self._overwritten]
        return [
            (load, theirs)
            for load, theirs in alike
            if files.keys() & theirs.keys()
            or {*files.values()} == {*theirs.values()}
            or self._had_them_elsewhere(load, delivery)
        ]

    def _had_them_elsewhere(self, load: Load, delivery: Delivery) -> bool:
        """Whether the load had files of the same names and parameters, from where the seeds pointed at that time."""
        return any(
            _place(old) != _place(new) and old.parameters == new.parameters and _names(old) & _names(new)
            for old in origins(self._ledger, load)
            for new in _behind(self._ledger, delivery.upstream)
            if old.definition and new.definition
        )


def _place(load: Load) -> list[object]:
    return [(load.definition or {})["source"].get(name) for name in ("connection", "path", "parameters")]


def _names(load: Load) -> set[str]:
    return {PurePosixPath(path).name for path in load.files}


def take_over_from_staging(ledger: Ledger, history: History) -> None:
    """Gives the loads that came through staging their files, now that the table reads those itself."""
    for load in [load for load in history.settled if load.upstream]:
        if len(behind := origins(ledger, load)) == 1 and (origin := behind[0]).files:
            load.files, load.parameters, load.upstream = dict(origin.files), origin.parameters, {}
            load.delivery, load.records, load.digest = origin.delivery, origin.records, origin.digest
            load.extends = origin.extends
            history.edited(load)


def follow_moved_files(
    history: History,
    files: Sequence[SourceFile],
    digest: Callable[[SourceFile], str],
    has_moved: Callable[[Load, str], bool],
) -> None:
    """Gives loaded files their new paths. One is known by its date and parameters, and its content or else its name.

    Once a file has been loaded from the new place, an undated one that repeats an old file is news like any other.
    """
    new = [file for file in files if file.path not in history.by_path]
    listed = {file.path for file in files} if new else set()
    old = {path: load for path, load in history.by_path.items() if new and path not in listed and has_moved(load, path)}
    last = history.last
    settling_in = last is not None and any(has_moved(last, path) for path in last.files)
    by_date, of_any_date = defaultdict(list), []
    for path, load in old.items():
        if _is_consolidated(load):  # its date is only that of its newest file
            of_any_date.append(path)
        elif load.dated or settling_in:
            by_date[load.date].append(path)
    for by_content in (True, False):
        for file in (file for file in new if file.path not in history.by_path):
            candidates = (*by_date[file.date], *of_any_date)
            alike = [p for p in candidates if old[p].parameters.items() <= file.parameters.items()]
            if by_content:
                alike = [path for path in alike if old[path].files[path][0] == digest(file)]
            named = [path for path in alike if PurePosixPath(path).name == PurePosixPath(file.path).name]
            if found := (named or (alike if by_content else []))[:1]:
                (of_any_date if _is_consolidated(old[found[0]]) else by_date[file.date]).remove(found[0])
                history.move_file(found[0], file.path)


def _is_consolidated(load: Load) -> bool:
    """Whether the load may have files of several dates."""
    return load.dated and (load.definition or {}).get("table", {}).get("load") == "consolidate"


def as_rebuilt(ledger: Ledger, table: str, deliveries: list[Delivery], rebuild: Rebuild) -> list[Delivery]:
    """Gives each delivery of a rebuild the loads that it stands for, and an undated one its original time.

    Files that are new to all the tables are left to the next run, so that a bad one cannot stop the rebuild.
    """
    if any(file.path in rebuild.known_files for file in rebuild.listed.get(table, ())):
        deliveries = [d for d in deliveries if not d.files or any(file.path in rebuild.known_files for file in d.files)]
    undated = sorted((load for load in ledger.history(table).standing if not load.dated), key=lambda load: load.at)
    floors, matched = {load.source: load.at for load in undated}, []
    for delivery in deliveries:
        floor = floors.get(delivery.source, datetime.min)
        paths = {file.path for file in delivery.files} or set(_files(_behind(ledger, delivery.upstream)))
        alike = [(load, had) for load, had in rebuild.loads[table].get(delivery.date, ()) if had & paths]
        earlier = tuple(load for load, had in alike if had == paths) or tuple(
            load for load, _ in alike if delivery.date
        )
        at = earlier[-1].at if earlier and not delivery.date and earlier[-1].at > floor else None
        matched.append(replace(delivery, rebuilds=earlier, first_loaded=at))
    return sorted(matched, key=lambda delivery: delivery.time or datetime.max) if rebuild.listed.get(table) else matched


class FilesByName:
    """Finds a file again by its name, after its dataset's folder or connection has changed.

    The name is the path below the dataset's fixed folder. That part holds the file's date and parameters.
    """

    def __init__(self, spec: TableSpec, files: Sequence[SourceFile]) -> None:
        assert spec.dataset
        depth = PathPattern(spec.dataset.path).matcher(spec.parameters).folder.count("/")
        self._files = {file.path.split("/", depth)[-1]: file for file in files}

    def of(self, path: str) -> list[SourceFile]:
        """Lists the files that are named as `path` ends, the longest match first."""
        parts = path.split("/")
        endings = ("/".join(parts[start:]) for start in range(len(parts)))
        return [self._files[ending] for ending in endings if ending in self._files]
