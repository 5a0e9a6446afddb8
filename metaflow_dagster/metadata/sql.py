"""Validates and inspects the SQL in the seeds. DuckDB and sqlglot are slow to import, so each is imported on use."""

import re
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sqlglot import exp

_QUOTED = re.compile(r"""'[^']*'|"[^"]*"|`[^`]*`|\[[^\]]*\]|--[^\n]*|/\*.*?\*/""", re.DOTALL)


def double_quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def quoted_table(table: str) -> str:
    """Writes `schema.name` as `"schema"."name"`. The schema ends at the first dot."""
    return ".".join(map(double_quoted, table.split(".", 1)))


@cache
def expression(text: str) -> str:
    """Returns `text` if DuckDB, which will compute it, parses it as one expression. Otherwise raises ValueError."""
    import duckdb

    try:
        duckdb.SQLExpression(text)
        duckdb.SQLExpression(f"({text}\n)")  # the brackets allow neither an alias nor a semicolon
    except duckdb.Error as error:
        reason = str(error).partition(": ")[2].partition("\n")[0]
        remedy = "Write one expression, with text in single quotes and odd names in double quotes."
        raise ValueError(f"{_short(text)} is not valid SQL: {reason}. {remedy}") from None
    return text


def foreign_condition(text: str) -> str:
    """Returns the `where` of a database source if its quotes and brackets are closed. Otherwise raises ValueError.

    It is in that database's own dialect, so no more can be checked.
    """
    bare = _QUOTED.sub("", text.replace("\\'", "") if text.count("'") % 2 else text)
    if bare.count("(") != bare.count(")") or set(bare) & set("'\";"):
        raise ValueError(f"'{text}' is not one SQL condition. Close its quotes and brackets, and leave out any ';'.")
    return text


@cache
def tables_read(query: str, dialect: str) -> tuple[tuple[str, str], ...]:
    """Lists the (schema, name) of each table that a query reads. The schema is empty where the query gives none."""
    from sqlglot import exp

    parsed = parse(query, dialect)
    if not isinstance(parsed, exp.Query | exp.Pivot | exp.Values):
        raise ValueError("it holds no query. Write one SELECT.")
    own = {("", cte.alias.casefold()) for cte in parsed.find_all(exp.CTE)}
    names = ((table.db, table.name) for table in parsed.find_all(exp.Table) if table.name)
    return tuple(dict.fromkeys((schema, name) for schema, name in names if (schema, name.casefold()) not in own))


def identifiers(query: str, dialect: str) -> set[str]:
    """Returns every identifier in a query, in lower case."""
    from sqlglot import exp

    return {node.name.casefold() for node in parse(query, dialect).find_all(exp.Identifier)}


def may_read(query: str, dialect: str, column: str) -> bool:
    """Whether a query names the column, or reads columns without naming them, as `*` does."""
    from sqlglot import exp

    parsed = parse(query, dialect)
    relations = {node.name.casefold() for node in parsed.find_all(exp.Table, exp.TableAlias)}

    def reads(node: exp.Expr) -> bool:
        if isinstance(node, exp.Identifier):
            return node.name.casefold() == column.casefold()
        if isinstance(node, exp.Column):  # a table's name stands for its whole row
            return node.name.casefold() in relations
        if isinstance(node, exp.Star):
            return not isinstance(node.parent, exp.Count)
        renames = isinstance(node, exp.TableAlias) and bool(node.columns)
        natural = isinstance(node, exp.Join) and bool(node.method)
        return renames or natural or isinstance(node, exp.Columns | exp.PositionalColumn | exp.Pivot)

    return any(map(reads, parsed.walk()))


def without_semicolon(query: str, dialect: str) -> str:
    """Cuts off a last semicolon and the comments after it, so that the query can be a subquery."""
    if ";" not in query:
        return query
    import sqlglot

    tokens = [token for token in sqlglot.tokenize(query, dialect) if token.token_type != sqlglot.TokenType.SEMICOLON]
    return query[: tokens[-1].end + 1]


def parse(text: str, dialect: str) -> "exp.Expr":
    """Parses exactly one SQL statement, or raises ValueError with a message for the user."""
    import sqlglot
    from sqlglot.errors import ParseError, TokenError

    try:
        parsed = [part for part in sqlglot.parse(text, read=dialect) if part and part.key != "semicolon"]
    except ParseError as error:
        first = error.errors[0] if error.errors else {}
        where = f"'{first.get('highlight', text)}'" + (f" in line {first.get('line')}" if "\n" in text else "")
        raise ValueError(f"{_short(text)} is not valid SQL near {where}. Correct it there.") from None
    except TokenError:
        raise ValueError(f"{_short(text)} is not valid SQL. Close its quotes and comments.") from None
    if len(parsed) != 1:
        raise ValueError(f"{_short(text)} holds {len(parsed)} SQL statements. Write exactly one.")
    return parsed[0]


def _short(text: str) -> str:
    line = " ".join(text.split())
    return f"'{line}'" if len(line) <= 80 else f"'{line[:77]}...'"
