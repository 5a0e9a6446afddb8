"""A dataset's path, taken apart."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from metaflow_dagster.metadata.path_dates import PLAIN, split_layout

_TOKEN = re.compile(r"(?P<glob>\*+|\?|\[!?\]?[^\]/]*\])|\{(?P<braces>[^{}]*)\}|(?P<text>[^*?\[{}]+|\[)|(?P<stray>.)")
_RESERVED = ("schema", "table", "date")


class Token(NamedTuple):
    kind: Literal["text", "glob", "parameter", "date", "value"]  # a value is a parameter's, filled in
    text: str


Part = tuple[Token, ...]  # the name of one folder, or of the file

ANY_DEPTH: Part = (Token("glob", "**"),)


def tokenize(path: str) -> Iterator[Token]:
    for found in _TOKEN.finditer(path.replace("\\", "/")):
        if found["stray"]:
            raise ValueError(
                f"'{path}' has a '{found[0]}' without its partner. For the mark itself, write [{found[0]}]."
            )
        if found["braces"] is not None:
            yield from _braces(found["braces"])
        else:
            yield Token("glob" if found["glob"] else "text", found[0])


def _braces(content: str) -> Iterator[Token]:
    name, _, layout = content.partition(":")
    if name.lower() == "date":
        for piece in split_layout(layout) if layout else [PLAIN]:
            yield Token("text", "%") if piece == "%%" else Token("date" if piece[0] == "%" else "text", piece)
    elif re.fullmatch(r"\w[\w -]*", content):
        yield Token("parameter", name.lower() if name.lower() in _RESERVED else name)
    else:
        raise ValueError(f"'{{{content}}}' is not a parameter. Write a name, such as {{division}}, or {{date:%Y%m%d}}.")


def fill(tokens: Sequence[Token], parameters: Mapping[str, str]) -> list[Token]:
    return [
        Token("value", parameters[token.text]) if token.kind == "parameter" and token.text in parameters else token
        for token in tokens
    ]


def split_parts(tokens: Sequence[Token]) -> list[Part]:
    """The tokens between slashes. An absolute path starts with an empty part, and a network share's with two."""
    parts: list[list[Token]] = [[]]
    for token in tokens:
        for index, piece in enumerate(token.text.split("/")):
            if index:
                parts.append([])
            if piece or token.kind == "value":
                parts[-1].append(Token(token.kind, piece))
    root = next((index for index, part in enumerate(parts) if part), 0)
    return [tuple(part) for index, part in enumerate(parts) if index < root or part not in ([], [("text", ".")])]


def fixed_name(part: Part) -> str | None:
    """The one name that a part stands for, if it has no wildcard."""
    return "".join(token.text for token in part) if all(token.kind in ("text", "value") for token in part) else None
