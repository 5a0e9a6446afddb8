"""Meltano's tap-postgres, which reads the log through wal2json, piped into target-duckdb."""

import json
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import psycopg2
from task import SOURCE, STEP

PROGRAMS, URL = Path(sys.executable).parent, urlsplit(SOURCE)
TAP = {
    "host": URL.hostname,
    "port": URL.port or 5432,
    "user": URL.username,
    "password": URL.password or "unused",
    "database": URL.path[1:],
    "filter_schemas": ["public"],
    "auto_bootstrap_log_based": True,
    "replication_slot_name": "mfd_bench_singer",
    "replication_idle_exit_seconds": 1,
    "replication_max_run_seconds": 3600,
}
TARGET = {"path": "warehouse.duckdb", "default_target_schema": "dw", "add_metadata_columns": True}

tap_command = [PROGRAMS / "tap-postgres", "--config", "tap.json"]
if STEP == 0:
    Path("tap.json").write_text(json.dumps(TAP))
    Path("target.json").write_text(json.dumps(TARGET))
    catalog = json.loads(subprocess.check_output([*tap_command, "--discover"]))
    for stream in catalog["streams"]:
        stream["replication_method"], stream["replication_key"] = "LOG_BASED", "_sdc_lsn"
        for entry in stream["metadata"]:
            entry["metadata"]["selected"] = True
    Path("catalog.json").write_text(json.dumps(catalog))
    with psycopg2.connect(SOURCE) as source, source.cursor() as cursor:
        cursor.execute("select pg_create_logical_replication_slot('mfd_bench_singer', 'wal2json')")
tap_command += ["--catalog", "catalog.json", *["--state", "state.json"] * bool(STEP)]
with subprocess.Popen(tap_command, stdout=subprocess.PIPE) as tap:
    states = subprocess.check_output([PROGRAMS / "target-duckdb", "--config", "target.json"], stdin=tap.stdout)
Path("state.json").write_bytes(states.splitlines()[-1])
sys.exit(tap.returncode)
