"""dbt with incremental models that write only changed rows, and snapshots for type 2. The project is parsed ahead.

DuckDB reads the files itself. For PostgreSQL they are copied to an unlogged table first, since `dbt seed` is slow.
"""

import json
import os
import sys
from pathlib import Path

from dbt.cli.main import dbtRunner
from task import ATTRIBUTES, COLUMNS, LOAD, STEP, TABLES, WAREHOUSE, differs, files, pattern, read_files


def profile() -> dict[str, object]:
    if not WAREHOUSE:
        return {"type": "duckdb", "path": "warehouse.duckdb"}
    from psycopg2.extensions import parse_dsn

    given = {"type": "postgres", "password": "", "port": 5432} | parse_dsn(WAREHOUSE)
    return given | {"port": int(given["port"])}


def model(table: str) -> str:
    """The file's path is read as the model runs, so that a new one does not make dbt parse the project again."""
    path = f"{{{{ env_var('FILES_{table}') if execute else 'null' }}}}"
    source = f"incoming_{table}" if WAREHOUSE else read_files(path)
    if LOAD == "type2":
        config = f"config(unique_key='code', strategy='check', check_cols={ATTRIBUTES})"
        return f"{{% snapshot {table} %}} {{{{ {config} }}}} select * from {source} {{% endsnapshot %}}"
    indexes = ", indexes=[{'columns': ['code']}]" if WAREHOUSE and LOAD == "delta" else ""
    config = f"config(materialized='incremental', unique_key='code', incremental_strategy='delete+insert'{indexes})"
    changed = f"left join {{{{ this }}}} o on n.code = o.code where o.code is null or {differs('n', 'o')}"
    only_changed = f"{{% if is_incremental() %}} {changed} {{% endif %}}" if LOAD == "type1" else ""
    return f"{{{{ {config} }}}} select n.* from {source} n {only_changed}"


def write_project() -> None:
    Path("dbt_project.yml").write_text(json.dumps({"name": "bench", "profile": "bench"}))
    folder = Path("snapshots" if LOAD == "type2" else "models")
    folder.mkdir()
    for table in TABLES:
        (folder / f"{table}.sql").write_text(model(table))


def copy_in(table: str) -> None:
    import psycopg2

    columns = ", ".join(f"{name} {kind}" for name, kind in COLUMNS.items())
    with psycopg2.connect(WAREHOUSE) as connection, connection.cursor() as cursor, files(table)[0].open("rb") as file:
        cursor.execute(f"drop table if exists incoming_{table}; create unlogged table incoming_{table} ({columns})")
        cursor.copy_expert(f"copy incoming_{table} from stdin (format csv, header, freeze)", file, 1 << 20)
        cursor.execute(f"analyze incoming_{table}")


output = profile() | {"schema": "dw", "threads": 1}
Path("profiles.yml").write_text(json.dumps({"bench": {"target": "bench", "outputs": {"bench": output}}}))
os.environ |= {f"FILES_{table}": pattern(table) for table in TABLES}
if STEP < 0:
    write_project()
elif WAREHOUSE:
    for name in TABLES:
        copy_in(name)
command = "parse" if STEP < 0 else "snapshot" if LOAD == "type2" else "run"
flags = ["--quiet", "--no-write-json", "--no-version-check", "--log-level-file", "none", "--profiles-dir", "."]
sys.exit(not dbtRunner().invoke([command, *flags]).success)
