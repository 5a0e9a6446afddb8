"""Reads settings.toml into `Settings`. Each problem is reported with its line, and never shows a secret."""

import os
import re
import tomllib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar

from metaflow_dagster.errors import suggestion
from metaflow_dagster.metadata import cells, urls
from metaflow_dagster.metadata.engines import ENGINES, POSTGRESQL, POSTGRESQL_NAME_BYTES, Engine
from metaflow_dagster.metadata.problems import Problems
from metaflow_dagster.metadata.secrets import safe_url
from metaflow_dagster.metadata.seed_files import FOLDER, Field
from metaflow_dagster.metadata.seed_rows import report_misnamed
from metaflow_dagster.metadata.specs import ConnectionSpec
from metaflow_dagster.metadata.variables import UNSET, Variables

PLACE = f"{FOLDER}/settings.toml"
Key = tuple[str, ...]
T = TypeVar("T")

AUDIT_ROLES = (
    *("inserted", "last_updated", "row_hash", "load_id", "is_deleted", "is_inferred"),
    *("valid_from", "valid_to", "is_current", "fingerprint"),
)
HOOKS = ("before", "after", "on_failure")
_SFTP_FILES = ("identity_file", "known_hosts")
_SFTP_OPTIONS = ("password", "passphrase", "fingerprint", *_SFTP_FILES)
_DEFAULT_URLS = {"warehouse": "duckdb:///warehouse.duckdb", "repository": "sqlite:///.mfd/repository.sqlite"}
_URL_PARSERS = {"warehouse": urls.warehouse_url, "repository": urls.database_url, "dagster_storage": urls.database_url}


class SettingsFile:
    """The parsed settings.toml. A key is a path such as `("connections", "erp", "url")`."""

    def __init__(self, home: Path, problems: Problems, variables: Variables | None = None) -> None:
        self._problems = problems
        self.variables = variables or Variables(home)
        self._text = ""
        self.readable = True
        self._document = self._load(home)

    def report(self, key: Key, message: str) -> None:
        self._problems.add(self._place(key), f"{'.'.join(key)}: {message}")

    def raw(self, key: Key) -> object:
        """Returns the value as it is written, or None if it is absent."""
        value: object = self._document
        for name in key:
            value = value.get(name) if isinstance(value, dict) else None
        return value

    def names(self, key: Key, allowed: Collection[str] | None = None) -> list[str]:
        """Lists the names in a section. Those that are not `allowed` are reported and left out."""
        section = self.raw(key)
        if section is not None and not isinstance(section, dict):
            self.report(key, f"it must be a section. Write [{'.'.join(key)}] with its settings below.")
        names = list(section) if isinstance(section, dict) else []
        for name in names:
            if allowed is not None and name not in allowed:
                remedy = suggestion(name, allowed) or f" Here you can set {', '.join(allowed)}."
                self.report((*key, name), f"unknown setting.{remedy}")
        return [name for name in names if allowed is None or name in allowed]

    def value(self, key: Key, parse: Callable[[str], T]) -> T | None:
        """Parses one value. None if it is absent or invalid. A message shows it as written, never as expanded."""
        if (raw := self.raw(key)) is None:
            return None
        if isinstance(raw, dict | list):
            self.report(key, "it takes one value, not a list or a section.")
        elif (text := self.expanded(key)) is not None and not (self.variables.lenient and str(text).startswith(UNSET)):
            try:
                return parse(str(text))
            except ValueError as error:
                self.report(key, str(error).replace(f"'{text}'", f"'{safe_url(str(raw))}'"))
        return None

    def expanded(self, key: Key) -> Any:
        """Returns the value with its `${VARIABLES}` expanded at any depth. None if it is absent or one is not set."""
        try:
            return self._expand(self.raw(key))
        except ValueError as error:
            self.report(key, str(error))
            return None

    def _expand(self, value: object) -> object:
        if isinstance(value, Mapping):
            return {name: self._expand(item) for name, item in value.items()}
        if isinstance(value, list):
            return [self._expand(item) for item in value]
        return self.variables.expand(value) if isinstance(value, str) else value

    def _load(self, home: Path) -> dict[str, Any]:
        """Parses the file. An absent one is empty. One that cannot be read is reported, and clears `readable`."""
        path = home / PLACE
        try:
            self._text = path.read_text(encoding="utf-8-sig")
            return tomllib.loads(self._text)
        except (FileNotFoundError, NotADirectoryError):
            if not report_misnamed(home, path.name, self._problems):
                return {}
        except (OSError, UnicodeError):
            self._problems.add(PLACE, "it cannot be read. Make it readable, and save it as UTF-8.")
        except tomllib.TOMLDecodeError as error:
            line = re.search(r"at line (\d+)", str(error))
            remedy = "Put text in quotes, and a Windows path in single quotes."
            self._problems.add(f"{PLACE}:{line[1]}" if line else PLACE, f"this is not TOML: {error}. {remedy}")
        self.readable = False
        return {}

    def _place(self, key: Key) -> str:
        """Finds the `file:line` of a key. tomllib keeps no positions, so this takes the line that matches best."""
        section: Key = ()
        depth, place = 0, PLACE
        for number, line in enumerate(self._text.splitlines(), 1):
            if found := re.match(r"\s*(\[)?([^\[\]=#]+)[\]=]", line):
                names = tuple(name.strip(" \t\"'") for name in found[2].split("."))
                section, spelt = (names, names) if found[1] else (section, section + names)
                shared = min(len(spelt), len(key))
                if spelt[:shared] == key[:shared] and shared > depth:
                    depth, place = shared, f"{PLACE}:{number}"
        return place


def _at_least_one(text: str) -> int:
    if (number := cells.integer(text)) < 1:
        raise ValueError(f"'{text}' would load nothing. Write 1 or more.")
    return number


def _timeout(text: str) -> timedelta:
    return timedelta(0) if text == "0" else cells.duration(text)


SETTINGS = (
    Field("warehouse", f"A DuckDB, PostgreSQL or SQL Server URL. Default: `{_DEFAULT_URLS['warehouse']}`."),
    Field(
        "query_dialect",
        "The SQL dialect of your queries on the warehouse: `duckdb`, `postgresql` or `mssql`. Default: the "
        "warehouse's own. Any other is [translated](migrating.md#queries).",
        cells.one_of(*ENGINES),
    ),
    Field(
        "repository",
        f"The SQLAlchemy URL of the [repository](repository.md). Default: `{_DEFAULT_URLS['repository']}`.",
    ),
    Field("schedule", "When Dagster reads the database sources, as a cron expression such as `0 2 * * *`.", cells.cron),
    Field("parallel", "How many independent tables load at once. Default: the number of cores.", _at_least_one),
    Field("lock_timeout", "How long a run waits for a lock before it fails. Default: `10m`.", _timeout),
    Field("executor", "Where Dagster runs its steps: `local` (default) or `celery`.", cells.one_of("local", "celery")),
    Field("broker", "The URL of Celery's broker, such as `redis://queue:6379/0`."),
    Field("dagster_storage", "A PostgreSQL URL for Dagster's own records, which Celery workers must share."),
)


@dataclass(frozen=True)
class Settings:
    """The values of settings.toml, with defaults filled in and paths made absolute."""

    home: Path
    warehouse: str = field(repr=False)
    repository: str = field(repr=False)
    schedule: str | None = None
    parallel: int = field(default_factory=lambda: os.cpu_count() or 1)
    lock_timeout: timedelta = timedelta(minutes=10)
    connections: Mapping[str, ConnectionSpec] = field(default_factory=dict)  # those that settings.toml declares
    audit_columns: Mapping[str, str] = field(default_factory=lambda: {role: f"_{role}" for role in AUDIT_ROLES})
    row_hash: bool | None = None  # whether tables have that audit column; None: those that have it keep it
    hooks: Mapping[str, tuple[str, ...]] = field(default_factory=dict, repr=False)  # those that are set
    executor: Literal["local", "celery"] = "local"
    broker: str | None = field(default=None, repr=False)
    dagster_storage: str | None = field(default=None, repr=False)
    query_dialect: str | None = None

    @property
    def urls(self) -> tuple[str, ...]:
        return tuple(url for url in (self.warehouse, self.repository, self.broker, self.dagster_storage) if url)

    @property
    def engine(self) -> Engine:
        """The kind of database that the warehouse is."""
        return ENGINES[urls.scheme(self.warehouse)]

    @property
    def query_engine(self) -> Engine:
        """The engine in whose SQL the seeds' queries on the warehouse are written."""
        return ENGINES[self.query_dialect] if self.query_dialect else self.engine

    @property
    def all_connections(self) -> dict[str, ConnectionSpec]:
        """The declared connections, and the two that every home has."""
        home = ConnectionSpec("home", "folder", str(self.home))
        return {"home": home, "warehouse": ConnectionSpec("warehouse", "warehouse", self.warehouse), **self.connections}


def read_settings(home: Path) -> Settings:
    """Reads settings.toml alone, or raises `MetadataError`."""
    problems = Problems()
    settings = settings_from(SettingsFile(home, problems), home)
    problems.raise_any()
    return settings


def settings_from(file: SettingsFile, home: Path) -> Settings:
    """Builds the settings. Where a value is invalid, `file` reports it and the default is used."""
    home = home.absolute()
    file.names((), [*(setting.name for setting in SETTINGS), "connections", "audit_columns", "hooks"])
    values: dict[str, Any] = {name: _URL_PARSERS[name](url, home) for name, url in _DEFAULT_URLS.items()}
    for setting in SETTINGS:
        parse = partial(_URL_PARSERS[setting.name], home=home) if setting.name in _URL_PARSERS else setting.parse
        if (value := file.value((setting.name,), parse)) is not None:
            values[setting.name] = value
    values["row_hash"] = None if (asked := file.raw(("audit_columns", "row_hash"))) is None else asked is not False
    settings = Settings(
        home, connections=_connections(file, home), audit_columns=_audit_columns(file), hooks=_hooks(file), **values
    )
    if not file.variables.lenient:
        _check_combinations(settings, file)
    return settings


def _connections(file: SettingsFile, home: Path) -> dict[str, ConnectionSpec]:
    taken = {"home", "warehouse"}
    connections = {}
    for name in file.names(("connections",)):
        if name.casefold() in taken:
            file.report(("connections", name), "that name is taken, ignoring case. Choose another.")
        else:
            taken.add(name.casefold())
            connections[name] = _connection(file, home, name)
    return connections


def _connection(file: SettingsFile, home: Path, name: str) -> ConnectionSpec:
    """Parses one `[connections.NAME]` section. An invalid URL is reported, and becomes an empty one."""
    key = ("connections", name)
    file.names(key, ("url", "options", "active"))
    if isinstance(file.raw(key), dict) and not file.raw((*key, "url")):
        file.report(key, "it has no url. Give a folder, az://, abfss://, s3://, sftp:// or a database URL.")
    url = file.value((*key, "url"), partial(urls.connection_url, home=home)) or ""
    allowed = _SFTP_OPTIONS if urls.scheme(url) == "sftp" else None
    options = file.expanded((*key, "options")) if file.names((*key, "options"), allowed) else None
    if allowed and options:
        options |= {name: str(home / Path(str(options[name])).expanduser()) for name in _SFTP_FILES if name in options}
    active = file.value((*key, "active"), cells.boolean)
    return ConnectionSpec(name, urls.connection_kind(url), url, options or {}, active is not False)


def _audit_columns(file: SettingsFile) -> dict[str, str]:
    """Returns the name of each audit column, by its role."""
    names = {role: f"_{role}" for role in AUDIT_ROLES}
    renamed = file.names(("audit_columns",), AUDIT_ROLES)
    for role in [role for role in renamed if isinstance(file.raw(("audit_columns", role)), bool)]:
        renamed.remove(role)
        if role != "row_hash":
            file.report(("audit_columns", role), "it takes a column's name. Only row_hash may be true or false.")
    names |= {role: name for role in renamed if (name := file.value(("audit_columns", role), str.strip)) is not None}
    for role in renamed:
        if not names[role] or [name.casefold() for name in names.values()].count(names[role].casefold()) > 1:
            file.report(("audit_columns", role), f"'{names[role]}' is empty or names another audit column. Change it.")
    return names


def _hooks(file: SettingsFile) -> dict[str, tuple[str, ...]]:
    hooks = {}
    for name in file.names(("hooks",), HOOKS):
        command = file.expanded(("hooks", name))
        if isinstance(command, list) and all(isinstance(word, str | int) for word in command):
            hooks[name] = tuple(map(str, command))
        elif command is not None:
            file.report(("hooks", name), 'give the program and its arguments as a list: ["python", "alert.py"].')
    return {name: command for name, command in hooks.items() if command}


def _check_combinations(settings: Settings, file: SettingsFile) -> None:
    """Reports settings that are valid alone, but do not work together."""
    if settings.engine == POSTGRESQL:
        for role, name in settings.audit_columns.items():
            if len(name.encode()) > POSTGRESQL_NAME_BYTES:
                file.report(
                    ("audit_columns", role),
                    f"PostgreSQL would cut '{name}' to {POSTGRESQL_NAME_BYTES} bytes. Shorten it.",
                )
    if settings.dagster_storage and urls.scheme(settings.dagster_storage) != "postgresql":
        file.report(("dagster_storage",), "it must be a postgresql:// URL. Leave it out to keep the records in .mfd.")
    if settings.executor == "celery":
        for message in _celery_problems(settings, file):
            file.report(("executor",), message)


def _celery_problems(settings: Settings, file: SettingsFile) -> Iterator[str]:
    if not settings.engine.is_server:
        yield (
            "Celery workers cannot share a DuckDB warehouse, which one process at a time may open. "
            "Set warehouse to a postgresql:// URL, or an mssql:// one."
        )
    if urls.scheme(settings.repository) in ("sqlite", "duckdb"):
        yield (
            "Celery workers on several hosts cannot share a SQLite or DuckDB repository, which is a local file. "
            "Set repository to a database server's URL."
        )
    if not file.raw(("broker",)):
        yield "Celery needs a broker. Set broker to a URL such as redis://queue:6379/0."
