"""A dataset's path: a glob with {parameters} and a {date}, to find files by and to name them."""

import os
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

from metaflow_dagster.errors import Held
from metaflow_dagster.metadata.path_dates import has_clock, write_directive
from metaflow_dagster.metadata.path_matching import PathMatcher
from metaflow_dagster.metadata.path_tokens import ANY_DEPTH, Part, Token, fill, says_utc, split_parts, tokenize

_NEVER_IN_A_NAME = re.compile(r'[\\\x00-\x1f<>:"|?*]' if os.name == "nt" else r"[\\\x00-\x1f]")
_STEERS = re.compile(r"\.|[A-Za-z]:|\s*$")  # a name that is hidden, a parent folder, a drive, or nothing


class PathPattern:
    """Raises ValueError, with a message for the user, if `text` is malformed."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._tokens = tuple(tokenize(text))
        self._directives = [token.text for token in self._tokens if token.kind == "date"]
        self.parameters = tuple(dict.fromkeys(token.text for token in self._tokens if token.kind == "parameter"))
        self.hive_parameters = {token.text for token in self._tokens if token.hive}
        self.dated = bool(self._directives)
        self.has_wildcards = any(token.kind == "glob" for token in self._tokens)
        if self.dated and not any(directive[-1] in "YyGF" for directive in self._directives):
            raise ValueError(f"the {{date}} in '{text}' has no year. Add %Y to its layout.")
        if not split_parts(self._tokens):
            raise ValueError(f"'{text}' names no file. Write a path such as in/*.csv.")

    def matcher(self, parameters: Mapping[str, str]) -> PathMatcher:
        """Finds this pattern's files. Parameters without a value here take one from each file's path."""
        parts = self._parts(fill(self._tokens, parameters, writing=False), parameters)
        if parts[-1] == ANY_DEPTH or self.text.endswith(("/", "\\")):
            parts.append((Token("glob", "*"),))
        return PathMatcher(parts)

    def render(self, parameters: Mapping[str, str], date: datetime | None = None, timezone: str = "UTC") -> str:
        """The path of the file to write. `date` is in UTC; a time of day is written in `timezone`."""
        tokens = fill(self._tokens, parameters, writing=True)
        if date is not None:
            is_local = has_clock(self._directives) and not says_utc(self._tokens)
            local = date.replace(tzinfo=UTC).astimezone(ZoneInfo(timezone) if is_local else UTC)
            tokens = [Token("text", write_directive(t.text, local)) if t.kind == "date" else t for t in tokens]
        for token in tokens:
            self._check_settled(token)
        return "/".join("".join(token.text for token in part) for part in self._parts(tokens, parameters))

    def _check_settled(self, token: Token) -> None:
        if token.kind == "glob":
            raise Held(f"{self.text}: '{token.text}' cannot be part of a file to write. Use a {{parameter}} instead.")
        if token.kind == "parameter":
            raise Held(f"{self.text}: {{{token.text}}} has no value. Give it one in tables.csv, or with --param.")
        if token.kind == "date":
            raise Held(f"{self.text}: there is no date to write for {{date}}. Take it out of the path.")

    def _parts(self, tokens: list[Token], parameters: Mapping[str, str]) -> list[Part]:
        unescaped = (token.text for token in self._tokens if token.kind == "parameter" and not token.hive)
        given = {name: parameters[name] for name in unescaped if name in parameters}
        parts = split_parts(tokens)
        # Schemas and tables may be named by the source, so unlike other values they cannot reach into a subfolder.
        unsafe = [
            n
            for n, value in given.items()
            if _NEVER_IN_A_NAME.search(value) or (n in ("schema", "table") and "/" in value)
        ]
        if unsafe or any(map(_steered, parts)):
            values = ", ".join(f"{name}={given[name]!r}" for name in unsafe or given)
            raise Held(
                f"{self.text}: {values} would lead out of the dataset's folders, or to a name that is hidden or not "
                "allowed. Change the value, or give this table a dataset of its own."
            )
        return parts


def _steered(part: Part) -> bool:
    """Whether a value at the start of this part makes it something other than an ordinary name."""
    if not part or part[0].kind != "value":
        return False
    return bool(_STEERS.match("".join(token.text for token in part)))
