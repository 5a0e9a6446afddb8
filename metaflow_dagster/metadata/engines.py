"""The kinds of database that can be the warehouse, and what the seeds need to know of each."""

from dataclasses import dataclass

POSTGRESQL_NAME_BYTES = 63  # it silently cuts a longer name


@dataclass(frozen=True)
class Engine:
    """A kind of database that can be the warehouse."""

    name: str
    scheme: str  # how its URLs start
    dialect: str  # sqlglot's name for its SQL
    default_schema: str
    text_type: str  # the SQL type for text of any length
    extra: str | None = None  # the package extra that installs the driver; None for an embedded engine

    @property
    def is_server(self) -> bool:
        return self.extra is not None


DUCKDB = Engine("DuckDB", "duckdb", "duckdb", "main", "text")
POSTGRESQL = Engine("PostgreSQL", "postgresql", "postgres", "public", "text", extra="postgres")
SQL_SERVER = Engine("SQL Server", "mssql", "tsql", "dbo", "nvarchar(max)", extra="mssql")
ENGINES = {engine.scheme: engine for engine in (DUCKDB, POSTGRESQL, SQL_SERVER)}
