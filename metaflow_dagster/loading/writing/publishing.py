"""Writes a delivery to a file target."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import partial

import polars as pl

from metaflow_dagster.errors import Held
from metaflow_dagster.loading.deliveries.delivery import Delivery
from metaflow_dagster.loading.ledger.records import Load
from metaflow_dagster.loading.outputs import Outputs
from metaflow_dagster.loading.tables.work import Work
from metaflow_dagster.loading.writing.adding import replaced_loads
from metaflow_dagster.loading.writing.deletes import guard_deletes
from metaflow_dagster.loading.writing.intake import Intake
from metaflow_dagster.loading.writing.tally import Tally
from metaflow_dagster.metadata.path_patterns import PathPattern


@dataclass(frozen=True)
class Publishing:
    work: Work
    intake: Intake
    delivery: Delivery
    accepted: Collection[str]
    outputs: Outputs

    def run(self, run_parameters: Mapping[str, str]) -> tuple[Tally, str | None]:
        """Also gives the path that was written, if any."""
        table, count = self.intake.table, self.intake.spool.rows
        if table.spec.load == "append" and not count and not self._own_files:
            return Tally(), None
        path = self._path(run_parameters)
        self._refuse_overwriting(path)
        self._count()
        if self._holds_newer(path):
            return Tally(), None
        self._write(path, self.intake.rows())
        for stale in sorted(self._own_files - {path}) if path in self._own_files else ():
            self._write(stale, [next(self.intake.rows()).clear()])
        tally = Tally(inserted=count, changed=True)
        tally.show(table, None, next(self.intake.rows()))
        return tally, path

    @property
    def _own_files(self) -> set[str]:
        """Those that this delivery wrote before: several, if its file grew and was then replaced."""
        return {load.output for load in self.delivery.corrects if load.output}

    def _path(self, run_parameters: Mapping[str, str]) -> str:
        spec = self.intake.table.spec
        assert spec.target
        parameters = {**run_parameters, **self.delivery.parameters, **spec.target_parameters}
        time = self.delivery.time or self.work.stamp.time
        return PathPattern(spec.target.path).render(parameters, time, spec.target.timezone)

    def _write(self, path: str, rows: Iterable[pl.DataFrame]) -> None:
        from metaflow_dagster.datasets.writers import write_file

        table, target = self.intake.table, self.intake.table.spec.target
        assert target
        columns = {column.name: table.design.types[field] for field, column in table.columns.items()}
        chunks = (chunk.select(table.columns.keys()) for chunk in rows)
        write = partial(write_file, name=path, dataset=target, columns=columns, chunks=chunks)
        self.outputs.write(self.work.warehouse, table.spec, path, write)

    def _count(self) -> None:
        """Guards against shrinking. A reload compares each date with what it was, not with the newest."""
        table, count = self.intake.table, self.intake.spool.rows
        before = 0 if self.delivery.outdated else _rows(replaced_loads(table, self.delivery))
        table.rows = (table.history.rows or 0) + (0 if self.delivery.outdated else count - before)
        if table.spec.load != "append":
            before = _rows(self.delivery.corrects) if self.work.reloading else before
            guard_deletes(table.spec, self.intake.reading.place, before - count, before, self.accepted)

    def _writers(self, path: str) -> list[Load]:
        return [load for load in self.intake.table.history.settled if load.output == path]

    def _holds_newer(self, path: str) -> bool:
        """A path that names only the month, say, keeps the month's newest delivery."""
        date = self.delivery.date
        return self.delivery.outdated and date is not None and any(load.at > date for load in self._writers(path))

    def _refuse_overwriting(self, path: str) -> None:
        spec, parameters = self.intake.table.spec, self.delivery.parameters
        if spec.load == "append":
            taken = path not in self._own_files and self.outputs.exists(spec, path)
        else:
            taken = bool(parameters) and any(load.parameters != parameters for load in self._writers(path)[-1:])
        if taken:
            raise Held(
                f"{self.intake.reading.place} would overwrite {path}, which holds another delivery. Give each delivery "
                "a path of its own: put the source's parameters in the target's path, or a time, as in "
                "{date:%Y%m%dT%H%M%S%f}."
            )


def _rows(loads: Iterable[Load]) -> int:
    return sum(load.counts.inserted for load in loads)
