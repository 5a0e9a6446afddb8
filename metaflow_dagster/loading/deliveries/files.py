"""Which files are pending, and how they form deliveries."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from shlex import quote

from metaflow_dagster.datasets.stores.base import SourceFile
from metaflow_dagster.errors import Held
from metaflow_dagster.loading.deliveries.delivery import Delivery
from metaflow_dagster.loading.deliveries.redo import Redo
from metaflow_dagster.loading.deliveries.scope import scoping_parameters
from metaflow_dagster.loading.ledger.history import History
from metaflow_dagster.loading.ledger.records import Load
from metaflow_dagster.metadata.specs import TableSpec


class PendingFiles:
    """A reload takes the files of the loads that it makes again and those held as late, and no others."""

    def __init__(
        self,
        spec: TableSpec,
        history: History,
        files: Sequence[SourceFile],
        digest: Callable[[SourceFile], str],
        redo: Redo,
    ) -> None:
        self._spec, self._history, self._files, self._digest, self._redo = spec, history, files, digest, redo
        self._scoping = scoping_parameters(spec)
        self.touched: list[SourceFile] = []  # the same content under a new signature

    def deliveries(self) -> list[Delivery]:
        changed = self._wanted_again() if self._redo.tables else {f.path for f in self._files if self._changed(f)}
        if self._spec.load == "consolidate":
            return self._consolidated(changed)
        if not changed:
            return []
        newest = {self._scope(load.parameters): load for load in self._redo.so_far(self._history)}
        pending = (delivery for group in self._groups(changed) for delivery in self._of_group(*group))
        return sorted((self._in_time(each, newest) for each in pending), key=lambda each: each.time or datetime.max)

    def _groups(self, changed: set[str]) -> Iterator[tuple[list[SourceFile], list[Load]]]:
        """The files of each delivery that has a changed one, and the earlier loads of that delivery."""
        groups: dict[Hashable, list[SourceFile]] = defaultdict(list)
        for file in self._files:
            groups[self._group(file.path, file.date, file.parameters)].append(file)
        earlier: dict[Hashable, list[Load]] = defaultdict(list)
        for load in self._history.standing:
            earlier[self._group(next(iter(load.files), ""), load.date, load.parameters)].append(load)
        return ((files, earlier[key]) for key, files in groups.items() if any(f.path in changed for f in files))

    def _wanted_again(self) -> set[str]:
        last = self._history.by_path
        paths = {path for load in self._redo.left(self._history) for path in load.files}
        paths |= {path for path, load in last.items() if load.id in self._redo.loads}
        late = (file for file in self._files if (self._spec.name, file.path) in self._redo.late)
        return paths | {file.path for file in late if self._changed(file)}

    def _changed(self, file: SourceFile) -> bool:
        load = self._history.by_path.get(file.path)
        if load is None:
            return True
        digest, signature = load.files[file.path]
        if signature == file.signature:
            return False
        if same := digest == self._digest(file):
            self.touched.append(file)
        return not same

    def _scope(self, parameters: Mapping[str, str]) -> tuple[str | None, ...]:
        return tuple(parameters.get(name) for name in self._scoping)

    def _group(self, path: str, date: datetime | None, parameters: Mapping[str, str]) -> Hashable:
        return (date, self._scope(parameters)) if date and self._spec.needs_complete_deliveries else path

    def _consolidated(self, changed: set[str]) -> list[Delivery]:
        present = {file.path for file in self._files}
        last = {path for load in self._history.settled[-1:] for path in load.files}
        redone = self._redo.left(self._history)
        if not (redone if self._redo.tables else changed or present != last):
            return []
        date = max((file.date for file in self._files if file.date), default=None)
        if not present:
            message = (
                f"All the files of {self._spec.name} are gone. Put them back, or `mfd skip {quote(self._spec.name)}`."
            )
            return [Delivery("no files", obstacle=Held(message))]
        return [Delivery(_name(self._files), date, tuple(self._files), corrects=redone)]

    def _of_group(self, files: list[SourceFile], earlier: list[Load]) -> list[Delivery]:
        first = files[0]
        shared = {name: value for name, value in first.parameters.items() if len(files) == 1 or name in self._scoping}
        delivery = Delivery(_name(files), first.date, tuple(files), shared)
        if first.date:
            return [replace(delivery, corrects=tuple(earlier), obstacle=self._incomplete(files, earlier))]
        if self._redo.tables:
            return list(self._as_they_came(delivery, earlier))
        return [replace(delivery, extends=tuple(earlier)) if self._spec.load == "append" else delivery]

    def _as_they_came(self, delivery: Delivery, earlier: list[Load]) -> Iterator[Delivery]:
        """An undated file that grew is loaded again in the same steps."""
        latest = max(load.at for load in earlier)
        for load in earlier:
            if load.id in self._redo.loads:
                grew_later = self._spec.load == "append" and load.at < latest
                yield replace(delivery, corrects=(load,), last_record=load.records if grew_later else None)

    def _incomplete(self, files: list[SourceFile], earlier: list[Load]) -> Held | None:
        gone = sorted({path for load in earlier for path in load.files} - {file.path for file in files})
        if not gone:
            return None
        return Held(
            f"{_name(files)} belongs to a delivery that was loaded with {', '.join(gone[:3])}, which is gone. Put it "
            f"back; or, if the delivery is complete without it, run `mfd accept {quote(self._spec.name)}`.",
            guard="files_gone",
        )

    def _in_time(self, delivery: Delivery, newest: dict[tuple[str | None, ...], Load]) -> Delivery:
        last = newest.get(self._scope(delivery.parameters))
        late = self._spec.load == "replace" and delivery.date and last and last.date and delivery.date < last.date
        return replace(delivery, outdated=True) if late else delivery


def _name(files: Sequence[SourceFile]) -> str:
    return files[0].path if len(files) == 1 else f"{files[0].path} and {len(files) - 1:,} more"
