"""The task that the benchmark leaves in the current folder for the programs beside this file."""

import json
from pathlib import Path

_TASK = json.loads(Path("task.json").read_text())
LOAD: str = _TASK["load"]
TABLES: list[str] = _TASK["tables"]
COLUMNS: dict[str, str] = _TASK["columns"]
STEP: int = _TASK["step"]
SOURCE: str = _TASK["source"]
WAREHOUSE: str | None = _TASK["warehouse"]
ATTRIBUTES = [name for name in COLUMNS if name != "code"]


def files(table: str) -> list[Path]:
    return sorted(Path(SOURCE, table).glob("*.csv"))


def pattern(table: str) -> str:
    """The table's files as a SQL literal."""
    return "'" + f"{SOURCE}/{table}/*.csv".replace("'", "''") + "'"


def read_csv(path: str) -> str:
    """DuckDB is told the types and the dialect, so it spends nothing on finding them."""
    return f"read_csv({path}, header = true, auto_detect = false, columns = {COLUMNS})"


def differs(new: str, old: str) -> str:
    return " or ".join(f"{new}.{name} is distinct from {old}.{name}" for name in ATTRIBUTES)
