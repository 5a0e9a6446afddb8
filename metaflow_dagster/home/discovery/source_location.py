"""Works out what `discover` was pointed at, and the connection that reaches it."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, urlsplit

from metaflow_dagster.errors import UsageError, suggestion
from metaflow_dagster.home.discovery.naming import Names, plain
from metaflow_dagster.metadata import urls
from metaflow_dagster.metadata.secrets import MASK, safe_url
from metaflow_dagster.metadata.settings import Settings
from metaflow_dagster.metadata.specs import ConnectionSpec
from metaflow_dagster.metadata.variables import Variables

_DATABASE_SUFFIXES = (".sqlite", ".sqlite3", ".db", ".duckdb", ".ddb")
_VARIABLE = re.compile(r"\$\{\w+\}")  # with no default, which may be the secret itself


@dataclass(frozen=True)
class SourceLocation:
    connection: ConnectionSpec
    inside: str = ""  # a file, or a folder with its closing slash, within the connection
    url: str | None = None  # set for a connection that settings.toml lacks: what to write there, with no secret
    variable: str | None = None  # the variable that `url` has in place of a secret


def locate(settings: Settings, source: str) -> SourceLocation:
    """A relative path starts in the current folder, or else in the home."""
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
    place = _connection(settings, folder.as_posix().replace("${", "$${"), folder.name)
    return SourceLocation(place.connection, "" if path.is_dir() else path.name, place.url)


def _database_in(path: Path, settings: Settings) -> Path | None:
    """The file itself if it is a database, or the one database that lies in a folder other than the home."""
    if not path.is_dir():
        return path if _dialect(path) else None
    if path == settings.home.resolve():
        return None
    found = [file for file in path.iterdir() if file.suffix.lower() in _DATABASE_SUFFIXES and _dialect(file)]
    if len(found) > 1:
        raise UsageError(f"{path} holds {len(found)} databases, such as {found[0].name}. Name one file at a time.")
    return found[0] if found else None


def _dialect(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        start = file.read(16)
    return "sqlite" if start == b"SQLite format 3\0" else "duckdb" if start[8:12] == b"DUCK" else None


def _connection(settings: Settings, written: str, name: str = "") -> SourceLocation:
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
    name = Names(settings.all_connections).take(plain(name, "source").lower())
    return SourceLocation(ConnectionSpec(name, urls.connection_kind(url), url), "", *_without_secrets(written, name))


def _name_in(url: str) -> str:
    parts = urlsplit(safe_url(url))
    return Path(parts.path).stem or parts.hostname or ""


def _without_secrets(written: str, name: str) -> tuple[str, str | None]:
    """A password gives way to a variable. With any other secret in it, the whole URL does."""
    literal = _VARIABLE.sub(MASK, written)
    if not urls.scheme(written) or safe_url(literal) == literal:
        return written, None
    prefix = re.sub("[^A-Z0-9]", "_", name.upper())
    prefix = prefix if prefix[0].isalpha() else f"DB_{prefix}"
    masked = safe_url(written)
    if masked.count(MASK) == 1 and f":{MASK}@" in masked:
        return masked.replace(MASK, f"${{{prefix}_PASSWORD}}"), f"{prefix}_PASSWORD"
    return f"${{{prefix}_URL}}", f"{prefix}_URL"
