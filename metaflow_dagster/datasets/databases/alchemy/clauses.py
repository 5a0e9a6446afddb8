"""Takes a query apart for the databases that allow only some of its clauses in a subquery."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from metaflow_dagster.datasets.databases.sql_parameters import SqlSyntax, is_blank

_SELECTS = {"SELECT", "SEL", "WITH", "("}
_LOCKS = {"LOCKING", "LOCK"}
_SET_OPERATORS = {"UNION", "INTERSECT", "EXCEPT", "MINUS"}


class QueryParts(NamedTuple):
    """A query cut into what may stand in a subquery and what may not."""

    head: str  # stays in front of the outer SELECT: WITH, and Teradata's LOCKING
    body: str  # goes inside the subquery
    tail: str  # stays at the very end: SQL Server's OPTION


class _Token(NamedTuple):
    word: str  # in upper case
    start: int


def is_select(query: str, syntax: SqlSyntax) -> bool:
    """Tells whether a query can be a subquery at all, unlike a call of a procedure or a macro."""
    return any(piece[0].upper() in _SELECTS | _LOCKS for piece in syntax.statement(query)[:1])


def split_clauses(query: str, syntax: SqlSyntax) -> QueryParts:
    """Cuts a query into its parts. An ORDER BY that picks no rows is left out, since a subquery may not have one."""
    pieces = syntax.statement(query)
    tokens = [*_outermost(pieces), _Token("", pieces[-1].end() if pieces else 0)]
    words = [token.word for token in tokens]
    body = _after_head(words)
    tail = _find(words, ("OPTION", "("), body)
    order = _find(words[: tail + 1], ("ORDER", "BY"), body)
    top = "TOP" in words[body:order] and not _SET_OPERATORS & set(words[body:order])
    end = tail if top or {"ROW", "ROWS", "LIMIT", "FOR"} & set(words[order:tail]) else order
    spans = (0, body), (body, end), (tail, -1)
    return QueryParts(*(query[tokens[first].start : tokens[last].start] for first, last in spans))


def _outermost(pieces: Sequence[re.Match[str]]) -> Iterator[_Token]:
    """Yields what stands outside parentheses, with each pair of them as one '('. A name such as t.top is no keyword."""
    depth, previous = 0, ""
    for piece in pieces:
        if depth == 0 and not is_blank(piece):
            yield _Token("name" if previous in (".", "@") else piece[0].upper(), piece.start())
            previous = piece[0]
        depth += {"(": 1, ")": -1}.get(piece[0], 0)


def _after_head(words: Sequence[str]) -> int:
    """Finds where the query's body starts, after any LOCKING and WITH."""
    start = next((n for n, word in enumerate(words) if word in _SELECTS), 0) if words[0] in _LOCKS else 0
    if words[start] != "WITH":
        return start
    return next((n for n in range(start + 1, len(words)) if words[n - 1] == "(" and words[n] not in (",", "AS")), 0)


def _find(words: Sequence[str], pair: tuple[str, str], start: int) -> int:
    """Finds where two words follow each other, or else gives the last position."""
    return next((n for n in range(start, len(words) - 1) if (words[n], words[n + 1]) == pair), len(words) - 1)
