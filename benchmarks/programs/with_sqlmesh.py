"""SQLMesh with its own incremental kinds. The plan is applied ahead, so only `run` is timed: one day for each step."""

import os
import sys
from datetime import date, timedelta
from pathlib import Path

from sqlmesh import Context
from sqlmesh.core.config import Config, DuckDBConnectionConfig, GatewayConfig, ModelDefaultsConfig
from task import ATTRIBUTES, COLUMNS, LOAD, STEP, TABLES, differs, pattern, read_files

_MACRO = """
import os
from sqlmesh import macro

@macro()
def files(evaluator, table):
    return "'none.csv'" if evaluator.runtime_stage == "loading" else os.environ["FILES_" + table.name]
"""


def kind() -> str:
    if LOAD == "type2":
        return f"SCD_TYPE_2_BY_COLUMN (unique_key code, columns ({', '.join(ATTRIBUTES)}))"
    return "INCREMENTAL_BY_UNIQUE_KEY (unique_key code)"


def model(table: str) -> str:
    columns = ", ".join(f"{name} {type_name}" for name, type_name in COLUMNS.items())
    query = f"select {', '.join(f'n.{name}' for name in COLUMNS)} from {read_files(f'@files({table})')} n"
    if LOAD == "type1":
        query += f" left join dw.{table} o on n.code = o.code where o.code is null or {differs('n', 'o')}"
    return f"MODEL (name dw.{table}, kind {kind()}, columns ({columns}));\n{query}"


def write_project() -> None:
    for folder in ("models", "macros"):
        Path(folder).mkdir()
    Path("macros", "files.py").write_text(_MACRO)
    for table in TABLES:
        Path("models", f"{table}.sql").write_text(model(table))


def open_project() -> Context:
    gateway = GatewayConfig(connection=DuckDBConnectionConfig(database="warehouse.duckdb"))
    defaults = ModelDefaultsConfig(dialect="duckdb", start="2025-01-01")
    return Context(
        paths=".", config=Config(gateways=gateway, model_defaults=defaults, disable_anonymized_analytics=True)
    )


os.environ |= {f"FILES_{table}": pattern(table) for table in TABLES}
if STEP < 0:
    write_project()
    open_project().plan(execution_time="2025-01-01 12:00", skip_backfill=True, skip_tests=True, auto_apply=True)
else:
    day = date(2025, 1, 2) + timedelta(STEP)
    sys.exit(not open_project().run(execution_time=f"{day} 12:00", skip_janitor=True).is_success)
