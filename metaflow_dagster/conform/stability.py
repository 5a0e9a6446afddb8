"""Tells whether some SQL of the seeds gives the same value for the same row, today and on any other day."""

import re
from functools import lru_cache
from typing import Any

from metaflow_dagster.conform.sql_engine import SqlFault, parse
from metaflow_dagster.conform.sql_rewrite import column_names

# DuckDB's catalog says nothing of its macros, so the everyday functions are listed. Any other may change by itself.
_STABLE = re.compile(
    r"[^a-z]*"  # an operator
    r"|upper|lower|[lr]?trim|concat(_ws)?|replace|translate|substr(ing)?|left|right|[lr]pad|len(gth)?|reverse|printf"
    r"|split_part|string_split|strip_accents|(starts|ends)_with|contains|position|strpos|instr|format|like_escape"
    r"|regexp_(replace|extract|matches|full_match)|md5|sha1|sha256|nullif|ifnull|coalesce|if|list_value"
    r"|abs|round|floor|ceil(ing)?|sign|greatest|least|(try_)?strptime|strftime|date_?(part|trunc|diff)"
    r"|make_(date|timestamp)|year|month|day|hour|minute|second"
)


@lru_cache(maxsize=1024)
def is_stable(sql: str) -> bool:
    try:
        return _is_stable(parse(sql), column_names(sql))
    except SqlFault:  # it cannot be used at all, which whoever binds it reports
        return False


def _is_stable(node: Any, columns: tuple[str, ...]) -> bool:
    if isinstance(node, list):
        return all(_is_stable(child, columns) for child in node)
    if not isinstance(node, dict):
        return True
    if node.get("class") == "COLUMN_REF":
        return ".".join(node["column_names"]) in columns  # `current_date` parses as a column
    function = node.get("function_name", "").lower()
    return bool(_STABLE.fullmatch(function)) and _is_stable(list(node.values()), columns)
