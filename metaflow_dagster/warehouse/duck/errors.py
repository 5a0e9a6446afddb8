"""Turns DuckDB's errors into ours, with a remedy and without the values of keys."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb
import polars as pl

from metaflow_dagster.errors import Unavailable
from metaflow_dagster.metadata.secrets import MASK
from metaflow_dagster.warehouse.errors import CONSTRAINT_REMEDY, null_refused

_KEY_VALUE = re.compile(r'key "((?:\w+: )?).*"', re.DOTALL)  # which may be sensitive
# From the start of the message, since what follows may quote data
_OUT_OF_MEMORY = re.compile(
    r"(?:[\w ]+: )*(?:Out of Memory Error|Failed to commit: (?:failed to|could not) (?:pin|allocate))"
)
_REMEDIES = {
    "entries that depend on it": "DuckDB cannot change a table that a foreign key refers to: drop that key.",
    "an index depends on it": "Drop that index, run again, and then create it anew.",
    "PRIMARY KEY constraint specified": "DuckDB cannot widen such a column: recreate the table with the wider type.",
    "Constraint Error": CONSTRAINT_REMEDY,
    "No space left": "Free some disk space and run again.",
    "not enough space": "Free some disk space and run again.",
    "File too large": "Make room for the file to grow and run again.",
    "Permission denied": "Check that you may write to it and to its folder.",
    "Read-only file system": "Check that you may write to it and to its folder.",
}


class MemoryLimitReached(Unavailable):
    """DuckDB needed more memory than it is allowed at present."""


@contextmanager
def translate_errors(path: Path) -> Iterator[None]:
    """Raises ours in place of DuckDB's errors.

    One in the middle of a result reaches us through Polars, and Ctrl-C as a RuntimeError.
    """
    try:
        yield
    except (duckdb.Error, pl.exceptions.ComputeError, OSError, RuntimeError) as error:
        if isinstance(error, duckdb.InterruptException) or str(error) == "Query interrupted":
            raise KeyboardInterrupt from None
        if column := str(error).partition("Constraint Error: NOT NULL constraint failed: ")[2]:
            raise null_refused(column) from error
        kind = MemoryLimitReached if _OUT_OF_MEMORY.match(str(error)) else Unavailable
        raise kind(
            f"The warehouse {path} failed: {error_message(error)}"
        ) from None  # the cause may quote a sensitive key


def error_message(error: Exception) -> str:
    """Gives the message without the echo of the statement or a row's key, and with a remedy if one is known."""
    message = str(error).partition("\n\nLINE ")[0].strip()
    if message.startswith("Constraint Error"):
        message = _KEY_VALUE.sub(rf'key "\1{MASK}"', message)
    remedy = next((remedy for sign, remedy in _REMEDIES.items() if sign in message), None)
    return f"{message.rstrip('.')}. {remedy}" if remedy else message
