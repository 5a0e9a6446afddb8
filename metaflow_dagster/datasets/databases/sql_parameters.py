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
_SAFE_IN_A_LITERAL = re.compile(r"[A-Za-z0-9 :.,+/_-]+")
_CLOSING = {'"': '"', "`": "`", "[": "]"}


@dataclass(frozen=True)
class SqlSyntax:
    """What differs between databases in how SQL text is taken apart."""

    brackets: bool = False  # [name] is a quoted name
    mysql: bool = False  # a backslash escapes in strings, "text" is a string, and # starts a comment

    def tokens(self, sql: str) -> list[re.Match[str]]:
        """Splits SQL into comments, strings, quoted names, words and single characters."""
        text = r"""'(?:[^'\\]|\\.|'')*'|"(?:[^"\\]|\\.|"")*\"""" if self.mysql else r"[Nn]?'(?:[^']|'')*'"
        pattern = (
            rf"(?P<comment>(?:{'--(?![!-~])|#' if self.mysql else '--'})[^\n]*|/\*.*?\*/)|(?P<text>{text})"
            r"|(?P<foreign>[Ee]'(?:[^'\\]|\\.|'')*'|\$(?P<tag>\w*)\$.*?\$(?P=tag)\$)"
            r'|(?P<name>"(?:[^"]|"")*"|`[^`]*`' + (r"|\[[^\]]*\]" if self.brackets else "") + ")"
            rf"|(?P<word>(?:\w|{_PLACEHOLDER})+)|."
        )
        return list(re.finditer(pattern, sql, re.DOTALL))

    def statement(self, sql: str) -> list[re.Match[str]]:
        """Gives the tokens of the one statement in `sql`, without the semicolons and comments around it."""
        tokens = self.tokens(sql)
        code = [n for n, token in enumerate(tokens) if not is_blank(token) and token[0] != ";"]
        tokens = tokens[code[0] : code[-1] + 1] if code else []
        if any(token[0] == ";" for token in tokens):
            raise Held("its SQL holds more than one statement. Write one SELECT.")
        return tokens


def is_blank(token: re.Match[str]) -> bool:
    return bool(token["comment"]) or token[0].isspace()


@dataclass(frozen=True)
class ParameterBinder:
    """Fills the {parameters} in SQL: each as a bound value or a quoted name, by where it stands."""

    syntax: SqlSyntax
    value: Callable[[object], str]  # binds a value, and gives the SQL that stands for it
    name: Callable[[str], str]  # quotes a name
    plain: Callable[[str], str] = str  # protects other SQL from being taken for a bound value

    def bind(self, sql: str, parameters: Mapping[str, str]) -> str:
        """Gives the SQL with its parameters filled, without the semicolons around it, and with a line end."""
        bound, previous = [], ""
        try:
            for token in self.syntax.statement(sql):
                bound.append(self._bind_token(token, previous, parameters))
                previous = previous if is_blank(token) else token[0].upper()
        except ValueError as error:
            raise Held(str(error)) from None
        return "".join(bound) + "\n"

    def _bind_token(self, token: re.Match[str], previous: str, parameters: Mapping[str, str]) -> str:
        """Fills one token. `previous` is the word before it, such as DATE."""
        sql = token[0]
        if token["comment"] or not has_placeholders(sql):
            return self.plain(sql)
        if not placeholder_names(sql):
            return self.plain(fill(sql, {}))
        if token["name"]:
            closing = _CLOSING[sql[0]]
            return self.plain(fill(sql, parameters, lambda value: value.replace(closing, closing * 2)))
        if token["word"]:
            return self._bind_word(token, parameters)
        if token["foreign"] or (self.syntax.mysql and "\\" in sql):
            raise ValueError(f"{sql} has both escapes and a parameter. Put the parameter in plain quotes of its own.")
        value = fill(sql.lstrip("Nn")[1:-1].replace(sql[-1] * 2, sql[-1]), parameters)
        if previous not in _TYPED_LITERALS:
            return self.value(value)
        if not _SAFE_IN_A_LITERAL.fullmatch(value):
            raise ValueError(f"{value!r} is no {previous.lower()}, as {previous} {sql} needs. Correct the parameter.")
        return self.plain(f"'{value}'")

    def _bind_word(self, token: re.Match[str], parameters: Mapping[str, str]) -> str:
        """Fills a bare word. A parameter alone is a value, unless it is {schema} or {table} or stands beside a dot."""
        value = fill(token[0], parameters)
        beside = token.string[token.start() - 1 : token.start()] + token.string[token.end() : token.end() + 1]
        if not re.fullmatch(_PLACEHOLDER, token[0]) or token[0] in ("{schema}", "{table}") or "." in beside:
            return self.plain(self.name(value))
        number = _NUMBER.fullmatch(value)
        return self.value(value if not number else Decimal(value) if number[1] else int(value))
