"""The tools that are timed: how each is installed, told its task and started."""

import compileall
import csv
import json
import shutil
import subprocess
import sys
import sysconfig
import venv
from dataclasses import asdict, dataclass
from functools import cached_property
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from benchmarks import cache
from benchmarks.specs import Failed, Seeds, Workload

PROGRAMS = Path(__file__).parent / "programs"


@dataclass(frozen=True)
class Places:
    """Where a step runs, reads and writes. `source` is a folder or a URL. With no `warehouse` URL it writes DuckDB."""

    folder: Path
    source: str
    warehouse: str | None


class Mfd:
    name = "mfd"
    current = "_is_current"
    warms_up = False
    versions = ", ".join(f"{name} {version(name)}" for name in ("metaflow_dagster", "polars", "duckdb"))

    @cached_property
    def code(self) -> str:
        """Changes with the product's source, so that no state outlives the code that stored it."""
        spec = find_spec("metaflow_dagster")
        assert spec and spec.origin
        compileall.compile_dir(Path(spec.origin).parent, quiet=1)  # as pip does for the peers
        return cache.digest([path.read_bytes() for path in sorted(Path(spec.origin).parent.rglob("*.py"))])

    def command(self, workload: Workload, number: int, places: Places) -> list[str]:
        if workload.seeds:
            _write_seeds(workload.seeds, places)
        program, *arguments = workload.steps[number].command
        return [shutil.which(program, path=sysconfig.get_path("scripts")) or program, *arguments]


@dataclass(frozen=True)
class Program:
    """A script in programs/, run in an environment of its own if it has requirements.

    One that `warms_up` is first called, untimed, as step -1, to write and compile its project.
    """

    name: str
    current: str
    packages: tuple[str, ...]
    requirements: tuple[str, ...] = ()
    warms_up: bool = False

    @property
    def script(self) -> Path:
        return PROGRAMS / f"with_{self.name}.py"

    @property
    def code(self) -> str:
        return cache.digest(self.script.read_bytes(), (PROGRAMS / "task.py").read_bytes())

    @cached_property
    def python(self) -> str:
        if not self.requirements:
            return sys.executable
        return _python_in(cache.cached(f"envs/{self.name}", cache.digest(self.requirements), self._install))

    @cached_property
    def versions(self) -> str:
        code = "import sys, importlib.metadata as m; print(*(f'{p} {m.version(p)}' for p in sys.argv[1:]), sep=', ')"
        return subprocess.check_output([self.python, "-c", code, *self.packages], text=True).strip()

    def command(self, workload: Workload, number: int, places: Places) -> list[str]:
        assert workload.job
        task = asdict(workload.job) | {"step": number, "source": places.source, "warehouse": places.warehouse}
        (places.folder / "task.json").write_text(json.dumps(task))
        return [self.python, str(self.script)]

    def _install(self, folder: Path) -> None:
        print(f"Installing {self.name} in {folder}", file=sys.stderr)
        venv.create(folder, with_pip=True)
        if subprocess.call([_python_in(folder), "-m", "pip", "install", "--quiet", *self.requirements]):
            raise Failed(f"pip could not install {self.name}")


def _python_in(environment: Path) -> str:
    return str(Path(sysconfig.get_path("scripts", "venv", {"base": str(environment)})) / "python")


def _write_seeds(seeds: Seeds, places: Places) -> None:
    folder = places.folder / "metadata_seeds"
    folder.mkdir(exist_ok=True)
    warehouse = f"warehouse = {json.dumps(places.warehouse)}\n" if places.warehouse else ""
    (folder / "settings.toml").write_text(f"{warehouse}[connections.input]\nurl = {json.dumps(places.source)}\n")
    for name, rows in seeds.items():
        with (folder / f"{name}.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)))
            writer.writeheader()
            writer.writerows(rows)


Tool = Mfd | Program
_DLT = ("dlt[deltalake,duckdb,parquet,postgres,sql-database]>=1.31,<2", "connectorx", "adbc-driver-postgresql")
_DBT = ("dbt-core<1.12", "dbt-duckdb>=1.12,<2", "dbt-postgres")
_SINGER = ("meltanolabs-tap-postgres>=0.10,<0.11", "duckdb>=2,<3")
_TOOLS: tuple[Tool, ...] = (
    Mfd(),
    Program("sql", "valid_to is null", ("duckdb",)),
    Program("dlt", "_dlt_valid_to is null", ("dlt", "duckdb"), _DLT),
    Program("dbt", "dbt_valid_to is null", ("dbt-core", "dbt-duckdb", "dbt-postgres", "duckdb"), _DBT, warms_up=True),
    Program("sqlmesh", "valid_to is null", ("sqlmesh", "duckdb"), ("sqlmesh>=0.236,<0.237",), warms_up=True),
    Program("singer", "_sdc_deleted_at is null", ("meltanolabs-tap-postgres", "duckdb"), _SINGER),
)
TOOLS = {tool.name: tool for tool in _TOOLS}
PEERS = ("dlt", "dbt", "sqlmesh", "singer")
