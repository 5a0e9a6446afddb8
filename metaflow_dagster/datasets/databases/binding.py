"""Puts {parameters} into a user's SQL so that no value can become code."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from decimal import Decimal

from metaflow_dagster.errors import Held
from metaflow_dagster.metadata.placeholders import fill, has_placeholders, placeholder_names

_PLACEHOLDER = r"\{[^\W\d]\w*\}"
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,17})(\.[0-9]+)?")
_CLOSING = {'"': '"', "`": "`", "[": "]"}


@dataclass(frozen=True)
class Syntax:
    """What differs between databases in how SQL text is taken apart."""

    brackets: bool = False  # [name] is a quoted name
    mysql: bool = False  # a backslash escapes in strings, "text" is a string, and # starts a comment

    def pieces(self, sql: str) -> list[re.Match[str]]:
        text = r"""'(?:[^'\\]|\\.|'')*'|"(?:[^"\\]|\\.|"")*\"""" if self.mysql else r"[Nn]?'(?:[^']|'')*'"
        pattern = (
            rf"(?P<comment>(?:{'--(?![!-~])|#' if self.mysql else '--'})[^\n]*|/\*.*?\*/)|(?P<text>{text})"
            r"|(?P<foreign>[Ee]'(?:[^'\\]|\\.|'')*'|\$(?P<tag>\w*)\$.*?\$(?P=tag)\$)"
            r'|(?P<name>"(?:[^"]|"")*"|`[^`]*`' + (r"|\[[^\]]*\]" if self.brackets else "") + ")"
            rf"|(?P<word>(?:\w|{_PLACEHOLDER})+)|."
        )
        return list(re.finditer(pattern, sql, re.DOTALL))


@dataclass(frozen=True)
class Binder:
    syntax: Syntax
    value: Callable[[object], str]  # binds a value, and gives the SQL that stands for it
    name: Callable[[str], str]  # quotes a name
    plain: Callable[[str], str] = str  # protects other SQL from being taken for a bound value

    def bind(self, sql: str, parameters: Mapping[str, str]) -> str:
        """The SQL without its closing semicolon, and ending a line so that a last comment hides nothing."""
        pieces = self.syntax.pieces(sql)
        while pieces and (pieces[-1]["comment"] or not pieces[-1][0].strip("; \t\r\n")):
            pieces.pop()
        if any(piece[0] == ";" for piece in pieces):
            raise Held("its SQL holds more than one statement. Write one SELECT.")
        try:
            return "".join(self._piece(piece, parameters) for piece in pieces) + "\n"
        except ValueError as error:
            raise Held(str(error)) from None

    def _piece(self, piece: re.Match[str], parameters: Mapping[str, str]) -> str:
        sql = piece[0]
        if piece["comment"] or not has_placeholders(sql):
            return self.plain(sql)
        if not placeholder_names(sql):
            return self.plain(fill(sql, {}))
        if piece["name"]:
            closing = _CLOSING[sql[0]]
            return self.plain(fill(sql, parameters, lambda value: value.replace(closing, closing * 2)))
        if piece["word"]:
            return self._word(piece, parameters)
        if piece["foreign"] or (self.syntax.mysql and "\\" in sql):
            raise ValueError(f"{sql} has both escapes and a parameter. Put the parameter in plain quotes of its own.")
        return self.value(fill(sql.lstrip("Nn")[1:-1].replace(sql[-1] * 2, sql[-1]), parameters))

    def _word(self, piece: re.Match[str], parameters: Mapping[str, str]) -> str:
        """A parameter alone is a value, unless it is {schema} or {table} or stands beside a dot."""
        value = fill(piece[0], parameters)
        beside = piece.string[piece.start() - 1 : piece.start()] + piece.string[piece.end() : piece.end() + 1]
        if not re.fullmatch(_PLACEHOLDER, piece[0]) or piece[0] in ("{schema}", "{table}") or "." in beside:
            return self.plain(self.name(value))
        number = _NUMBER.fullmatch(value)
        return self.value(value if not number else Decimal(value) if number[1] else int(value))
