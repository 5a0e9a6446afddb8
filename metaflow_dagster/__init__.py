"""Metadata-driven loading of files and database tables into dimensions and facts."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from metaflow_dagster.home import Home
    from metaflow_dagster.orchestration import build_definitions

__all__ = ["Home", "build_definitions"]

# Imported on first use, so that `mfd --help` pays for neither Polars nor Dagster.
_PACKAGES = {"Home": "home", "build_definitions": "orchestration"}


def __getattr__(name: str) -> Any:
    if name not in _PACKAGES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_PACKAGES[name]}"), name)
