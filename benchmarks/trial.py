"""One tool on one workload: set up once, then copied, timed and checked."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from benchmarks import cache
from benchmarks.checks import verify
from benchmarks.inputs import input_folder, let_settle, megabytes
from benchmarks.machine import describe_machine
from benchmarks.postgres import Database, source_database
from benchmarks.process import measure
from benchmarks.specs import Result, Workload
from benchmarks.tools import Mfd, Places, Tool


@dataclass(frozen=True)
class Trial:
    workload: Workload
    tool: Tool
    server: str = ""
    keep: Path | None = None

    def prepare(self) -> None:
        """Builds what can be cached: the inputs, the tool's environment, and the state before the timed step."""
        self._source(len(self.workload.steps) - 1)
        _ = self._state

    def run(self, check: bool) -> Result:
        self.prepare()
        database = self._database(f"run_{self._label}")
        with cache.scratch(self._label) as folder:
            try:
                return self._time(folder, database, check)
            finally:
                self._keep(folder, "after")
                if database and not self.keep:
                    database.drop()

    def _time(self, folder: Path, database: Database | None, check: bool) -> Result:
        command = self._restore(folder, database)
        self._keep(folder, "before", command)
        taken = measure(command, folder)
        stored = database.megabytes() if database else megabytes(folder, "warehouse.duckdb*")
        lake = folder / "lake" if self.workload.job and self.workload.job.to_delta else None
        stored += sum(file.stat().st_size for file in lake.rglob("*.*")) / 1e6 if lake else 0
        if check:
            warehouse = database.url if database else folder / "warehouse.duckdb"
            verify(self.workload, lake or warehouse, self.tool.current, taken.output)
        size = megabytes(input_folder(self.workload.steps[-1].files))
        figures = round(taken.peak_mb), round(stored, 1), round(size, 3)
        return Result(self.tool.versions, describe_machine(), [round(taken.seconds, 3)], *figures)

    def _restore(self, folder: Path, database: Database | None) -> list[str]:
        """Copies the set-up state, and gives the timed step's command."""
        state, template = self._state
        shutil.copytree(state, folder, dirs_exist_ok=True)
        for file in folder.glob("*.duckdb"):
            with file.open("r+b") as copy:
                os.fsync(copy.fileno())  # or the tool's first commit would pay for writing the copy out
        if database:
            database.create(template)
        return self._command(len(self.workload.steps) - 1, folder, database)

    @property
    def _label(self) -> str:
        """Workloads with the same set-up share its state."""
        work = self.workload
        return f"{self.tool.name}_{cache.digest(work.steps[:-1], work.seeds, work.job, work.postgres_warehouse)}"

    @cached_property
    def _state(self) -> tuple[Path, Database | None]:
        name, database = f"states/{self._label}", self._database(self._label)
        stamp = cache.digest(self.tool.code, self.tool.versions, database)
        if not database:
            return cache.cached(name, stamp, self._set_up), None
        if database.stamp() != stamp:
            shutil.rmtree(cache.root() / name, ignore_errors=True)
        return cache.cached(name, stamp, lambda state: database.fill(stamp, lambda: self._set_up(state))), database

    def _set_up(self, state: Path) -> None:
        with cache.scratch(self._label) as folder:
            for number in range(-1 if self.tool.warms_up else 0, len(self.workload.steps) - 1):
                measure(self._command(number, folder, self._database(self._label)), folder)
            for entry in folder.iterdir():
                entry.rename(state / entry.name)

    def _command(self, number: int, folder: Path, database: Database | None) -> list[str]:
        places = Places(folder, self._source(max(number, 0)), database.url if database else None)
        return self.tool.command(self.workload, number, places)

    def _source(self, number: int) -> str:
        folder = input_folder(self.workload.steps[number].files)
        if self.workload.postgres_source and self.workload.job:
            return source_database(self.server, folder, self.workload.job).url
        let_settle(folder)
        return folder.as_posix()

    def _database(self, label: str) -> Database | None:
        return Database(self.server, label) if self.workload.postgres_warehouse else None

    def _keep(self, folder: Path, moment: str, command: list[str] | None = None) -> None:
        if self.keep:
            copy = self.keep / self.workload.name / self.tool.name / moment
            shutil.rmtree(copy, ignore_errors=True)
            shutil.copytree(folder, copy)
            if command:
                (copy / "command.txt").write_text(subprocess.list2cmdline(command) + "\n")


class LogTrial(Trial):
    """A replication slot cannot be kept for later, so each run sets up a source and a first copy of its own."""

    def prepare(self) -> None:
        self._source(0)

    def run(self, check: bool) -> Result:
        assert self.workload.job
        source = Database(self.server, f"log_{self.tool.name}")
        source.create(source_database(self.server, input_folder(self.workload.steps[0].files), self.workload.job))
        try:
            with cache.scratch(self._label) as folder:
                places = Places(folder, source.url, None)
                source.run("alter table customer add primary key (code)")
                measure(self.tool.command(self.workload, 0, places), folder)
                source.run(*self.workload.logged)
                taken = measure(self.tool.command(self.workload, 1, places), folder)
                if check:
                    live = "not _is_deleted" if isinstance(self.tool, Mfd) else self.tool.current
                    verify(self.workload, folder / "warehouse.duckdb", live, taken.output)
                figures = round(taken.peak_mb), round(megabytes(folder, "warehouse.duckdb*"), 1)
                return Result(self.tool.versions, describe_machine(), [round(taken.seconds, 3)], *figures)
        finally:
            source.drop()  # with its slot
