"""What a workload is, and what timing one gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

Seeds = Mapping[str, Sequence[Mapping[str, str]]]


@dataclass(frozen=True)
class Files:
    """The rows of a query as a file, or as one file per value of its `part` column if `name` holds `{}`."""

    name: str
    query: str
    options: str = ""
    encoding: str = "utf-8"


@dataclass(frozen=True)
class Step:
    """One process. The source then holds `files` and nothing else. Only `mfd` reads `command`."""

    files: tuple[Files, ...] = ()
    command: tuple[str, ...] = ("mfd", "run")


@dataclass(frozen=True)
class Check:
    """`actual` reads a tool's warehouse, where `{current}` marks a current version. `expected` reads no data at all."""

    actual: str
    expected: str


@dataclass(frozen=True)
class Job:
    """The task as the other tools get it. `load` is type1, type2, delta, append, copy, arrow, log or facts."""

    load: str
    tables: tuple[str, ...]
    columns: Mapping[str, str]
    unmapped: Mapping[str, str] = field(default_factory=dict)  # the files' last columns, which are not to be loaded
    extension: str = "csv"
    to_delta: bool = False  # the result is a Delta table for each, in lake/dw


@dataclass(frozen=True)
class Workload:
    """The last step is timed, and must print every pattern in `says`. `base` names the workload to compare with."""

    name: str
    title: str
    steps: tuple[Step, ...]
    seeds: Seeds = field(default_factory=dict)
    checks: tuple[Check, ...] = ()
    says: tuple[str, ...] = ()
    job: Job | None = None
    tools: tuple[str, ...] = ("mfd",)
    base: str | None = None
    postgres_source: bool = False
    postgres_warehouse: bool = False
    logged: tuple[str, ...] = ()  # what is run at the source between two steps, for the second to find in the log


@dataclass(frozen=True)
class Result:
    """A result with an `error` has no figures."""

    versions: str
    machine: str
    seconds: Sequence[float] = ()
    peak_mb: float = 0
    stored_mb: float = 0
    input_mb: float = 0
    error: str | None = None


class Failed(Exception):
    """A tool ended badly, or its result is wrong."""
