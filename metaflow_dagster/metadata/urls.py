"""Validates and normalizes the URLs in settings.toml. A URL may hold a password, so messages show only its scheme."""

import re
from pathlib import Path
from typing import Literal
from urllib.parse import quote, unquote

from metaflow_dagster.metadata.engines import ENGINES

_SCHEME = re.compile(r"([A-Za-z][\w-]+)(?:\+\w+)?://")
_FILE_DATABASE = re.compile(r"((?:sqlite|duckdb)(?:\+\w+)?:///)([^?]+)(.*)", re.DOTALL)
_SFTP = re.compile(r"\w+://[^:/?#\[\]]+(:[^/?#\[\]]*)?@([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,7})?(/[^?#]*)?")
_OBJECT_STORES = ("az", "abfs", "abfss", "s3")
_UNSUPPORTED = ("http", "https", "ftp", "ftps", "gs", "gcs", "wasb", "wasbs", "s3a", "hdfs", "file")


def scheme(url: str) -> str:
    """Returns the URL's scheme without its driver, or "" for a folder."""
    found = _SCHEME.match(url)
    return found[1].lower() if found else ""


def connection_kind(url: str) -> Literal["folder", "object_store", "sftp", "database"]:
    """Tells what a URL leads to. Raises ValueError if that is not supported."""
    if scheme(url) in _UNSUPPORTED:
        raise ValueError(
            f"{scheme(url)}:// is not supported. Give a folder, az://, abfss://, s3://, sftp:// or a database URL."
        )
    if not scheme(url) and re.match(r"[\w+]{2,}:|.*(?:pwd|password|key)=|.*:.*@", url, re.IGNORECASE):
        raise ValueError("it is neither a folder nor a URL. Write a database as dialect://user:password@host/name.")
    if scheme(url) == "sftp":
        return "sftp"
    return "object_store" if scheme(url) in _OBJECT_STORES else "database" if scheme(url) else "folder"


def connection_url(url: str, home: Path) -> str:
    """Validates a connection's URL, and makes a local path absolute."""
    kind = connection_kind(url)
    if kind == "folder":
        return str(home / Path(url).expanduser())
    if kind == "sftp" and not _SFTP.fullmatch(url):
        raise ValueError("write it as sftp://user@host/folder, with any @, /, ? or # in a password as %40, %2F, ...")
    return database_url(url, home) if kind == "database" else url


def database_url(url: str, home: Path) -> str:
    """Returns the URL as SQLAlchemy reads it, with the path of a database file made absolute."""
    if not scheme(url) or connection_kind(url) != "database":
        raise ValueError("it is not a database URL. Write it like postgresql://user@host/name or sqlite:///file.")
    if scheme(url) == "postgres":  # as hosting services print it
        return "postgresql" + url[len("postgres") :]
    if scheme(url) not in ("sqlite", "duckdb"):
        return url
    file = _FILE_DATABASE.fullmatch(url)
    if not file or file[2].startswith(":memory:"):
        raise ValueError(f"it names no file. Write three slashes and a path, as in {scheme(url)}:///name.db.")
    if file[2].startswith("file:"):
        return url
    path = (home / unquote(file[2])).as_posix()
    return file[1] + re.sub("[%?]", lambda mark: quote(mark[0]), path) + file[3]


def warehouse_url(url: str, home: Path) -> str:
    """Validates the warehouse's URL, and makes a DuckDB path absolute.

    DuckDB is opened without SQLAlchemy, so what follows its three slashes is the path itself, with no escapes.
    """
    if scheme(url) not in (*ENGINES, "postgres"):
        raise ValueError(
            "the warehouse is DuckDB, PostgreSQL or SQL Server. Write duckdb:///warehouse.duckdb, postgresql://... "
            "or mssql://..."
        )
    if scheme(url) != "duckdb":
        return database_url(url, home)
    if "?" in url:
        raise ValueError("a DuckDB warehouse takes no options. Remove the ? and what follows it.")
    return "duckdb:///" + unquote(database_url(url, home).partition(":///")[2])
