"""Turns the seeds' SQL, which names source columns, into SQL on a chunk's fields."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from metaflow_dagster.conform.numbers import accounting_steps, declared_shape, group_marks
from metaflow_dagster.conform.sql_engine import Node, SqlFault, parse, unparse
from metaflow_dagster.conform.sql_guards import NUMBERS, cast_target, filled, guarded

NOT_A_NUMBER = "not a number: "  # before a text, so that no cast can read it
_NOT_COLUMNS = ("current_date", "current_time", "current_timestamp", "localtime", "localtimestamp")
_UNWRITTEN = 2**64 - 1  # the place of a node that the parser adds
_REFUSED = {"SUBQUERY": "a subquery", "WINDOW": "a window function", "STAR": "`*`", "POSITIONAL_REFERENCE": "`#`"}


@dataclass(frozen=True)
class Input:
    """A source column as SQL sees it."""

    field: str
    number_field: str | None = None  # for text: the field that spells its numbers with a point and no grouping
    decimal: str | None = None  # for text: the dataset's decimal mark
    canonical: bool = False  # its numeric cells have a decimal point all the same


@lru_cache(maxsize=1024)
def column_names(sql: str) -> tuple[str, ...]:
    """Raises SqlFault."""
    return tuple(dict.fromkeys(_names(parse(sql), frozenset())))


@lru_cache(maxsize=1024)
def rewrite(sql: str, inputs: tuple[Input, ...]) -> str:
    """`inputs` are in the order of `column_names`."""
    return unparse(_Rewriter(dict(zip(column_names(sql), inputs, strict=True))).visit(parse(sql)))


@lru_cache(maxsize=1024)
def lenient(sql: str) -> str:
    """The same SQL, but that a cast or a `strptime` gives NULL where it would fail."""
    return unparse(_tried(parse(sql)))


def _tried(node: Any) -> Any:
    if isinstance(node, list):
        return [_tried(item) for item in node]
    if not isinstance(node, dict):
        return node
    node = {key: True if key == "try_cast" else _tried(value) for key, value in node.items()}
    if node.get("function_name") == "strptime":
        return node | {"function_name": "try_strptime", "qualified_name": {"path": ["try_strptime"]}}
    return node


def _name(node: Node) -> str | None:
    return ".".join(node["column_names"]) if node.get("class") == "COLUMN_REF" else None


def _names(node: Any, parameters: frozenset[str]) -> Iterator[str]:
    if isinstance(node, dict):
        if node.get("class") in _REFUSED:
            raise SqlFault(f"It has {_REFUSED[node['class']]}, but may only use the columns of one row, by name.")
        if node.get("function_name") == "cast_to_type":
            raise SqlFault("It has cast_to_type, which may round. Use cast, and name the type.")
        if node.get("class") == "LAMBDA" and node.get("syntax_type") == "LAMBDA_KEYWORD":
            parameters |= set(_names(node["lhs"], frozenset()))
        if (name := _name(node)) and name not in parameters and name.lower() not in _NOT_COLUMNS:
            yield name
    if isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _names(child, parameters)


@dataclass(frozen=True)
class _Rewriter:
    inputs: Mapping[str, Input]
    without_groups: bool = False  # whether to drop the points that group thousands from each input

    def visit(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self.visit(item) for item in node]
        if not isinstance(node, dict):
            return node
        if found := self._input(node):
            field = node | {"column_names": [found.field]}
            grouped = self.without_groups and found.decimal == "," and not found.canonical
            return filled("replace(given, '.', '')", given=field) if grouped else field
        if cast_target(node) in NUMBERS and (number := self._number_text(node["child"])):
            return guarded(node | {"child": number})
        if cast_target(node) in NUMBERS and (number := self._computed_number(node["child"])):
            return guarded(node | {"child": number})
        if node.get("function_name") == "trunc" and node["query_location"] == _UNWRITTEN:
            return self.visit(node["arguments"][0]["expression"])  # `interval (x) day` would cut 1.5 to 1
        if node.get("function_name") == "nullif" and len(node["arguments"]) == 2:
            one, other = (argument["expression"] for argument in node["arguments"])
            return self.visit(filled("CASE WHEN one = other THEN NULL ELSE one END", one=one, other=other))
        if _compares_with_number(node):
            return guarded({key: self._as_number(value) for key, value in node.items()})
        return guarded({key: self.visit(value) for key, value in node.items()})

    def _input(self, node: Node) -> Input | None:
        return self.inputs.get(_name(node) or "")

    def _number_text(self, node: Node) -> Node | None:
        found = self._input(node)
        return node | {"column_names": [found.number_field]} if found and found.number_field else None

    def _as_number(self, node: Any) -> Any:
        """Left to itself, DuckDB would round the text to the number's type, and find '5.4' = 5."""
        if isinstance(node, list):
            return [self._as_number(item) for item in node]
        if isinstance(node, dict) and (number := self._number_text(node)):
            return guarded(filled("CAST(given AS DECIMAL(38, 18))", given=number))
        return (isinstance(node, dict) and self._computed_number(node)) or self.visit(node)

    def _computed_number(self, node: Node) -> Node | None:
        """An expression on text columns, with its value spelt by the dataset's `decimal` if that value is text.

        Under a decimal comma, a point that the SQL itself wrote is a decimal point, as in `replace(x, ',', '.')`. It is
        told from the source's points by evaluating the expression without those too.
        """
        if not (mark := next(self._decimal_marks(node), None)):
            return None
        template = _by_decimal_mark(mark)
        return filled(template, given=self.visit(node), ungrouped=replace(self, without_groups=True).visit(node))

    def _decimal_marks(self, node: Any) -> Iterator[str]:
        """Those of the text columns in an expression, leaving out the ones that it has cast to numbers."""
        if isinstance(node, dict) and (found := self._input(node)) and found.decimal:
            yield found.decimal
        if isinstance(node, list) or (isinstance(node, dict) and cast_target(node) not in NUMBERS):
            for child in node.values() if isinstance(node, dict) else node:
                yield from self._decimal_marks(child)


def _by_decimal_mark(mark: str) -> str:
    """SQL for `given` in its own type, respelt as a plain number if that type is text."""
    text = signed = "trim(CAST(given AS VARCHAR))"
    for pattern, replacement in accounting_steps(r"\{}"):
        signed = f"regexp_replace({signed}, '{pattern}', '{replacement}')"
    shape, groups = (pattern.replace("'", "''") for pattern in (declared_shape(mark), group_marks(mark)))
    own_point = f"WHEN {text} = trim(CAST(ungrouped AS VARCHAR)) AND TRY_CAST({text} AS DOUBLE) IS NOT NULL THEN {text}"
    number = f"""CASE {own_point} WHEN regexp_full_match({signed}, '{shape}')
        THEN replace(regexp_replace({signed}, '{groups}', '', 'g'), ',', '.') ELSE '{NOT_A_NUMBER}' || {text} END"""
    return f"CASE WHEN typeof(given) = 'VARCHAR' THEN cast_to_type({number}, given) ELSE given END"


def _compares_with_number(node: Node) -> bool:
    if not str(node.get("type", "")).startswith("COMPARE_"):
        return False
    operands = [*node.get("children", ()), *(value for value in node.values() if isinstance(value, dict))]
    return any(operand.get("literal", {}).get("kind") in ("INTEGER", "NUMERIC") for operand in operands)
