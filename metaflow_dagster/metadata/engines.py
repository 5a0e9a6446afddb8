"""The kinds of database that can be the warehouse, and what the seeds need to know of each."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Engine:
    name: str
    scheme: str  # how its URLs start
    dialect: str  # sqlglot's name for its SQL
    default_schema: str
    text_type: str  # for text of any length
    is_server: bool


DUCKDB = Engine("DuckDB", "duckdb", "duckdb", "main", "text", is_server=False)
POSTGRESQL = Engine("PostgreSQL", "postgresql", "postgres", "public", "text", is_server=True)
SQL_SERVER = Engine("SQL Server", "mssql", "tsql", "dbo", "nvarchar(max)", is_server=True)
ENGINES = {engine.scheme: engine for engine in (DUCKDB, POSTGRESQL, SQL_SERVER)}
