"""Writes a delivery to a file target."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import polars as pl

from metaflow_dagster.errors import Held
from metaflow_dagster.ledger.records import Load
from metaflow_dagster.loading.intake import Intake
from metaflow_dagster.loading.row_writer import RowWriter
from metaflow_dagster.loading.writer import Written
from metaflow_dagster.metadata.output_paths import overwrites_input
from metaflow_dagster.metadata.path_patterns import PathPattern
from metaflow_dagster.sources.base import OpenDelivery
from metaflow_dagster.sources.targets import FileTargets
from metaflow_dagster.tables.writing import Tally


@dataclass(frozen=True)
class FileWrite:
    """One delivery on its way to a file target. `writer` has the rules of the table's kind of load."""

    writer: RowWriter
    opened: OpenDelivery
    intake: Intake
    targets: FileTargets

    def run(self, run_parameters: Mapping[str, str]) -> Written:
        """Checks the delivery, and writes it to the file that the target's path names."""
        self.intake.take()
        self.opened.check()
        table, count = self.intake.table, self.intake.spool.rows
        if self.writer.keeps_history and not count and not self._own_files:
            return Written(Tally())
        path = self._path(run_parameters)
        self._refuse_overwriting(path)
        self._count()
        if self._holds_newer(path):
            return Written(Tally())
        self._write(path, self.intake.rows())
        for stale in sorted(self._own_files - {path}) if path in self._own_files else ():
            self._write(stale, [next(self.intake.rows()).clear()])
        tally = Tally(inserted=count, changed=True)
        tally.show(table, None, next(self.intake.rows()))
        return Written(tally, output=path)

    @property
    def _own_files(self) -> set[str]:
        """The files that this delivery wrote before: several, if its own file grew and was then replaced."""
        return {load.output for load in (*self.opened.delivery.corrects, *self.opened.delivery.rebuilds) if load.output}

    def _path(self, run_parameters: Mapping[str, str]) -> str:
        spec = self.intake.table.spec
        assert spec.target
        parameters = {**run_parameters, **self.opened.delivery.parameters, **spec.target_parameters}
        time = self.opened.delivery.time or self.opened.txn.stamp.time
        return PathPattern(spec.target.path).render(parameters, time, spec.target.timezone)

    def _write(self, path: str, rows: Iterable[pl.DataFrame]) -> None:
        self.targets.write(self.opened.txn.warehouse, self.intake.table.spec, path, self._file_of(path, rows))

    def _file_of(self, path: str, rows: Iterable[pl.DataFrame]) -> Callable[[Path], object]:
        """A function that writes the rows to a local file, in the target's format."""
        from metaflow_dagster.datasets.writers import write_file

        table, target = self.intake.table, self.intake.table.spec.target
        assert target
        columns = {column.name: table.schema.types[field] for field, column in table.columns.items()}
        chunks = (chunk.select(table.columns.keys()) for chunk in rows)
        return partial(write_file, name=path, dataset=target, columns=columns, chunks=chunks)

    def _count(self) -> None:
        """Updates the table's row count, and holds a delivery that would shrink it too much.

        A reload compares each date with what it was, not with the newest.
        """
        table, count = self.intake.table, self.intake.spool.rows
        before = (
            0
            if self.opened.delivery.outdated
            else _rows(self.writer.replaced_loads(table.history, self.opened.delivery))
        )
        table.rows = (table.history.rows or 0) + (0 if self.opened.delivery.outdated else count - before)
        if not self.writer.keeps_history:
            before = _rows(self.opened.delivery.corrects) if self.opened.txn.reloading else before
            self.writer.guard(self.opened, self.intake, before)

    def _writers(self, path: str) -> list[Load]:
        """Lists the loads that have written this path."""
        return [load for load in self.intake.table.history.settled if load.output == path]

    def _holds_newer(self, path: str) -> bool:
        """Whether the file at this path has a newer delivery's rows, which must stay.

        A path that names only the month, say, keeps the month's newest delivery.
        """
        date = self.opened.delivery.date
        return (
            self.opened.delivery.outdated and date is not None and any(load.at > date for load in self._writers(path))
        )

    def _refuse_overwriting(self, path: str) -> None:
        """Holds the delivery if its file would overwrite an input, or another delivery's rows."""
        spec, parameters, catalog = self.intake.table.spec, self.opened.delivery.parameters, self.opened.txn.catalog
        if fault := overwrites_input(spec, path, catalog.tables, catalog.sources):
            raise Held(f"{self.intake.reading.place}: {fault}")
        if self.writer.keeps_history:
            taken = path not in self._own_files and self.targets.exists(spec, path)
            if taken and not self._writers(path):
                return self._refuse_unless_same(path)
        else:
            taken = bool(parameters) and any(load.parameters != parameters for load in self._writers(path)[-1:])
        if taken:
            raise Held(
                f"{self.intake.reading.place} would overwrite {path}, which holds another delivery. Give each delivery "
                "a path of its own: put the source's parameters in the target's path, or a time, as in "
                "{date:%Y%m%dT%H%M%S%f}."
            )

    def _refuse_unless_same(self, path: str) -> None:
        """Holds the delivery unless the file, which no load in the ledger wrote, is just what it would write.

        A warehouse that has since been deleted may have left such a file.
        """
        if not self.targets.has_content(self.intake.table.spec, path, self._file_of(path, self.intake.rows())):
            raise Held(
                f"{self.intake.reading.place} would overwrite {path}, which no load of this warehouse wrote. If an "
                "earlier warehouse left it, remove it. Otherwise give the target a path of its own."
            )


def _rows(loads: Iterable[Load]) -> int:
    return sum(load.counts.inserted for load in loads)
