"""Meltano's tap-postgres, which reads the log through wal2json. DuckDB SQL merges its messages."""

import json
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import duckdb
import psycopg2
from task import COLUMNS, SOURCE, STEP

PROGRAMS, URL = Path(sys.executable).parent, urlsplit(SOURCE)
TAP = {
    "host": URL.hostname,
    "port": URL.port or 5432,
    "user": URL.username,
    "password": URL.password or "unused",
    "database": URL.path[1:],
    "filter_schemas": ["public"],
    "auto_bootstrap_log_based": True,
    "log_based_single_connection": True,
    "replication_slot_name": "mfd_bench_singer",
    "replication_idle_exit_seconds": 1,
    "replication_max_run_seconds": 3600,
}

tap_command = [PROGRAMS / "tap-postgres", "--config", "tap.json"]
if STEP == 0:
    Path("tap.json").write_text(json.dumps(TAP))
    catalog = json.loads(subprocess.check_output([*tap_command, "--discover"]))
    for stream in catalog["streams"]:
        stream["replication_method"], stream["replication_key"] = "LOG_BASED", "_sdc_lsn"
        for entry in stream["metadata"]:
            entry["metadata"]["selected"] = True
    Path("catalog.json").write_text(json.dumps(catalog))
    with psycopg2.connect(SOURCE) as source, source.cursor() as cursor:
        cursor.execute("select pg_create_logical_replication_slot('mfd_bench_singer', 'wal2json')")
tap_command += ["--catalog", "catalog.json", *["--state", "state.json"] * bool(STEP)]
with Path("messages.jsonl").open("wb") as messages:
    subprocess.run(tap_command, stdout=messages, check=True)

fields = ", ".join(
    f"{name} {kind}" for name, kind in (COLUMNS | {"_sdc_deleted_at": "text", "_sdc_lsn": "bigint"}).items()
)
read = f"read_ndjson('messages.jsonl', columns = {{type: 'text', record: 'struct({fields})', value: 'json'}})"
with duckdb.connect("warehouse.duckdb") as warehouse:
    warehouse.execute(f"create temp table messages as from {read}")
    warehouse.execute(
        f"""create schema if not exists dw;
        create table if not exists dw.customer ({fields});
        create temp table latest as select unnest(record) from messages where type = 'RECORD'
            qualify row_number() over (partition by record.code order by record._sdc_lsn desc) = 1;
        delete from dw.customer where code in (select code from latest);
        insert into dw.customer from latest"""
    )
    ((state,),) = warehouse.sql(
        "select value from messages where type = 'STATE' order by rowid desc limit 1"
    ).fetchall()
Path("state.json").write_text(state)
Path("messages.jsonl").unlink()
