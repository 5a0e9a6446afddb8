"""Works out what `discover` was pointed at, and the connection that reaches it."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, urlsplit

from metaflow_dagster.errors import UsageError, suggestion
from metaflow_dagster.home.discovery.naming import UniqueNames, plain_name
from metaflow_dagster.metadata import urls
from metaflow_dagster.metadata.secrets import MASK, safe_url
from metaflow_dagster.metadata.settings import Settings
from metaflow_dagster.metadata.specs import ConnectionSpec
from metaflow_dagster.metadata.variables import Variables

_DATABASE_SUFFIXES = (".sqlite", ".sqlite3", ".db", ".duckdb", ".ddb")
_VARIABLE = re.compile(r"\$\{\w+\}")  # with no default, which may be the secret itself


@dataclass(frozen=True)
class SourceLocation:
    """Where the source is: a connection, which may be new, and a path within it."""

    connection: ConnectionSpec
    inside: str = ""  # a file, or a folder with its closing slash, within the connection
    url: str | None = None  # set for a connection that settings.toml lacks: what to write there, with no secret
    variable: str | None = None  # the variable that `url` has in place of a secret


def locate(settings: Settings, source: str) -> SourceLocation:
    """Resolves a connection's name, a URL or a path. A relative path starts in the current folder, or else the home."""
    if source in settings.connections:
        return SourceLocation(settings.connections[source])
    if urls.scheme(source):
        return _connection(settings, source)
    for path in (Path(source).expanduser(), settings.home / source):
        if os.path.exists(path):  # noqa: PTH110 - unlike Path.exists, it takes any text
            return _local(settings, path.resolve())
    shown = safe_url(source)
    remedy = suggestion(shown, settings.connections) or " Give a path, a URL or a name from settings.toml."
    raise UsageError(f"There is no file, folder or connection '{shown}'.{remedy}")


def _local(settings: Settings, path: Path) -> SourceLocation:
    """Resolves a local path: a database file, a place within a known folder connection, or a new connection."""
    home = settings.home.resolve()
    if database := _database_in(path, settings):
        shown = database.relative_to(home) if database.is_relative_to(home) else database
        escaped = re.sub("[%?]", lambda mark: quote(mark[0]), shown.as_posix()).replace("${", "$${")
        return _connection(settings, f"{_dialect(database)}:///{escaped}", database.stem)
    for connection in settings.all_connections.values():
        if connection.kind == "folder" and path.is_relative_to(root := Path(connection.url).resolve()):
            return SourceLocation(
                connection, "" if path == root else path.relative_to(root).as_posix() + "/" * path.is_dir()
            )
    folder = path if path.is_dir() else path.parent
    location = _connection(settings, folder.as_posix().replace("${", "$${"), folder.name)
    return SourceLocation(location.connection, "" if path.is_dir() else path.name, location.url)


def _database_in(path: Path, settings: Settings) -> Path | None:
    """Returns the path if it is a database file, or the one database in a folder other than the home."""
    if not path.is_dir():
        return path if _dialect(path) else None
    if path == settings.home.resolve():
        return None
    found = [file for file in path.iterdir() if file.suffix.lower() in _DATABASE_SUFFIXES and _dialect(file)]
    if len(found) > 1:
        raise UsageError(f"{path} holds {len(found)} databases, such as {found[0].name}. Name one file at a time.")
    return found[0] if found else None


def _dialect(path: Path) -> str | None:
    """Tells a SQLite or DuckDB file by its first bytes."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        start = file.read(16)
    return "sqlite" if start == b"SQLite format 3\0" else "duckdb" if start[8:12] == b"DUCK" else None


def _connection(settings: Settings, written: str, name: str = "") -> SourceLocation:
    """Finds the connection with this URL, or makes a new one. `written` may still have `${VARIABLES}`."""
    try:
        url = urls.connection_url(Variables(settings.home).expand(written), settings.home)
        name = name or _name_in(url)
    except ValueError as error:
        raise UsageError(f"The source cannot be used: {error}") from None
    if url == settings.warehouse:
        raise UsageError("That is this home's warehouse. Give a source to load from.")
    for connection in settings.connections.values():
        if safe_url(connection.url) == safe_url(url):
            return SourceLocation(connection)
    name = UniqueNames(settings.all_connections).take(plain_name(name, "source").lower())
    return SourceLocation(ConnectionSpec(name, urls.connection_kind(url), url), "", *_without_secrets(written, name))


def _name_in(url: str) -> str:
    parts = urlsplit(safe_url(url))
    return Path(parts.path).stem or parts.hostname or ""


def _without_secrets(written: str, name: str) -> tuple[str, str | None]:
    """Returns the URL to write in settings.toml, and the variable that it needs, if any.

    A password is replaced by a variable. With any other secret in it, the whole URL is.
    """
    literal = _VARIABLE.sub(MASK, written)
    if not urls.scheme(written) or safe_url(literal) == literal:
        return written, None
    prefix = re.sub("[^A-Z0-9]", "_", name.upper())
    prefix = prefix if prefix[0].isalpha() else f"DB_{prefix}"
    masked = safe_url(written)
    if masked.count(MASK) == 1 and f":{MASK}@" in masked:
        return masked.replace(MASK, f"${{{prefix}_PASSWORD}}"), f"{prefix}_PASSWORD"
    return f"${{{prefix}_URL}}", f"{prefix}_URL"
