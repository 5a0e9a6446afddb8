"""Compares what a tool stored with what the row generator says that it should hold."""

import re
from functools import cache
from pathlib import Path

import duckdb

from benchmarks import cache as folders
from benchmarks.specs import Failed, Workload


def verify(workload: Workload, warehouse: Path | str, current: str, output: str) -> None:
    """`warehouse` is a DuckDB file, a lake or a PostgreSQL URL. `current` is the tool's mark of a current version."""
    for pattern in workload.says:
        if not re.search(pattern, output):
            raise Failed(f"wrong result: the output lacks /{pattern}/\n{output[-1000:]}")
    for check in workload.checks:
        query = check.actual.replace("{current}", current)
        found = _in_duckdb(warehouse, query) if isinstance(warehouse, Path) else _in_postgres(warehouse, query)
        if found != (expected := _expected(check.expected)):
            raise Failed(f"wrong result: rows and checksum are {found}, not {expected}\n{query[:500]}")


def _fingerprint(db: duckdb.DuckDBPyConnection, query: str) -> str:
    """Values count as their text, so a decimal stored as a double, or a date as a timestamp, is a difference."""
    texts = f"select columns(*)::text from ({query})"
    try:
        return str(db.execute(f"select count(*), sum(hash(hash(t))) from ({texts}) t").fetchall()[0])
    except duckdb.Error as error:
        raise Failed(f"wrong result: {error}") from error


@cache
def _expected(query: str) -> str:
    def work_out(folder: Path) -> None:
        with duckdb.connect(config={"temp_directory": str(folders.root() / "spill")}) as db:
            (folder / "fingerprint").write_text(_fingerprint(db, query))

    stamp = folders.digest(duckdb.__version__, Path(__file__).read_bytes())
    return (folders.cached(f"expected/{folders.digest(query)}", stamp, work_out) / "fingerprint").read_text()


def _in_duckdb(file: Path, query: str) -> str:
    if not file.exists():
        raise Failed("wrong result: there is no warehouse")
    if file.is_dir():
        return _in_lake(file, query)
    with duckdb.connect(file, read_only=True) as db:
        return _fingerprint(db, query)


def _in_lake(lake: Path, query: str) -> str:
    from deltalake import DeltaTable

    with duckdb.connect() as db:
        db.execute("create schema dw")
        for log in lake.glob("dw/*/_delta_log"):
            files = DeltaTable(log.parent).file_uris()
            db.execute(f"create view dw.{log.parent.name} as from read_parquet({files})")
        return _fingerprint(db, query)


def _in_postgres(url: str, query: str) -> str:
    from adbc_driver_postgresql import dbapi

    with dbapi.connect(url) as connection, connection.cursor() as cursor, duckdb.connect() as db:
        try:
            cursor.execute(query)
        except dbapi.Error as error:
            raise Failed(f"wrong result: {error}") from error
        db.register("stored", cursor.fetch_record_batch())
        return _fingerprint(db, "from stored")
