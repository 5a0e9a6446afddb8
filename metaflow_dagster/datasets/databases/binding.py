"""Puts {parameters} into a user's SQL so that no value can become code."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from decimal import Decimal

from metaflow_dagster.errors import Held
from metaflow_dagster.metadata.placeholders import fill, has_placeholders, placeholder_names

_PLACEHOLDER = r"\{[^\W\d]\w*\}"
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,17})(\.[0-9]+)?")
_TYPED_LITERALS = ("DATE", "TIME", "TIMESTAMP", "INTERVAL")  # a bound value cannot follow these words
_INERT = re.compile(r"[A-Za-z0-9 :.,+/_-]+")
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

    def statement(self, sql: str) -> list[re.Match[str]]:
        """The pieces of the one statement in `sql`, without the semicolons and comments around it."""
        pieces = self.pieces(sql)
        code = [n for n, piece in enumerate(pieces) if not is_blank(piece) and piece[0] != ";"]
        pieces = pieces[code[0] : code[-1] + 1] if code else []
        if any(piece[0] == ";" for piece in pieces):
            raise Held("its SQL holds more than one statement. Write one SELECT.")
        return pieces


def is_blank(piece: re.Match[str]) -> bool:
    return bool(piece["comment"]) or piece[0].isspace()


@dataclass(frozen=True)
class Binder:
    syntax: Syntax
    value: Callable[[object], str]  # binds a value, and gives the SQL that stands for it
    name: Callable[[str], str]  # quotes a name
    plain: Callable[[str], str] = str  # protects other SQL from being taken for a bound value

    def bind(self, sql: str, parameters: Mapping[str, str]) -> str:
        """The SQL without the semicolons around it, and ending a line."""
        bound, previous = [], ""
        try:
            for piece in self.syntax.statement(sql):
                bound.append(self._piece(piece, previous, parameters))
                previous = previous if is_blank(piece) else piece[0].upper()
        except ValueError as error:
            raise Held(str(error)) from None
        return "".join(bound) + "\n"

    def _piece(self, piece: re.Match[str], previous: str, parameters: Mapping[str, str]) -> str:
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
        value = fill(sql.lstrip("Nn")[1:-1].replace(sql[-1] * 2, sql[-1]), parameters)
        if previous not in _TYPED_LITERALS:
            return self.value(value)
        if not _INERT.fullmatch(value):
            raise ValueError(f"{value!r} is no {previous.lower()}, as {previous} {sql} needs. Correct the parameter.")
        return self.plain(f"'{value}'")

    def _word(self, piece: re.Match[str], parameters: Mapping[str, str]) -> str:
        """A parameter alone is a value, unless it is {schema} or {table} or stands beside a dot."""
        value = fill(piece[0], parameters)
        beside = piece.string[piece.start() - 1 : piece.start()] + piece.string[piece.end() : piece.end() + 1]
        if not re.fullmatch(_PLACEHOLDER, piece[0]) or piece[0] in ("{schema}", "{table}") or "." in beside:
            return self.plain(self.name(value))
        number = _NUMBER.fullmatch(value)
        return self.value(value if not number else Decimal(value) if number[1] else int(value))
