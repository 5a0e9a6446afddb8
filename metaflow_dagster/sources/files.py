"""Files as a source: which are pending, and how they form deliveries."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property

from metaflow_dagster.conform.column_names import bare_name
from metaflow_dagster.conform.expressions import names_in
from metaflow_dagster.datasets.files import read_files
from metaflow_dagster.datasets.stores import require_root
from metaflow_dagster.datasets.stores.base import SourceFile
from metaflow_dagster.errors import Held, command
from metaflow_dagster.frames.reading import Reading
from metaflow_dagster.ledger.history import History
from metaflow_dagster.ledger.records import Load
from metaflow_dagster.metadata.file_formats import is_json
from metaflow_dagster.metadata.path_patterns import PathMatcher, PathPattern
from metaflow_dagster.metadata.specs import ColumnSpec, Selector, TableSpec
from metaflow_dagster.sources.base import Delivery, OpenDelivery, ReloadState, Source
from metaflow_dagster.sources.connections import refuse_case_collisions
from metaflow_dagster.sources.file_checks import HEADER, SPELLING, check_headers, check_key_spellings
from metaflow_dagster.sources.origins import FilesByName, follow_moved_files, take_over_from_staging
from metaflow_dagster.sources.repeats import without_repeats
from metaflow_dagster.sources.staging import hold_late
from metaflow_dagster.sources.targets import target_of, with_original_text
from metaflow_dagster.tables.sensitivity import sensitivity


@dataclass(frozen=True)
class _Listing:
    """The pending deliveries, which stay the same for as long as `state` does."""

    state: object
    deliveries: list[Delivery]
    touched: list[SourceFile]


class FileSource(Source):
    """Files in a folder or an object store. One is pending when its content differs from what the ledger has."""

    def pending(self) -> list[Delivery]:
        assert self.spec.dataset
        if not self.spec.dataset.connection.active:
            return []
        refuse_case_collisions(self.spec, self.connections)
        files = self.connections.files(self.spec)
        if not files:
            require_root(
                self.spec.dataset.connection, self.catalog.tables.values(), self.connections.store(self.spec.dataset)
            )
        state, known = (self.history, len(self.history.records), files, len(self.reload.loads)), self._listing
        if known is None or known.state != state:
            take_over_from_staging(self.ledger, self.history)
            if any(file.path not in self.history.by_path for file in files):
                follow_moved_files(self.history, files, self._digest, self._has_moved)
            found = PendingFiles(self.spec, self.history, files, self._digest, self.reload)
            known = self.context.memo[self.spec.name] = _Listing(state, found.deliveries(), found.touched)
        return known.deliveries if self.reload.keeping_keys else hold_late(self.spec, known.deliveries, self.context)

    def _has_moved(self, load: Load, path: str) -> bool:
        """Whether the dataset's path has changed since this file of the load was read."""
        assert self.spec.dataset
        if load.source != self.spec.source_name:  # it came from a source that has left the seeds
            return False
        if load.definition and load.definition["source"].get("path") != self.spec.dataset.path:
            return True
        return self._has_left_the_path(path)

    def _has_left_the_path(self, path: str) -> bool:
        """Whether the dataset's path no longer matches this file's, in any case."""
        # The first pattern was compiled for the listing, and compiling another takes longer than all the rest.
        return not (
            self._matcher.path_regex().fullmatch(path) or self._matcher.path_regex(ignore_case=True).fullmatch(path)
        )

    @cached_property
    def _matcher(self) -> PathMatcher:
        assert self.spec.dataset
        return PathPattern(self.spec.dataset.path).matcher(self.spec.parameters)

    @property
    def _listing(self) -> _Listing | None:
        return self.context.memo.get(self.spec.name)

    def _digest(self, file: SourceFile) -> str:
        return self.connections.digest(self.spec, file)

    def record_findings(self) -> None:
        """Stores the new paths of files that moved, and the signatures of those that were only touched."""
        amended = dict(self.history.unsaved)
        while self._listing and self._listing.touched:
            file = self._listing.touched.pop()
            load, (digest, signature) = self.history.by_path[file.path], self.connections.mark(self.spec, file)
            if signature and digest == load.files[file.path][0]:
                load.files[file.path], amended[load.id] = [digest, signature], load
        if amended:
            self.ledger.amend(self.spec.name, list(amended.values()))

    def open(self, opened: OpenDelivery) -> Reading:
        """Opens the delivery's files. Closing `opened.resources` checks that they did not change meanwhile."""
        spec, files = self.spec, opened.delivery.files
        assert spec.dataset
        store = self.connections.store(spec.dataset)
        sensitive = sensitivity(self.catalog, self.ledger).may_reach(spec.name)
        reading = opened.resources.enter_context(
            read_files(store, files, spec.dataset, _names_expected(spec, files), sensitive)
        )
        lifted = {HEADER, SPELLING} if opened.txn.reloading else opened.accepted
        if HEADER not in lifted:
            check_headers(spec, reading, self.history, sensitive)

        def finish(error: type[BaseException] | None, *_: object) -> None:
            if SPELLING not in lifted and error in (None, Held):  # respelt keys may be what tripped another guard
                check_key_spellings(spec, reading, self.catalog, self.ledger)
            if not error:
                digests = reading.digests()
                opened.record.files = {f.path: self.connections.mark(spec, f, digests[f.path]) for f in files}

        opened.resources.push(finish)
        target = target_of(self.catalog, spec.dataset.connection, files[0].path) if files else None
        return with_original_text(reading, target, files) if target else reading

    def new_rows(self, opened: OpenDelivery, reading: Reading) -> Reading:
        return without_repeats(self.spec, opened, reading, self.history) if self.spec.load == "append" else reading

    @property
    def replays(self) -> bool:
        return self.spec.load != "consolidate"

    def lost(self, loads: Sequence[Load]) -> list[tuple[Load, str]]:
        if not self.replays:
            return []
        self.pending()  # follows files that have moved
        files, lost = {file.path: file for file in self.connections.files(self.spec)}, []
        grown: set[str] = set()  # files that a later load found to have only grown
        for load in sorted(loads, key=lambda load: load.at, reverse=True):
            lost += [] if load.files else super().lost([load])
            for path in load.files:
                if path not in files:
                    lost += [] if self._is_redated(load, path) else [(load, self._why_unlisted(path))]
                elif path not in grown and not self._serves(load, files[path]):
                    lost.append((load, f"{path} as it was then, and it has changed since"))
                (grown.add if load.extends else grown.discard)(path)
        return lost

    def _is_redated(self, load: Load, path: str) -> bool:
        """Whether the file has moved to a path that gains or loses {date}. A rebuild loads it from there."""
        same_name = (file for file in self._by_name.of(path) if bool(file.date) != load.dated)
        return any(self._digest(file) == load.files[path][0] for file in same_name)

    def _why_unlisted(self, path: str) -> str:
        assert self.spec.dataset
        if not self.connections.store(self.spec.dataset).exists(path):
            return f"{path}, which is gone"
        if self.connections.parameters and not self._has_left_the_path(path):
            return f"{path}, which --param leaves out"
        return f"{path}, which its dataset no longer finds"

    def can_give(self, files: Mapping[str, str], date: datetime | None) -> bool:
        of_date = [file for file in self.connections.files(self.spec) if file.date == date] if date else []
        return all(
            any(file.path == path for file in of_date)
            or any(self._digest(file) == digest for file in of_date)
            or any(self._digest(file) == digest for file in self._by_name.of(path) if not (date and file.date))
            for path, digest in files.items()
        )

    @cached_property
    def _by_name(self) -> FilesByName:
        return FilesByName(self.spec, self.connections.files(self.spec))

    def _serves(self, load: Load, file: SourceFile) -> bool:
        """Whether the file can stand for what was loaded. A dated one may be a correction that is yet to load."""
        content, last = self._digest(file), self.history.by_path.get(file.path, load)
        is_correction = content != last.files[file.path][0] or last.outcome == "outdated"
        return content == load.files[file.path][0] or (load.dated and is_correction)


def _names_expected(spec: TableSpec, files: Sequence[SourceFile]) -> list[str]:
    """Lists the column names that the seeds expect in these files, for the reader."""
    selectors = (s for column in spec.columns for alternatives in column.source for s in alternatives)
    names = [selector.value for selector in selectors if selector.kind == "name"]
    fixed = spec.dataset and spec.dataset.format == "fixed"  # its sources are positions, which no header has
    if spec.dataset and any(is_json(file.path, spec.dataset) for file in files):  # a file may have none of its keys
        names += [*_names_in_sql(spec), *filter(None, [spec.changed_at, spec.sequence])]
    return names + [column.name for column in spec.columns if fixed]


def _names_in_sql(spec: TableSpec) -> Iterator[str]:
    for sql in filter(None, [spec.where, spec.deletes_where, *(column.expression for column in spec.columns)]):
        with suppress(Held):  # the mapping says what is wrong with it
            yield from names_in(sql, "", "")


class PendingFiles:
    """Compares a listing with the ledger, and groups the files that have changed into deliveries.

    A reload takes the files of the loads that it makes again and those held as late, and no others.
    """

    def __init__(
        self,
        spec: TableSpec,
        history: History,
        files: Sequence[SourceFile],
        digest: Callable[[SourceFile], str],
        reload: ReloadState,
    ) -> None:
        self._spec, self._history, self._files, self._digest, self._reload = spec, history, files, digest, reload
        self._scoping = scoping_parameters(spec)
        self.touched: list[SourceFile] = []  # the same content under a new signature

    def deliveries(self) -> list[Delivery]:
        """Lists the pending deliveries, earliest first. Those that take the time of their load come last."""
        changed = self._wanted_again() if self._reload.tables else {f.path for f in self._files if self._changed(f)}
        changed |= self._wanted_by_rebuild()
        if self._spec.load == "consolidate":
            return self._consolidated(changed)
        if not changed:
            return []
        pending = (delivery for group in self._groups(changed) for delivery in self._of_group(*group))
        return sorted(map(self._in_time, pending), key=lambda each: each.time or datetime.max)

    def _groups(self, changed: set[str]) -> Iterator[tuple[list[SourceFile], list[Load]]]:
        """The files of each delivery that has a changed one, and the earlier loads of that delivery."""
        groups: dict[Hashable, list[SourceFile]] = defaultdict(list)
        for file in self._files:
            groups[self._group(file.path, file.date, file.parameters)].append(file)
        earlier: dict[Hashable, list[Load]] = defaultdict(list)
        for load in (load for load in self._history.standing if load.files):
            earlier[self._group(next(iter(load.files)), load.date, load.parameters)].append(load)
        for key, files in groups.items():
            if wanted := [file for file in files if file.path in changed]:
                as_before = self._reload.keeping_keys and all(map(self._is_unwanted, files))
                yield wanted if as_before else files, earlier[key]

    def _is_unwanted(self, file: SourceFile) -> bool:
        """Whether the file, as it is now, was last in a delivery that was skipped or undone."""
        load = self._history.by_path.get(file.path)
        return load is not None and load.is_unwanted and not self._changed(file)

    def _wanted_by_rebuild(self) -> set[str]:
        """Finds the files that the table had loaded, although a later delivery that had them too was not wanted."""
        if not (rebuild := self._reload.rebuild) or self._spec.name not in rebuild.loads:
            return set()
        if self._spec.load == "consolidate":  # as in a reload, it takes the files now present
            return set() if self._history.last else {file.path for file in self._files}
        unwanted = {(path, x.files[path][0]) for path, x in self._history.by_path.items() if x.is_unwanted}
        loads = (load for of_date in rebuild.loads[self._spec.name].values() if unwanted for load, _ in of_date)
        return {path for load in loads for path, (digest, _) in load.files.items() if (path, digest) in unwanted}

    def _wanted_again(self) -> set[str]:
        """Finds the files of a reload: those of the loads that it makes again, and those held as late."""
        last = self._history.by_path
        paths = {path for load in self._reload.left(self._history) for path in load.files}
        paths |= {path for path, load in last.items() if load.id in self._reload.loads}
        late = (file for file in self._files if (self._spec.name, file.path) in self._reload.late)
        return paths | {file.path for file in late if self._changed(file)}

    def _changed(self, file: SourceFile) -> bool:
        """Whether a file is new, or has other content than the ledger has. One that was only touched is noted."""
        load = self._history.by_path.get(file.path)
        if load is None:
            return True
        if load.outcome == "outdated" and self._spec.load == "replace" and not self._is_outdated(file):
            return True  # the newer delivery has been undone
        digest, signature = load.files[file.path]
        if signature == file.signature:
            return False
        if same := digest == self._digest(file):
            self.touched.append(file)
        return not same

    def _scope(self, parameters: Mapping[str, str]) -> tuple[str | None, ...]:
        return tuple(parameters.get(name) for name in self._scoping)

    def _group(self, path: str, date: datetime | None, parameters: Mapping[str, str]) -> Hashable:
        """Gives the key of a file's delivery: its date and scope if a delivery must be complete, or else its path."""
        return (date, self._scope(parameters)) if date and self._spec.needs_complete_deliveries else path

    def _consolidated(self, changed: set[str]) -> list[Delivery]:
        """Gives all the present files as one delivery, if any has come, changed or gone."""
        present = {file.path for file in self._files}
        last = {path for load in self._history.settled[-1:] for path in load.files}
        redone = self._reload.left(self._history)
        if not (redone if self._reload.tables else changed or present != last):
            return []
        date = max((file.date for file in self._files if file.date), default=None)
        if not present:
            message = (
                f"All the files of {self._spec.name} are gone. Put them back, or `{command('skip', self._spec.name)}`."
            )
            return [Delivery("no files", obstacle=Held(message))]
        return [Delivery(_name(self._files), date, tuple(self._files), corrects=redone)]

    def _of_group(self, files: list[SourceFile], earlier: list[Load]) -> list[Delivery]:
        """Makes the delivery of one group of files, which corrects or extends its `earlier` loads."""
        first = files[0]
        shared = {name: value for name, value in first.parameters.items() if len(files) == 1 or name in self._scoping}
        delivery = Delivery(_name(files), first.date, tuple(files), shared)
        if first.date:
            return [replace(delivery, corrects=tuple(earlier), obstacle=self._incomplete(files, earlier))]
        if self._reload.tables:
            return list(self._as_they_came(delivery, earlier))
        return [replace(delivery, extends=tuple(earlier)) if self._spec.load == "append" else delivery]

    def _as_they_came(self, delivery: Delivery, earlier: list[Load]) -> Iterator[Delivery]:
        """Gives one delivery for each load of an undated file, so that one which grew is reloaded in the same steps."""
        latest = max(load.at for load in earlier)
        for load in earlier:
            if load.id in self._reload.loads:
                grew_later = self._spec.load == "append" and load.at < latest
                yield replace(delivery, corrects=(load,), last_record=load.records if grew_later else None)

    def _incomplete(self, files: list[SourceFile], earlier: list[Load]) -> Held | None:
        """Gives the reason to hold a correction that lacks a file which its delivery had before, if it does."""
        gone = sorted({path for load in earlier for path in load.files} - {file.path for file in files})
        if not gone:
            return None
        return Held(
            f"{_name(files)} belongs to a delivery that was loaded with {', '.join(gone[:3])}, which is gone. Put it "
            f"back; or, if the delivery is complete without it, run `{command('accept', self._spec.name)}`.",
            guard="files_gone",
        )

    def _in_time(self, delivery: Delivery) -> Delivery:
        """Marks a `replace` delivery as outdated if a newer one has been loaded."""
        late = self._spec.load == "replace" and self._is_outdated(delivery)
        return replace(delivery, outdated=True) if late else delivery

    def _is_outdated(self, new: Delivery | SourceFile) -> bool:
        last = self._newest.get(self._scope(new.parameters))
        return bool(new.date and last and last.date and new.date < last.date)

    @cached_property
    def _newest(self) -> dict[tuple[str | None, ...], Load]:
        return {self._scope(load.parameters): load for load in self._reload.so_far(self._history)}


def _name(files: Sequence[SourceFile]) -> str:
    return files[0].path if len(files) == 1 else f"{files[0].path} and {len(files) - 1:,} more"


_NAME = re.compile(r"""'[^']*'|("[^"]*"|(?:\w|[^\0-\x7f])+)""")  # in SQL; \w alone would end at a combining mark


def open_parameters(spec: TableSpec) -> list[str]:
    """Lists the parameters that take their values from the files' paths."""
    if not (spec.dataset and spec.dataset.holds_files):
        return []
    return [name for name in PathPattern(spec.dataset.path).parameters if name not in spec.parameters]


def scoping_parameters(spec: TableSpec) -> list[str]:
    """Lists the path parameters that limit what a complete delivery speaks for."""
    names = open_parameters(spec)
    if spec.load == "merge":
        return [name for name in names if any(_feeds(name, column) for column in spec.business_key)]
    return [] if spec.load == "consolidate" else names


def scoping_columns(spec: TableSpec) -> list[ColumnSpec]:
    """Lists the columns of the business key that a path parameter feeds."""
    names = open_parameters(spec)
    return [column for column in spec.business_key if any(_feeds(name, column) for name in names)]


def _feeds(parameter: str, column: ColumnSpec) -> bool:
    if column.expression:
        return bare_name(parameter) in map(bare_name, filter(None, _NAME.findall(column.expression)))
    return any(_finds(selector, parameter) for alternatives in column.source for selector in alternatives)


def _finds(selector: Selector, parameter: str) -> bool:
    if selector.kind == "pattern":
        return re.search(selector.value, parameter) is not None
    return selector.kind == "name" and bare_name(selector.value) == bare_name(parameter)
