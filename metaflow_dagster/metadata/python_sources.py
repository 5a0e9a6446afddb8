"""Inspects a Python source, such as `api.py:customers`, without running the user's code."""

import ast
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from metaflow_dagster.errors import suggestion
from metaflow_dagster.metadata.placeholders import fill_known
from metaflow_dagster.metadata.specs import DatasetSpec


def source_file(dataset: DatasetSpec) -> Path:
    return Path(dataset.connection.url, dataset.path.rpartition(":")[0].replace("\\", "/"))


def function_name(dataset: DatasetSpec, parameters: Mapping[str, str]) -> str:
    return fill_known(dataset.path.rpartition(":")[2].strip(), parameters)


def may_take_argument(dataset: DatasetSpec, parameter: str) -> bool:
    """Whether the function may have an argument of this name. False only for a plain `def` that lacks it."""
    try:
        statements = _statements(dataset)
    except (OSError, SyntaxError, ValueError):  # the table's load reports it
        return True
    name = function_name(dataset, {})
    found = [each.args for each in statements if isinstance(each, ast.FunctionDef) and each.name == name]
    return not found or any(
        args.kwarg or parameter in (arg.arg for arg in (*args.args, *args.kwonlyargs)) for args in found
    )


def code_warnings(datasets: Iterable[DatasetSpec]) -> list[str]:
    """Finds syntax errors, and functions that their file never names. These fail only the datasets' own tables."""
    return list(dict.fromkeys(text for each in datasets if each.kind == "python" for text in _warnings(each)))


def _warnings(dataset: DatasetSpec) -> Iterator[str]:
    file, name = dataset.path.rpartition(":")[0], function_name(dataset, {})
    try:
        statements = _statements(dataset)
    except (OSError, SyntaxError, ValueError) as error:
        line = f":{error.lineno}" if isinstance(error, SyntaxError) and error.lineno else ""
        yield f"{file}{line}: this cannot be read as Python: {getattr(error, 'msg', error)}. Mend it."
        return
    nodes = [node for statement in statements for node in ast.walk(statement)]
    names = {getattr(node, field, None) for node in nodes for field in ("name", "asname", "id")}
    if name.isidentifier() and not names & {name, "*"}:
        nearest = suggestion(name, (each.name for each in statements if isinstance(each, ast.FunctionDef)))
        yield f"{dataset.place}: {file} has no function '{name}'.{nearest or ' Define it, or correct the path.'}"


def _statements(dataset: DatasetSpec) -> list[ast.stmt]:
    """Parses the dataset's file, and returns its top-level statements."""
    return ast.parse(source_file(dataset).read_bytes()).body
