"""Parses a dataset's path, such as `in/{region}/{date}*.csv`, to find the files to read and name those to write.

Start at `PathPattern`. It splits the path into tokens, and groups those into parts, one for each folder and the file.
`PathMatcher` turns the parts into regular expressions.
"""

import fnmatch
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from itertools import pairwise, takewhile
from typing import Literal, NamedTuple
from urllib.parse import unquote
from zoneinfo import ZoneInfo

from metaflow_dagster.errors import Held
from metaflow_dagster.metadata.path_dates import (
    DEFAULT_LAYOUT,
    directive_regex,
    has_time_of_day,
    is_word,
    read_date,
    split_layout,
    write_directive,
)

_TOKEN = re.compile(r"(?P<glob>\*+|\?|\[!?\]?[^\]/]*\])|\{(?P<braces>[^{}]*)\}|(?P<text>[^*?\[{}]+|\[)|(?P<stray>.)")
_RESERVED = ("schema", "table", "date")
_UTC = re.compile(r"(?: ?Z|[ _-]?(?:UTC|GMT))(?![A-Za-z0-9+]|-[0-9]{1,2}\b)")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_HIVE_ESCAPED = re.compile(r"""[\x00-\x1f"#%'*/:=?\\\x7f{\[\]^]""")

_EXTENSION = re.compile(r"\.[A-Za-z0-9]+(?:\.gz)?$", re.IGNORECASE)
_IGNORED_FILE = r"(?!~\$|[^/]*\.(?i:tmp|part)$)"

_NEVER_IN_A_NAME = re.compile(r'[\\\x00-\x1f<>:"|?*]' if os.name == "nt" else r"[\\\x00-\x1f]")
_UNSAFE_START = re.compile(r"\.|[A-Za-z]:|\s*$")  # a name that is hidden, a parent folder, a drive, or nothing


class Token(NamedTuple):
    """A piece of a path pattern: literal text, a glob, a parameter or one date directive."""

    kind: Literal["text", "glob", "parameter", "date", "value", "escaped"]  # the last two: a parameter, filled in
    text: str
    hive: bool = False  # it is the value in a folder such as country={country}


Part = tuple[Token, ...]  # the name of one folder, or of the file

ANY_DEPTH: Part = (Token("glob", "**"),)


def _tokenize(path: str) -> Iterator[Token]:
    """Splits a path into tokens. Raises ValueError if its braces are malformed."""
    for found in _TOKEN.finditer(path.replace("\\", "/")):
        if found["stray"]:
            raise ValueError(
                f"'{path}' has a '{found[0]}' without its partner. For the mark itself, write [{found[0]}]."
            )
        if found["braces"] is not None:
            hive = found.string.endswith("=", 0, found.start()) and found.string.startswith("/", found.end())
            yield from _placeholder_tokens(found["braces"], hive)
        else:
            yield Token("glob" if found["glob"] else "text", found[0])


def _placeholder_tokens(content: str, hive: bool) -> Iterator[Token]:
    """Yields the tokens for what stands in braces: a parameter, or the pieces of a date."""
    name, _, layout = content.partition(":")
    if name.lower() == "date":
        for piece in split_layout(layout) if layout else [DEFAULT_LAYOUT]:
            yield Token("text", "%") if piece == "%%" else Token("date" if piece[0] == "%" else "text", piece)
    elif re.fullmatch(r"\w[\w -]*", content):
        yield Token("parameter", name.lower() if name.lower() in _RESERVED else name, hive)
    else:
        raise ValueError(f"'{{{content}}}' is not a parameter. Write a name, such as {{division}}, or {{date:%Y%m%d}}.")


def _says_utc(tokens: Sequence[Token]) -> bool:
    """Whether the path's time of day is followed by Z, UTC or GMT, which overrules the dataset's zone."""
    return any(
        time.kind == "date" and time.text[-1] in "HIMSfp" and after.kind == "text" and _UTC.match(after.text)
        for time, after in pairwise(tokens)
    )


def _fill_tokens(tokens: Sequence[Token], parameters: Mapping[str, str], writing: bool) -> list[Token]:
    """Puts in the parameters' values.

    In a Hive folder a value is escaped for `writing`. For reading, one that Hive would escape is found either way.
    """
    return [
        _value_token(token, parameters[token.text], writing)
        if token.kind == "parameter" and token.text in parameters
        else token
        for token in tokens
    ]


def _value_token(parameter: Token, value: str, writing: bool) -> Token:
    if not parameter.hive or to_hive(value) == value:
        return Token("value", value)
    return Token("value", to_hive(value)) if writing else Token("escaped", to_hive(value))


def to_hive(value: str) -> str:
    """Escapes a partition's value as Hive and Spark do in a folder's name. An empty value stands for NULL."""
    return _HIVE_ESCAPED.sub(lambda mark: f"%{ord(mark[0]):02X}", value) or _HIVE_NULL


def from_hive(text: str) -> str:
    """The reverse of `to_hive`."""
    return "" if text == _HIVE_NULL else unquote(text, errors="backslashreplace")


def _split_parts(tokens: Sequence[Token]) -> list[Part]:
    """Groups the tokens between slashes. An absolute path starts with an empty part, and a network share with two."""
    parts: list[list[Token]] = [[]]
    for token in tokens:
        for index, piece in enumerate(token.text.split("/")):
            if index:
                parts.append([])
            if piece or token.kind == "value":
                parts[-1].append(token._replace(text=piece))
    root = next((index for index, part in enumerate(parts) if part), 0)
    return [tuple(part) for index, part in enumerate(parts) if index < root or part not in ([], [Token("text", ".")])]


def fixed_name(part: Part) -> str | None:
    """Returns the one name that a part matches, or None if it has a glob, a date or an unset parameter."""
    return "".join(token.text for token in part) if all(token.kind in ("text", "value") for token in part) else None


class PathMatcher:
    """Matches paths against a pattern, and extracts their parameters and date. Paths have forward slashes."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = tuple(parts)
        self._parameters: dict[str, str] = {}  # name -> group
        self._hive = {token.text for part in parts for token in part if token.hive}
        self._dates: dict[str, str] = {}  # group -> directive
        self._is_utc = any(map(_says_utc, parts))
        self._regex = "".join(self._part_regex(index, capture=True) for index in range(len(parts)))

    @property
    def folder(self) -> str:
        """The deepest folder that holds every match, with its closing slash; empty for the connection itself."""
        names = takewhile(lambda name: name is not None, map(fixed_name, self.parts[:-1]))
        return "".join(f"{name}/" for name in names)

    def path_regex(self, ignore_case: bool = False) -> re.Pattern[str]:
        """Returns the regex that fully matches the dataset's paths, but not hidden or temporary files."""
        return re.compile(self._regex, re.IGNORECASE if ignore_case else 0)

    def name(self, index: int) -> re.Pattern[str]:
        """Returns the regex that fully matches the file or folder names of one part of the path, on a local disk."""
        return re.compile(self._part_regex(index, capture=False).removesuffix("/"), re.I if os.name == "nt" else 0)

    def values(self, match: re.Match[str]) -> dict[str, str]:
        """Returns the parameters' values in a matched path."""
        found = ((name, match[group]) for name, group in self._parameters.items())
        return {name: from_hive(text) if name in self._hive else text for name, text in found}

    def date(self, match: re.Match[str], timezone: str = "UTC") -> datetime | None:
        """Returns the date in a matched path, if the pattern has one. Raises ValueError if it is impossible."""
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
            apart = (other.kind == "text" or (other.kind == "date" and is_word(other.text)) for other in neighbours)
            return self._date_regex(token, not all(apart), capture)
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


class PathPattern:
    """A dataset's parsed path. Raises ValueError, with a message for the user, if `text` is malformed."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._tokens = tuple(_tokenize(text))
        self._directives = [token.text for token in self._tokens if token.kind == "date"]
        self.parameters = tuple(dict.fromkeys(token.text for token in self._tokens if token.kind == "parameter"))
        self.hive_parameters = {token.text for token in self._tokens if token.hive}
        self.dated = bool(self._directives)
        if self.dated and not any(directive[-1] in "YyGF" for directive in self._directives):
            raise ValueError(f"the {{date}} in '{text}' has no year. Add %Y to its layout.")
        if not _split_parts(self._tokens):
            raise ValueError(f"'{text}' names no file. Write a path such as in/*.csv.")

    def matcher(self, parameters: Mapping[str, str]) -> PathMatcher:
        """Returns a matcher for this pattern's files. A parameter without a value here takes one from each path."""
        parts = self._safe_parts(_fill_tokens(self._tokens, parameters, writing=False), parameters)
        if parts[-1] == ANY_DEPTH or self.text.endswith(("/", "\\")):
            parts.append((Token("glob", "*"),))
        return PathMatcher(parts)

    def render(self, parameters: Mapping[str, str], date: datetime | None = None, timezone: str = "UTC") -> str:
        """Returns the path of the file to write. `date` is in UTC; a time of day is written in `timezone`."""
        tokens = _fill_tokens(self._tokens, parameters, writing=True)
        if date is not None:
            is_local = has_time_of_day(self._directives) and not _says_utc(self._tokens)
            local = date.replace(tzinfo=UTC).astimezone(ZoneInfo(timezone) if is_local else UTC)
            tokens = [Token("text", write_directive(t.text, local)) if t.kind == "date" else t for t in tokens]
        for token in tokens:
            self._require_literal(token)
        return "/".join("".join(token.text for token in part) for part in self._safe_parts(tokens, parameters))

    def _require_literal(self, token: Token) -> None:
        """Raises `Held` for a token that still has no single value."""
        if token.kind == "glob":
            raise Held(f"{self.text}: '{token.text}' cannot be part of a file to write. Use a {{parameter}} instead.")
        if token.kind == "parameter":
            raise Held(f"{self.text}: {{{token.text}}} has no value. Give it one in tables.csv, or with --param.")
        if token.kind == "date":
            raise Held(f"{self.text}: there is no date to write for {{date}}. Take it out of the path.")

    def _safe_parts(self, tokens: list[Token], parameters: Mapping[str, str]) -> list[Part]:
        """Splits filled tokens into parts. Raises `Held` if a value would lead out of the dataset's folders."""
        unescaped = (token.text for token in self._tokens if token.kind == "parameter" and not token.hive)
        given = {name: parameters[name] for name in unescaped if name in parameters}
        parts = _split_parts(tokens)
        # Schemas and tables may be named by the source, so unlike other values they cannot reach into a subfolder.
        unsafe = [
            n
            for n, value in given.items()
            if _NEVER_IN_A_NAME.search(value) or (n in ("schema", "table") and "/" in value)
        ]
        if unsafe or any(map(_starts_unsafely, parts)):
            values = ", ".join(f"{name}={given[name]!r}" for name in unsafe or given)
            raise Held(
                f"{self.text}: {values} would lead out of the dataset's folders, or to a name that is hidden or not "
                "allowed. Change the value, or give this table a dataset of its own."
            )
        return parts


def _starts_unsafely(part: Part) -> bool:
    """Whether a parameter's value starts this part, and makes it a hidden name, `..`, a drive or blank."""
    if not part or part[0].kind != "value":
        return False
    return bool(_UNSAFE_START.match("".join(token.text for token in part)))
