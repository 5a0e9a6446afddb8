"""Clears old values from the files of the tables."""

from collections.abc import Iterable

from metaflow_dagster.warehouse.postgres.driver import driver, run
from metaflow_dagster.warehouse.sql.session import Session


def rewrite(session: Session, tables: Iterable[str]) -> None:
    """A plain VACUUM would leave the bytes in the free space, and the old values in the statistics."""
    with session.working():
        connection = driver(session)
        connection.autocommit = True
        try:
            for table in tables:
                run(session, f"VACUUM (FULL, ANALYZE) {table}")
        finally:
            if not connection.closed:
                connection.autocommit = False
