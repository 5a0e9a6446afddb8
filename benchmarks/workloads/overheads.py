"""What it costs to start, to do nothing, and to go through Dagster."""

from dataclasses import replace

from benchmarks.specs import Step, Workload
from benchmarks.workloads.customers import many_files, many_tables

_JOB = ("dagster", "job", "execute", "-m", "metaflow_dagster.definitions", "-j", "load")
_IDLE = (r"(?i)nothing",)


def dagster() -> list[Workload]:
    return [*_both_ways(1, "one small table"), *_both_ways(20, "20 small tables")]


def _both_ways(count: int, title: str) -> list[Workload]:
    """The second load is timed, so Dagster's instance already exists. It is a lasting one, on SQLite."""
    plain = many_tables(f"run-{count}", f"`mfd run`, {title}", count, loads=2)
    steps = tuple(replace(step, command=_JOB) for step in plain.steps)
    title = f"`dagster job execute`, {title}"
    return [plain, replace(plain, name=f"dagster-{count}", title=title, steps=steps, base=plain.name)]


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
