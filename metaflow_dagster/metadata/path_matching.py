"""Tells which paths belong to a dataset, and what they say about their files."""

import fnmatch
import os
import re
from collections.abc import Sequence
from datetime import datetime
from itertools import takewhile

from metaflow_dagster.metadata.path_dates import directive_regex, read_date
from metaflow_dagster.metadata.path_tokens import ANY_DEPTH, Part, Token, fixed_name, from_hive, says_utc

_EXTENSION = re.compile(r"\.[A-Za-z0-9]+(?:\.gz)?$", re.IGNORECASE)
_IGNORED_FILE = r"(?!~\$|[^/]*\.(?i:tmp|part)$)"


class PathMatcher:
    """A path pattern whose known parameters are filled in. Paths have forward slashes."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = tuple(parts)
        self._parameters: dict[str, str] = {}  # name -> group
        self._hive = {token.text for part in parts for token in part if token.hive}
        self._dates: dict[str, str] = {}  # group -> directive
        self._is_utc = any(map(says_utc, parts))
        self._regex = "".join(self._part_regex(index, capture=True) for index in range(len(parts)))

    @property
    def folder(self) -> str:
        """The deepest folder that holds every match, with its closing slash; empty for the connection itself."""
        names = takewhile(lambda name: name is not None, map(fixed_name, self.parts[:-1]))
        return "".join(f"{name}/" for name in names)

    def whole(self, ignore_case: bool = False) -> re.Pattern[str]:
        """Fully matches the dataset's paths, ignored files aside."""
        return re.compile(self._regex, re.IGNORECASE if ignore_case else 0)

    def name(self, index: int) -> re.Pattern[str]:
        """Fully matches the names on local disk that one part of the path may have."""
        return re.compile(self._part_regex(index, capture=False).removesuffix("/"), re.I if os.name == "nt" else 0)

    def values(self, match: re.Match[str]) -> dict[str, str]:
        found = ((name, match[group]) for name, group in self._parameters.items())
        return {name: from_hive(text) if name in self._hive else text for name, text in found}

    def date(self, match: re.Match[str], timezone: str = "UTC") -> datetime | None:
        """Raises ValueError if the path's date is impossible."""
        if not self._dates:
            return None
        texts = tuple(map(match.group, self._dates))
        return read_date(tuple(self._dates.values()), texts, "UTC" if self._is_utc else timezone)

    def _part_regex(self, index: int, capture: bool) -> str:
        part, is_file = self.parts[index], index == len(self.parts) - 1
        if part == ANY_DEPTH:
            return r"(?:[^./][^/]*/)*"
        pieces = [self._token_regex(part, position, capture) for position in range(len(part))]
        if is_file and part[-1].kind in ("text", "value") and (extension := _EXTENSION.search(part[-1].text)):
            pieces[-1] = f"{re.escape(part[-1].text[: extension.start()])}(?i:{re.escape(extension[0])})"
        visible = r"(?!\.)" if part and part[0].kind != "text" else ""
        ignored = _IGNORED_FILE if is_file and fixed_name(part) is None else ""
        return visible + ignored + "".join(pieces) + ("" if is_file else "/")

    def _token_regex(self, part: Part, position: int, capture: bool) -> str:
        token = part[position]
        if token.kind == "parameter":
            return self._parameter_regex(token.text) if capture else "[^/]+"
        if token.kind == "date":
            neighbours = (*part[max(position - 1, 0) : position], *part[position + 1 : position + 2])
            return self._date_regex(token, any(other.kind != "text" for other in neighbours), capture)
        if token.kind == "escaped":
            return f"(?:{re.escape(token.text)}|{re.escape(from_hive(token.text))})"
        if token.kind == "glob":
            return "[^/]*?" if token.text[0] == "*" else "(?!/)" + fnmatch.translate(token.text)[: -len(r"\Z")]
        return re.escape(token.text)

    def _parameter_regex(self, name: str) -> str:
        if name in self._parameters:
            return f"(?P={self._parameters[name]})"
        self._parameters[name] = f"p{len(self._parameters)}"
        return f"(?P<{self._parameters[name]}>[^/]+?)"

    def _date_regex(self, token: Token, packed: bool, capture: bool) -> str:
        regex = directive_regex(token.text, packed)
        if not capture:
            return f"(?:{regex})"
        group = f"d{len(self._dates)}"
        self._dates[group] = token.text
        return f"(?P<{group}>{regex})"
