"""Chooses how to read a database from its URL. Each driver is imported only when it is needed."""

import re

from metaflow_dagster.datasets.databases.base import Source
from metaflow_dagster.errors import Unavailable
from metaflow_dagster.metadata.specs import ConnectionSpec
from metaflow_dagster.metadata.urls import scheme

_EXTRAS = {
    "postgresql": "postgres",
    "mysql": "mysql",
    "mariadb": "mysql",
    "mssql": "mssql",
    "oracle": "oracle",
    "teradatasql": "teradata",
    "hana": "hana",
}
_LIBPQ = re.compile(r"postgresql(\+psycopg2?)?://", re.IGNORECASE)


def open_source(connection: ConnectionSpec) -> Source:
    """Connects at once."""
    try:
        return _open(connection)
    except ImportError as error:
        raise Unavailable(f"its driver cannot be loaded ({error}). {_remedy(connection.url)}") from None


def _open(connection: ConnectionSpec) -> Source:
    if scheme(connection.url) == "duckdb":
        from metaflow_dagster.datasets.databases.duck import DuckSource

        return DuckSource(connection)
    if _LIBPQ.match(connection.url):
        from metaflow_dagster.datasets.databases.postgres import PostgresSource

        return PostgresSource(connection)
    from metaflow_dagster.datasets.databases.alchemy.source import AlchemySource

    return AlchemySource(connection)


def _remedy(url: str) -> str:
    extra = _EXTRAS.get(scheme(url))
    if extra is None:
        return "Check the start of the url, and install the SQLAlchemy dialect of that name."
    own = ", and take the +driver out of the url or install that one too" if "+" in url.partition(":")[0] else ""
    return f"Install the extra '{extra}' with pip install \".[{extra}]\" in the project's folder{own}."
