"""Copies the database to a new file, which leaves old values and free space behind."""

import shutil

from metaflow_dagster.warehouse.duck.file import attach_draft
from metaflow_dagster.warehouse.duck.quoting import DATABASE, literal
from metaflow_dagster.warehouse.duck.session import Session


def storage_version(session: Session) -> str:
    sql = f"SELECT tags['storage_version'] FROM duckdb_databases() WHERE database_name = '{DATABASE}'"
    return str(session.run(sql)[0][0]).removesuffix("+")


def rewrite_file(session: Session, version: str) -> None:
    """A checkpoint leaves deleted rows and free blocks as they are, so the database is copied to a new file."""
    path = session.path.resolve()
    draft = path.with_name(f".{path.name}.purged")
    leftovers = [draft, draft.with_name(f"{draft.name}.wal")]
    with session.running():
        try:
            for leftover in leftovers:
                leftover.unlink(missing_ok=True)
            session.run(f"CHECKPOINT {DATABASE}; {attach_draft(draft, version)}")
            shutil.copymode(path, draft)
            session.run(f"COPY FROM DATABASE {DATABASE} TO draft; CHECKPOINT draft")
            session.run(f"DETACH draft; USE memory; DETACH {DATABASE}")
            draft.replace(path)
        finally:
            session.run("DETACH DATABASE IF EXISTS draft")
            for leftover in leftovers:
                leftover.unlink(missing_ok=True)
            session.run(f"ATTACH IF NOT EXISTS {literal(str(path))} AS {DATABASE} (TYPE duckdb); USE {DATABASE}")
