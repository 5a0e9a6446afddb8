"""A dataset's path, taken apart."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple
from urllib.parse import unquote

from metaflow_dagster.metadata.path_dates import PLAIN, split_layout

_TOKEN = re.compile(r"(?P<glob>\*+|\?|\[!?\]?[^\]/]*\])|\{(?P<braces>[^{}]*)\}|(?P<text>[^*?\[{}]+|\[)|(?P<stray>.)")
_RESERVED = ("schema", "table", "date")
_UTC = re.compile(r"(?: ?Z|[ _-]?(?:UTC|GMT))(?![A-Za-z0-9+]|-[0-9]{1,2}\b)")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_HIVE_ESCAPED = re.compile(r"""[\x00-\x1f"#%'*/:=?\\\x7f{\[\]^]""")


class Token(NamedTuple):
    kind: Literal["text", "glob", "parameter", "date", "value", "escaped"]  # the last two: a parameter, filled in
    text: str
    hive: bool = False  # it is the value in a folder such as country={country}


Part = tuple[Token, ...]  # the name of one folder, or of the file

ANY_DEPTH: Part = (Token("glob", "**"),)


def tokenize(path: str) -> Iterator[Token]:
    for found in _TOKEN.finditer(path.replace("\\", "/")):
        if found["stray"]:
            raise ValueError(
                f"'{path}' has a '{found[0]}' without its partner. For the mark itself, write [{found[0]}]."
            )
        if found["braces"] is not None:
            hive = found.string.endswith("=", 0, found.start()) and found.string.startswith("/", found.end())
            yield from _braces(found["braces"], hive)
        else:
            yield Token("glob" if found["glob"] else "text", found[0])


def _braces(content: str, hive: bool) -> Iterator[Token]:
    name, _, layout = content.partition(":")
    if name.lower() == "date":
        for piece in split_layout(layout) if layout else [PLAIN]:
            yield Token("text", "%") if piece == "%%" else Token("date" if piece[0] == "%" else "text", piece)
    elif re.fullmatch(r"\w[\w -]*", content):
        yield Token("parameter", name.lower() if name.lower() in _RESERVED else name, hive)
    else:
        raise ValueError(f"'{{{content}}}' is not a parameter. Write a name, such as {{division}}, or {{date:%Y%m%d}}.")


def says_utc(tokens: Sequence[Token]) -> bool:
    """Whether the path's time of day is followed by Z, UTC or GMT, which overrules the dataset's zone."""
    return any(
        time.kind == "date" and time.text[-1] in "HIMSfp" and after.kind == "text" and _UTC.match(after.text)
        for time, after in pairwise(tokens)
    )


def fill(tokens: Sequence[Token], parameters: Mapping[str, str], writing: bool) -> list[Token]:
    """Puts in the parameters' values.

    In a Hive folder a value is escaped for `writing`. For reading, one that Hive would escape is found either way.
    """
    return [
        _value(token, parameters[token.text], writing)
        if token.kind == "parameter" and token.text in parameters
        else token
        for token in tokens
    ]


def _value(parameter: Token, value: str, writing: bool) -> Token:
    if not parameter.hive or to_hive(value) == value:
        return Token("value", value)
    return Token("value", to_hive(value)) if writing else Token("escaped", to_hive(value))


def to_hive(value: str) -> str:
    """A partition's value as Hive and Spark write it in a folder's name. Empty stands for NULL."""
    return _HIVE_ESCAPED.sub(lambda mark: f"%{ord(mark[0]):02X}", value) or _HIVE_NULL


def from_hive(text: str) -> str:
    return "" if text == _HIVE_NULL else unquote(text, errors="backslashreplace")


def split_parts(tokens: Sequence[Token]) -> list[Part]:
    """The tokens between slashes. An absolute path starts with an empty part, and a network share's with two."""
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
    """The one name that a part stands for, if it has no wildcard."""
    return "".join(token.text for token in part) if all(token.kind in ("text", "value") for token in part) else None
