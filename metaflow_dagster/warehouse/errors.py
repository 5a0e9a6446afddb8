"""Errors that every back end raises in the same words."""

from metaflow_dagster.errors import Held, Unavailable

CONSTRAINT_REMEDY = "Correct the source's rows or their mapping in columns.csv, or drop that constraint."


class FailedOnValue(Unavailable):
    """A user's query met a value that it cannot compute with. `fault` is the engine's message, and shows it."""

    def __init__(self, fault: str) -> None:
        super().__init__(f"The query fails on a value: {fault}")
        self.fault = fault


class DuplicateKey(Unavailable):
    """A server refused a row because another has its primary or unique key."""


def null_refused(column: str) -> Unavailable:
    """Makes the error for a NULL in a NOT NULL column. `column` is `schema.table.column`."""
    return Unavailable(
        f"The warehouse's column {column} is NOT NULL, and this load would store NULL there. If nothing maps it, map "
        "it in columns.csv or give it a default. If its source is empty in some rows, fill them, or use an expression "
        "with coalesce. Or drop the NOT NULL, which inferred members and open versions need too."
    )


def no_such_table(table: str) -> Unavailable:
    return Unavailable(f"The warehouse has no table {table}.")


def name_taken(table: str) -> Unavailable:
    return Unavailable(f"The warehouse has something else named {table}. Rename one of the two.")


def not_a_table(table: str) -> Unavailable:
    return Unavailable(
        f"The warehouse has a view or another object named {table}, and only a table can be loaded. "
        "Drop or rename it there, or give the table another name in tables.csv."
    )


def not_a_view(view: str, table: str) -> Held:
    return Held(
        f"The warehouse has a table named {view}, which is the name for the view of {table}'s current rows. "
        f"Drop or rename it there, or give {table} another name in tables.csv."
    )
