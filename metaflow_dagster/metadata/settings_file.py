"""Reads values out of settings.toml, and says at which line one is wrong without showing a secret."""

import re
import tomllib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

from metaflow_dagster.errors import suggestion
from metaflow_dagster.metadata.problems import Problems
from metaflow_dagster.metadata.secrets import safe_url
from metaflow_dagster.metadata.seed_layouts import FOLDER
from metaflow_dagster.metadata.seed_names import report_misnamed
from metaflow_dagster.metadata.variables import UNSET, Variables

PLACE = f"{FOLDER}/settings.toml"
Key = tuple[str, ...]
T = TypeVar("T")


class SettingsFile:
    def __init__(self, home: Path, problems: Problems, variables: Variables | None = None) -> None:
        self._problems = problems
        self.variables = variables or Variables(home)
        self._text = ""
        self.readable = True
        self._document = self._load(home)

    def report(self, key: Key, message: str) -> None:
        self._problems.add(self._place(key), f"{'.'.join(key)}: {message}")

    def raw(self, key: Key) -> object:
        value: object = self._document
        for name in key:
            value = value.get(name) if isinstance(value, dict) else None
        return value

    def names(self, key: Key, allowed: Collection[str] | None = None) -> list[str]:
        """The names in a section. Those that are not `allowed` are problems."""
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
        """A single value, or None if it is absent or wrong. A message shows it as written, never as expanded."""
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
        """The value with its variables put in at any depth, or None if it is absent or one is not set."""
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
        """tomllib keeps no positions, so this finds the first line that spells out most of the key."""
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
