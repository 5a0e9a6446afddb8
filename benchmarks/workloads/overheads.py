"""What it costs to start, to do nothing, and to go through Dagster."""

from dataclasses import replace

from benchmarks.specs import Step, Workload
from benchmarks.tools import PROGRAMS
from benchmarks.workloads.customers import customer_seeds, many_files, many_tables

_JOB = ("dagster", "job", "execute", "-m", "metaflow_dagster.definitions", "-j", "load")
_IN_DAGSTER = ("python", str(PROGRAMS / "in_dagster.py"))
_IDLE = (r"(?i)nothing",)


def dagster(million: int) -> list[Workload]:
    return [
        *_both_ways(1, "one small table"),
        *_both_ways(20, "20 small tables"),
        *_both_ways(1, "one small table, PostgreSQL", postgres=True),
        *_both_ways(20, "20 small tables, PostgreSQL", postgres=True),
        _definitions("definitions-1", "Definitions for one table", 1),
        _definitions("definitions-1000", "Definitions for 1,000 tables", million // 1000),
        _tick("sensor-10k", "Those for one table, and a sensor tick over 10,000 new files", million // 100),
    ]


def _definitions(name: str, title: str, count: int) -> Workload:
    seeds = customer_seeds(tables=[f"t{number}" for number in range(count)])
    return Workload(name, title, (Step(command=_IN_DAGSTER),) * 2, seeds, says=(rf"\b{count} assets",))


def _tick(name: str, title: str, files: int) -> Workload:
    """The tick in the set-up makes Dagster's instance. It leaves no cursor, so the files are still new."""
    waiting = many_files(name, title, files, 10, "append")
    steps = (replace(waiting.steps[0], command=(*_IN_DAGSTER, "tick")),) * 2
    return replace(waiting, steps=steps, checks=(), says=(r"1 runs|to stop changing",), base="definitions-1")


def _both_ways(count: int, title: str, postgres: bool = False) -> list[Workload]:
    """The second load is timed, so Dagster's instance already exists. It is a lasting one, on SQLite."""
    size = f"pg-{count}" if postgres else count
    plain = replace(many_tables(f"run-{size}", f"`mfd run`, {title}", count, loads=2), postgres_warehouse=postgres)
    steps = tuple(replace(step, command=_JOB) for step in plain.steps)
    title = f"`dagster job execute`, {title}"
    return [plain, replace(plain, name=f"dagster-{size}", title=title, steps=steps, base=plain.name)]


def startup(million: int) -> list[Workload]:
    return [
        Workload("help", "`mfd --help`", (Step(command=("mfd", "--help")),), says=("Usage",)),
        _on_sample("validate", "validate", (r"\d+ tables",)),
        _on_sample("status", "status", (r"dw\.customer",)),
        _on_sample("idle", "run", _IDLE),
        _idle("idle-10", "Nothing to do, 10 loaded files", 10),
        replace(_idle("idle-10k", "Nothing to do, 10,000 loaded files", million // 100), base="idle-10"),
    ]


def _on_sample(name: str, command: str, says: tuple[str, ...]) -> Workload:
    steps = Step(command=("mfd", "init", ".")), Step(), Step(command=("mfd", command))
    return Workload(name, f"`mfd {command}` on the loaded sample", steps, says=says)


def _idle(name: str, title: str, files: int) -> Workload:
    loaded = many_files(name, title, files, 10, "append")
    return replace(loaded, steps=loaded.steps * 2, says=_IDLE)
