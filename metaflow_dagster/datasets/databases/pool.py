"""The source databases of one run: each is opened once, and no failure shows a secret."""

import re
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Self, TypeVar

from metaflow_dagster.datasets.databases import names
from metaflow_dagster.datasets.databases.base import ReadRequest, SourceDatabase, SourceTable
from metaflow_dagster.datasets.databases.reading import DatabaseReading
from metaflow_dagster.errors import Held, MetaflowError, SourceFailedOnValue, Unavailable
from metaflow_dagster.metadata.placeholders import fill_known
from metaflow_dagster.metadata.secrets import redact
from metaflow_dagster.metadata.specs import ConnectionSpec, DatasetSpec
from metaflow_dagster.metadata.urls import scheme
from metaflow_dagster.metadata.wildcards import FoundTable

if TYPE_CHECKING:
    from metaflow_dagster.datasets.databases.log.server import LogServer

Result = TypeVar("Result")


class Databases:
    """The connections of one run, safe to share between threads.

    What a database holds is looked up only once, so make a new one for each run.
    """

    def __init__(self) -> None:
        self._sources: dict[str, SourceDatabase] = {}
        self._failures: dict[str, str] = {}
        self._opening: dict[str, threading.Lock] = {}

    def tables(self, dataset: DatasetSpec, parameters: Mapping[str, str]) -> list[FoundTable]:
        """Lists the values that {table} can take in the dataset's path."""
        if dataset.query is not None:
            raise Held(f"{dataset.path}: a query cannot list tables. Name each one in tables.csv, in place of the *.")
        return self._ask(dataset.connection, dataset.path, lambda source: _found_tables(source, dataset, parameters))

    def describe(self, connection: ConnectionSpec) -> list[SourceTable]:
        """Describes every table and view, except the system's own."""

        def tables(source: SourceDatabase) -> list[SourceTable]:
            return [table for schema in source.schemas() for table in source.describe(schema)]

        return sorted(self._ask(connection, "its tables", tables), key=lambda table: (table.schema, table.name))

    def read(
        self,
        dataset: DatasetSpec,
        parameters: Mapping[str, str],
        where: str | None = None,
        since: tuple[str, object] | None = None,
        columns: Sequence[str] | None = None,
    ) -> DatabaseReading:
        """Fetches the dataset's rows that meet `where`.

        `since` is the watermark's column and a value: only rows from that value on are read, and those where it is
        NULL. Give None as the value of a first read, so that the query runs in the form that later reads need.
        `columns` limits the read to those, in that order. `where` and `since` may still use the others.
        """
        what = fill_known(dataset.path, parameters)

        def reading(source: SourceDatabase) -> DatabaseReading:
            table = dataset.query or names.find_table(source, dataset.path, parameters)
            key = () if isinstance(table, str) else source.primary_keys(table.schema, [table.name]).get(table.name, ())
            with source.rows(ReadRequest(table, parameters, where, since, columns, dataset.null_values)) as rows:
                return DatabaseReading(f"{dataset.connection.name}:{what}", rows, key, dataset.null_values)

        return self._ask(dataset.connection, what, reading)

    def log(self, connection: ConnectionSpec, what: str, question: Callable[["LogServer"], Result]) -> Result:
        """Does something with a PostgreSQL server's log or its replication slots, in one transaction."""

        def in_transaction(source: SourceDatabase) -> Result:
            from metaflow_dagster.datasets.databases.log.server import connected

            with connected(source) as server:
                return question(server)

        return self._ask(connection, what, in_transaction)

    def close(self) -> None:
        while self._sources:
            self._sources.popitem()[1].close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ask(self, connection: ConnectionSpec, what: str, question: Callable[[SourceDatabase], Result]) -> Result:
        """Runs `question` on the connection's database, and words any failure without a secret."""
        source = self._source(connection)
        try:
            return question(source)
        except Exception as error:  # drivers share no base class
            place, reason = f"{what} from connection '{connection.name}'", _reason(error, connection)
            message = f"Cannot read {place}: {reason}"
            failure = Held(message, error.guard) if isinstance(error, Held) else Unavailable(message)
            if _may_quote_a_value(error):
                failure = SourceFailedOnValue(place, reason)
        # Raised out here, so that the driver's error, which may hold a password, is not even its context.
        raise failure

    def _source(self, connection: ConnectionSpec) -> SourceDatabase:
        """Gives the open database. A connection that failed once is not tried again."""
        name = connection.name
        with self._opening.setdefault(name, threading.Lock()):
            if name not in self._sources and name not in self._failures:
                self._open(connection)
        if name in self._failures:
            raise Unavailable(self._failures[name])
        return self._sources[name]

    def _open(self, connection: ConnectionSpec) -> None:
        try:
            self._sources[connection.name] = _connect(connection)
        except Exception as error:
            remedy = "" if isinstance(error, MetaflowError) else " Check the server, and the url in settings.toml."
            reason = _reason(error, connection)
            self._failures[connection.name] = f"Cannot open connection '{connection.name}': {reason}{remedy}"


def _found_tables(source: SourceDatabase, dataset: DatasetSpec, parameters: Mapping[str, str]) -> list[FoundTable]:
    values: dict[str, dict[str, str]] = defaultdict(dict)
    for value, table in names.matching_tables(source, dataset.path, parameters):
        values[table.schema][table.name] = value
    found = []
    for schema, by_name in values.items():
        keys = source.primary_keys(schema, list(by_name))
        found += [FoundTable(str(value), tuple(map(str.strip, keys.get(name, ())))) for name, value in by_name.items()]
    return sorted(found, key=lambda table: table.name)


def _may_quote_a_value(error: Exception) -> bool:
    """Tells whether the database may have failed on a value. Each driver has its own classes, under DB-API's names.

    An error in the middle of an Arrow stream comes through Polars, and has lost its class.
    """
    names = {kind.__name__ for kind in type(error).__mro__}
    return bool(names & {"DataError", "InvalidInputException", "PolarsError"})


def _reason(error: Exception, connection: ConnectionSpec) -> str:
    cause = getattr(error, "orig", None) or error  # SQLAlchemy's wrapper adds the statement and its values
    text = " ".join(redact(str(cause) or type(cause).__name__, connection).split())
    return text if text.endswith((".", "?")) else f"{text}."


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


def _connect(connection: ConnectionSpec) -> SourceDatabase:
    """Connects with the driver that the URL asks for. Each driver is imported only when it is needed."""
    try:
        return _open_by_url(connection)
    except ImportError as error:
        raise Unavailable(f"its driver cannot be loaded ({error}). {_install_remedy(connection.url)}") from None


def _open_by_url(connection: ConnectionSpec) -> SourceDatabase:
    if scheme(connection.url) == "duckdb":
        from metaflow_dagster.datasets.databases.duck import DuckSource

        return DuckSource(connection)
    if _LIBPQ.match(connection.url):
        from metaflow_dagster.datasets.databases.postgres import PostgresSource

        return PostgresSource(connection)
    from metaflow_dagster.datasets.databases.alchemy.source import AlchemySource

    return AlchemySource(connection)


def _install_remedy(url: str) -> str:
    extra = _EXTRAS.get(scheme(url))
    if extra is None:
        return "Check the start of the url, and install the SQLAlchemy dialect of that name."
    own = ", and take the +driver out of the url or install that one too" if "+" in url.partition(":")[0] else ""
    return f"Install the extra '{extra}' with pip install \".[{extra}]\" in the project's folder{own}."
