"""The task that the benchmark leaves in the current folder for the programs beside this file."""

import json
from pathlib import Path

_TASK = json.loads(Path("task.json").read_text())
LOAD: str = _TASK["load"]
TABLES: list[str] = _TASK["tables"]
COLUMNS: dict[str, str] = _TASK["columns"]
UNMAPPED: dict[str, str] = _TASK["unmapped"]
EXTENSION: str = _TASK["extension"]
TO_DELTA: bool = _TASK["to_delta"]
STEP: int = _TASK["step"]
SOURCE: str = _TASK["source"]
WAREHOUSE: str | None = _TASK["warehouse"]
ATTRIBUTES = [name for name in COLUMNS if name != "code"]


def files(table: str) -> list[Path]:
    return sorted(Path(SOURCE, table).glob(f"*.{EXTENSION}"))


def pattern(table: str) -> str:
    """The table's files as a SQL literal."""
    return "'" + f"{SOURCE}/{table}/*.{EXTENSION}".replace("'", "''") + "'"


def read_files(path: str) -> str:
    """DuckDB is told the types and the dialect, so it spends nothing on finding them."""
    if EXTENSION == "parquet":
        return f"read_parquet({path})"
    rows = f"read_csv({path}, header = true, auto_detect = false, columns = {COLUMNS | UNMAPPED})"
    return f"(select {', '.join(COLUMNS)} from {rows})" if UNMAPPED else rows


def differs(new: str, old: str) -> str:
    return " or ".join(f"{new}.{name} is distinct from {old}.{name}" for name in ATTRIBUTES)
