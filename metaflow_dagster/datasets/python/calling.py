"""Imports the user's Python files, and calls their functions."""

import inspect
import os
import sys
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from threading import Lock
from types import ModuleType
from typing import Any

from dotenv import dotenv_values

from metaflow_dagster.errors import Unavailable, suggestion
from metaflow_dagster.metadata.python_sources import source_file
from metaflow_dagster.metadata.specs import DatasetSpec

SINCE = "since"  # the argument that takes the watermark
_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class Functions(ExitStack):
    """The Python files of one run. Each is executed once, and closing forgets them, so the next run sees any edit."""

    def __init__(self) -> None:
        super().__init__()
        self._modules: dict[Path, ModuleType] = {}
        self._locks: dict[Path, Lock] = {}
        self._in_home, self._entering = False, Lock()

    @contextmanager
    def using(self, dataset: DatasetSpec, name: str) -> Iterator[Any]:
        """Gives the function. Tables take turns at a file, since its functions may share a session or a cursor."""
        file = source_file(dataset)
        with self._locks.setdefault(file, Lock()):
            if file not in self._modules:
                self._enter_home(Path(dataset.connection.url))
                self._modules[file] = self._import(file)
            found = vars(self._modules[file])
            if not callable(found.get(name)):
                nearest = suggestion(name, (each for each, value in found.items() if callable(value)))
                remedy = nearest or " Define it, or correct the path."
                raise Unavailable(f"{dataset.place}: {file.name} has no function '{name}'.{remedy}")
            yield found[name]

    def _enter_home(self, home: Path) -> None:
        """Sets up the home's environment variables and dlt settings, once, until the run ends."""
        with self._entering:
            if not self._in_home:
                self._set_variables(home)
                if "dlt" in sys.modules:  # it has read its settings already, perhaps another home's
                    from dlt.common.runtime.run_context import RunContext, switched_run_context

                    self.enter_context(switched_run_context(RunContext(str(home))))
                self._in_home = True

    def _set_variables(self, home: Path) -> None:
        """Puts the home's `.env` in the environment, as Dagster does, and tells dlt where its `.dlt` folder is."""
        for_dlt = {"DLT_PROJECT_DIR": str(home), "RUNTIME__DLTHUB_TELEMETRY": "false"}
        for name, value in {**for_dlt, **dotenv_values(home / ".env", encoding="utf-8-sig")}.items():
            if value is not None and name not in os.environ:
                os.environ[name] = value
                self.callback(os.environ.pop, name, None)

    def _import(self, file: Path) -> ModuleType:
        """Executes a file as a new module. Python's own cache would miss an edit that keeps the size and the second.

        The module's name ends in the file's own, by which dlt finds its settings. Its folder comes last in the search
        path, so that a file in the home hides no library.
        """
        module = ModuleType(f"mfd_{uuid.uuid4().hex}.{file.stem}")
        module.__file__, module.__package__ = str(file), ""
        sys.path.append(str(file.parent))
        self.callback(sys.path.remove, str(file.parent))
        self.callback(_forget_modules, file.parent, set(sys.modules))
        sys.modules[module.__name__] = module
        self.callback(sys.modules.pop, module.__name__, None)
        exec(compile(file.read_bytes(), file, "exec"), vars(module))
        return module


def _forget_modules(folder: Path, earlier: set[str]) -> None:
    """Drops the modules that were imported from beside the file. Another home may have its own of the same names."""
    for name in set(sys.modules) - earlier:
        top, file = name.partition(".")[0], getattr(sys.modules.get(name), "__file__", None)
        is_local = Path(file).is_relative_to(folder / top) or Path(file) == folder / f"{top}.py" if file else False
        if is_local and top not in earlier:
            sys.modules.pop(name, None)


def accepted_arguments(function: Callable[..., object], offered: Mapping[str, Any]) -> dict[str, Any]:
    """Picks those of the offered arguments that the function takes."""
    if _is_bound(function):
        return {}
    arguments = inspect.signature(function).parameters.values()
    if any(argument.kind == argument.VAR_KEYWORD for argument in arguments):
        return dict(offered)
    return {each.name: offered[each.name] for each in arguments if each.kind in _NAMED and each.name in offered}


def call(function: Callable[..., object], parameters: Mapping[str, str], since: object, place: str) -> object:
    """Calls the function with the parameters that it takes. With no watermark yet, `since` keeps its own default."""
    if _is_bound(function):
        return function
    arguments = accepted_arguments(function, {**parameters, **({} if since is None else {SINCE: since})})
    for name, argument in inspect.signature(function).parameters.items():
        if argument.kind in _NAMED and argument.default is argument.empty and name not in arguments:
            if name != SINCE:
                raise Unavailable(
                    f"{place} needs a value for '{name}'. Give it one in `parameters` of tables.csv, "
                    f"with --param {name}=VALUE, or as a default in the function."
                )
            arguments[SINCE] = None
    return function(**arguments)


def _is_bound(function: object) -> bool:
    """Whether it is a dlt resource or source that has had its arguments, and is only to be read."""
    return _is_dlt(function, "DltSource") or (_is_dlt(function, "DltResource") and function.args_bound)  # type: ignore[attr-defined]


def _is_dlt(value: object, kind: str) -> bool:
    """Tells whether a value is of dlt's class of this name, without importing dlt."""
    return any(base.__name__ == kind and base.__module__.startswith("dlt.") for base in type(value).__mro__)


def dlt_primary_key(result: Any, place: str) -> tuple[str, ...]:
    """Gives the primary key that a dlt resource declares. Refuses a result that holds the rows of several tables."""
    if _is_dlt(result, "DltSource"):
        names = list(result.selected_resources)
        if len(names) != 1:
            raise Unavailable(
                f"{place} gives a dlt source with {len(names)} resources ({', '.join(names)}), and a table takes one. "
                "Return source.with_resources(NAME)."
            )
        result = result.selected_resources[names[0]]
    if not _is_dlt(result, "DltResource"):
        return ()
    if result.has_dynamic_table_name:
        raise Unavailable(
            f"{place} gives a dlt resource that sends its rows to several tables. Give it one table_name, and "
            "choose each table's rows with `where`."
        )
    columns = {} if result.has_other_dynamic_hints else result.compute_table_schema().get("columns", {})
    return tuple(name for name, column in columns.items() if column.get("primary_key"))
