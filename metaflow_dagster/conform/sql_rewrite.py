"""Analyses the seeds' SQL, and rewrites it from the source's column names to a chunk's fields."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from metaflow_dagster.conform.numbers import accounting_steps, group_marks, number_pattern
from metaflow_dagster.conform.sql_casts import NUMBER_TYPES, cast_target, fill_template, guarded
from metaflow_dagster.conform.sql_engine import Node, SqlError, parse, unparse

NOT_A_NUMBER = "not a number: "  # before a text, so that no cast can read it
_NOT_COLUMNS = ("current_date", "current_time", "current_timestamp", "localtime", "localtimestamp")
_UNWRITTEN = 2**64 - 1  # the place of a node that the parser adds
_REFUSED = {"SUBQUERY": "a subquery", "WINDOW": "a window function", "STAR": "`*`", "POSITIONAL_REFERENCE": "`#`"}
_FROM_A_COUNT = ("epoch_ms", "make_timestamp", "make_timestamp_ms", "make_timestamp_ns")
_MOVES_A_TIME = ("+", "-", "date_add", "date_trunc", "datetrunc", "time_bucket")


@dataclass(frozen=True)
class SqlInput:
    """One source column that an expression reads."""

    field: str
    number_field: str | None = None  # for text: the field that spells its numbers with a point and no grouping
    decimal: str | None = None  # for text: the dataset's decimal mark
    canonical: bool = False  # its numeric cells have a decimal point all the same


@lru_cache(maxsize=1024)
def column_names(sql: str) -> tuple[str, ...]:
    """Lists the columns that the SQL reads, in order. Raises SqlError if it is more than an expression on one row."""
    return tuple(dict.fromkeys(_column_names(parse(sql), frozenset())))


@lru_cache(maxsize=1024)
def rewrite(sql: str, inputs: tuple[SqlInput, ...]) -> str:
    """Rewrites the SQL to read a chunk's fields, with a guard on each cast. `inputs` follow `column_names`."""
    return unparse(_Rewriter(dict(zip(column_names(sql), inputs, strict=True))).visit(parse(sql)))


@lru_cache(maxsize=1024)
def lenient(sql: str) -> str:
    """Rewrites the SQL so that a cast or a `strptime` gives NULL where it would fail."""
    return unparse(_with_try_casts(parse(sql)))


def _with_try_casts(node: Any) -> Any:
    if isinstance(node, list):
        return [_with_try_casts(item) for item in node]
    if not isinstance(node, dict):
        return node
    node = {key: True if key == "try_cast" else _with_try_casts(value) for key, value in node.items()}
    if node.get("function_name") == "strptime":
        return node | {"function_name": "try_strptime", "qualified_name": {"path": ["try_strptime"]}}
    return node


def _column_name(node: Node) -> str | None:
    return ".".join(node["column_names"]) if node.get("class") == "COLUMN_REF" else None


def _column_names(node: Any, parameters: frozenset[str]) -> Iterator[str]:
    """Yields the columns below a node. The `parameters` of the lambdas around it are not columns."""
    if isinstance(node, dict):
        if node.get("class") in _REFUSED:
            raise SqlError(f"It has {_REFUSED[node['class']]}, but may only use the columns of one row, by name.")
        if node.get("function_name") == "cast_to_type":
            raise SqlError("It has cast_to_type, which may round. Use cast, and name the type.")
        if node.get("class") == "LAMBDA" and node.get("syntax_type") == "LAMBDA_KEYWORD":
            parameters |= set(_column_names(node["lhs"], frozenset()))
        if (name := _column_name(node)) and name not in parameters and name.lower() not in _NOT_COLUMNS:
            yield name
    if isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _column_names(child, parameters)


@dataclass(frozen=True)
class _Rewriter:
    """Copies a syntax tree with fields for columns, guards on casts, and text read by the dataset's `decimal`."""

    inputs: Mapping[str, SqlInput]
    without_groups: bool = False  # whether to drop the points that group thousands from each input

    def visit(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self.visit(item) for item in node]
        if not isinstance(node, dict):
            return node
        if found := self._input(node):
            field = node | {"column_names": [found.field]}
            grouped = self.without_groups and found.decimal == "," and not found.canonical
            return fill_template("replace(given, '.', '')", given=field) if grouped else field
        if cast_target(node) in NUMBER_TYPES and (number := self._number_text(node["child"])):
            return guarded(node | {"child": number})
        if cast_target(node) in NUMBER_TYPES and (number := self._computed_number(node["child"])):
            return guarded(node | {"child": number})
        if node.get("function_name") == "trunc" and node["query_location"] == _UNWRITTEN:
            return self.visit(node["arguments"][0]["expression"])  # `interval (x) day` would cut 1.5 to 1
        if node.get("function_name") == "nullif" and len(node["arguments"]) == 2:
            one, other = (argument["expression"] for argument in node["arguments"])
            return self.visit(fill_template("CASE WHEN one = other THEN NULL ELSE one END", one=one, other=other))
        if _compares_with_number(node):
            return guarded({key: self._as_number(value) for key, value in node.items()})
        return guarded({key: self.visit(value) for key, value in node.items()})

    def _input(self, node: Node) -> SqlInput | None:
        return self.inputs.get(_column_name(node) or "")

    def _number_text(self, node: Node) -> Node | None:
        """If the node is a text column, gives the field that has its numbers in plain form."""
        found = self._input(node)
        return node | {"column_names": [found.number_field]} if found and found.number_field else None

    def _as_number(self, node: Any) -> Any:
        """Casts text that is compared with a number. DuckDB would round it, and find '5.4' = 5."""
        if isinstance(node, list):
            return [self._as_number(item) for item in node]
        if isinstance(node, dict) and (number := self._number_text(node)):
            return guarded(fill_template("CAST(given AS DECIMAL(38, 18))", given=number))
        return (isinstance(node, dict) and self._computed_number(node)) or self.visit(node)

    def _computed_number(self, node: Node) -> Node | None:
        """Rewrites an expression on text columns so that a text result is read by the dataset's `decimal`.

        Under a decimal comma, a point that the SQL itself wrote is a decimal point, as in `replace(x, ',', '.')`. It is
        told from the source's points by evaluating the expression without those too.
        """
        if not (mark := next(self._decimal_marks(node), None)):
            return None
        template = _by_decimal_mark(mark)
        return fill_template(template, given=self.visit(node), ungrouped=replace(self, without_groups=True).visit(node))

    def _decimal_marks(self, node: Any) -> Iterator[str]:
        """Yields the decimal marks of the text columns in an expression, except for those that it casts to numbers."""
        if isinstance(node, dict) and (found := self._input(node)) and found.decimal:
            yield found.decimal
        if isinstance(node, list) or (isinstance(node, dict) and cast_target(node) not in NUMBER_TYPES):
            for child in node.values() if isinstance(node, dict) else node:
                yield from self._decimal_marks(child)


def _by_decimal_mark(mark: str) -> str:
    """Gives SQL for `given` in its own type, rewritten as a plain number if that type is text."""
    text = signed = "trim(CAST(given AS VARCHAR))"
    for pattern, replacement in accounting_steps(r"\{}"):
        signed = f"regexp_replace({signed}, '{pattern}', '{replacement}')"
    shape, groups = (pattern.replace("'", "''") for pattern in (number_pattern(mark), group_marks(mark)))
    own_point = f"WHEN {text} = trim(CAST(ungrouped AS VARCHAR)) AND TRY_CAST({text} AS DOUBLE) IS NOT NULL THEN {text}"
    number = f"""CASE {own_point} WHEN regexp_full_match({signed}, '{shape}')
        THEN replace(regexp_replace({signed}, '{groups}', '', 'g'), ',', '.') ELSE '{NOT_A_NUMBER}' || {text} END"""
    return f"CASE WHEN typeof(given) = 'VARCHAR' THEN cast_to_type({number}, given) ELSE given END"


def _compares_with_number(node: Node) -> bool:
    if not str(node.get("type", "")).startswith("COMPARE_"):
        return False
    operands = [*node.get("children", ()), *(value for value in node.values() if isinstance(value, dict))]
    return any(operand.get("literal", {}).get("kind") in ("INTEGER", "NUMERIC") for operand in operands)


def with_epochs_zoned(sql: str) -> str:
    """Gives a zone, UTC, to each result of the expression that a function such as `epoch_ms` makes from a count.

    DuckDB gives those no zone, and they would then be taken for local times.
    """
    tree = parse(sql)
    zoned = _with_utc_zone(tree)
    return sql if zoned == tree else unparse(zoned)


def _with_utc_zone(node: Node) -> Node:
    if node.get("class") == "CASE":
        checks = [check | {"then_expr": _with_utc_zone(check["then_expr"])} for check in node["case_checks"]]
        return node | {"case_checks": checks, "else_expr": _with_utc_zone(node["else_expr"])}
    if node.get("type") in ("OPERATOR_COALESCE", "OPERATOR_TRY"):
        return node | {"children": [_with_utc_zone(child) for child in node["children"]]}
    if node.get("function_name") in ("greatest", "least"):
        return node | {
            "arguments": [each | {"expression": _with_utc_zone(each["expression"])} for each in node["arguments"]]
        }
    return fill_template("timezone('UTC', CAST(given AS TIMESTAMP))", given=node) if _is_epoch(node) else node


def _is_epoch(node: Node) -> bool:
    """Tells whether a value, which is known to be a time, was made from a count."""
    if node.get("class") == "CAST":
        return _is_epoch(node["child"])
    if node.get("class") == "CASE":
        return any(map(_is_epoch, [*(check["then_expr"] for check in node["case_checks"]), node["else_expr"]]))
    name, arguments = node.get("function_name"), [each["expression"] for each in node.get("arguments", ())]
    if name in _MOVES_A_TIME or node.get("type") == "OPERATOR_COALESCE":
        return any(map(_is_epoch, arguments or node.get("children", ())))
    return name in _FROM_A_COUNT and len(arguments) == 1


# DuckDB's catalog says nothing of its macros, so the everyday functions are listed. Any other may change by itself.
_STABLE_FUNCTIONS = re.compile(
    r"[^a-z]*"  # an operator
    r"|upper|lower|[lr]?trim|concat(_ws)?|replace|translate|substr(ing)?|left|right|[lr]pad|len(gth)?|reverse|printf"
    r"|split_part|string_split|strip_accents|(starts|ends)_with|contains|position|strpos|instr|format|like_escape"
    r"|regexp_(replace|extract|matches|full_match)|md5|sha1|sha256|nullif|ifnull|coalesce|if|list_value"
    r"|abs|round|floor|ceil(ing)?|sign|greatest|least|(try_)?strptime|strftime|date_?(part|trunc|diff)"
    r"|make_(date|timestamp)|year|month|day|hour|minute|second"
)


@lru_cache(maxsize=1024)
def is_stable(sql: str) -> bool:
    """Tells whether the SQL gives the same value for the same row on any day, unlike `current_date` or `random()`."""
    try:
        return _is_stable(parse(sql), column_names(sql))
    except SqlError:  # it cannot be used at all, which whoever binds it reports
        return False


def _is_stable(node: Any, columns: tuple[str, ...]) -> bool:
    if isinstance(node, list):
        return all(_is_stable(child, columns) for child in node)
    if not isinstance(node, dict):
        return True
    if node.get("class") == "COLUMN_REF":
        return ".".join(node["column_names"]) in columns  # `current_date` parses as a column
    function = node.get("function_name", "").lower()
    return bool(_STABLE_FUNCTIONS.fullmatch(function)) and _is_stable(list(node.values()), columns)
