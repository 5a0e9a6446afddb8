"""The ledger's tables, its format version, and records as rows."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import MISSING, asdict, fields
from datetime import datetime
from operator import itemgetter
from typing import Any

import polars as pl

from metaflow_dagster.errors import Refused
from metaflow_dagster.frames.dtypes import dtype_of
from metaflow_dagster.ledger.records import INHERITED, Counts, HoldRecord, Load
from metaflow_dagster.metadata.column_types import BIGINT, BINARY, DOUBLE, TEXT, TIMESTAMP
from metaflow_dagster.warehouse.base import BOOKKEEPING_SCHEMA, Columns, Condition, Warehouse
from metaflow_dagster.warehouse.schema_changes import AddColumn, CreateIndex, CreateTable, RenameTable, SetPrimaryKey

VERSION = 2

FORMAT, LOADS, HOLDS, REJECTS, BLOBS, RENAMES = (
    f"{BOOKKEEPING_SCHEMA}.{name}" for name in ("format", "loads", "holds", "rejects", "blobs", "renames")
)
COMMITS, UNDO_DATA = f"{BOOKKEEPING_SCHEMA}.commits", f"{BOOKKEEPING_SCHEMA}.undo_data"
# Blobs of these kinds have a table to themselves. They expire in the order in which they were written, so DuckDB
# frees their space at once. Among blobs that are kept for good, it would stay taken until a vacuum.
UNDO_KINDS = ("rows", "entries")
_BLOB_COLUMNS: Columns = {"table_name": TEXT, "load_id": BIGINT, "kind": TEXT, "part": BIGINT, "parquet": BINARY}
_BY_LOAD = ("table_name", "load_id")
_COUNTS = [count.name for count in fields(Counts)]
COLUMNS: dict[str, Columns] = {
    LOADS: {
        "load_id": BIGINT,
        "table_name": TEXT,
        "delivery": TEXT,
        "outcome": TEXT,
        "effective_at": TIMESTAMP,
        "loaded_at": TIMESTAMP,
        **{f"rows_{name}": BIGINT for name in _COUNTS},
        "detail": TEXT,
        "revision": BIGINT,  # rises whenever the row is written, which tells other processes to read it again
    },
    HOLDS: {
        "table_name": TEXT,
        "delivery": TEXT,
        "reason": TEXT,
        "since": TIMESTAMP,
        "tried_at": TIMESTAMP,
        "detail": TEXT,
    },
    REJECTS: {"table_name": TEXT, "load_id": BIGINT, "place": TEXT, "column_name": TEXT, "reason": TEXT, "raw": TEXT},
    BLOBS: _BLOB_COLUMNS,
    UNDO_DATA: _BLOB_COLUMNS,
    RENAMES: {"table_name": TEXT, "path": TEXT, "hidden": TEXT},
    COMMITS: {"table_name": TEXT, "writes": BIGINT},  # how often each table's records were written, on a server
    FORMAT: {"version": BIGINT},
}
INDEXES: tuple[CreateIndex | SetPrimaryKey, ...] = (
    *(CreateIndex(table, _BY_LOAD) for table in (LOADS, BLOBS, UNDO_DATA, REJECTS)),
    CreateIndex(LOADS, ("table_name", "revision")),
    SetPrimaryKey(COMMITS, ("table_name",)),
)


# More columns of LOADS, for users alone. They are never read back, so that format 1 can be read without them.
RUN_COLUMNS: Columns = {"seconds": DOUBLE, "run_id": TEXT}


def version(warehouse: Warehouse) -> int:
    """Gives the format of the warehouse's ledger, or 0 if it has none. One that a later release wrote is refused."""
    if warehouse.describe(FORMAT) is None:
        return 0
    found = warehouse.maximum(FORMAT, "version")
    if not isinstance(found, int) or found > VERSION:
        raise Refused(
            f"The warehouse's ledger has format {found}, and this release reads format {VERSION}. "
            "Upgrade metaflow_dagster; nothing was changed."
        )
    return found


def create(warehouse: Warehouse) -> None:
    """Creates the ledger's tables in a warehouse that has none."""
    for table, columns in COLUMNS.items():
        warehouse.alter(CreateTable(table, {**columns, **RUN_COLUMNS} if table == LOADS else columns))
    for index in INDEXES:
        warehouse.alter(index)
    warehouse.insert(FORMAT, frame(FORMAT, [(VERSION,)]))


def add_format_2_tables(warehouse: Warehouse) -> None:
    """Adds to a ledger of format 1 the tables and columns that format 2 has.

    It also declares that the tables of format 1, journals included, have no key, so that a server can replicate them.
    """
    for table in warehouse.tables():
        if table.startswith(f"{BOOKKEEPING_SCHEMA}."):
            warehouse.alter(SetPrimaryKey(table, ()))
    present = {column.name for column in warehouse.describe(LOADS) or ()}
    for name in (name for name in RUN_COLUMNS if name not in present):
        warehouse.alter(AddColumn(LOADS, name, RUN_COLUMNS[name]))
    if warehouse.describe(COMMITS) is None:
        warehouse.alter(CreateTable(COMMITS, COLUMNS[COMMITS]))
    warehouse.alter(SetPrimaryKey(COMMITS, ("table_name",)))
    if warehouse.describe(UNDO_DATA) is None:
        _split_blobs(warehouse)


def _split_blobs(warehouse: Warehouse) -> None:
    """Splits format 1's one table of blobs in two. The undo data keeps the old table, since it is far the larger."""
    warehouse.alter(RenameTable(BLOBS, UNDO_DATA))
    warehouse.alter(CreateTable(BLOBS, _BLOB_COLUMNS))
    warehouse.alter(CreateIndex(BLOBS, _BY_LOAD))
    others = [Condition("kind", "!=", kind) for kind in UNDO_KINDS]
    warehouse.insert(BLOBS, warehouse.read(UNDO_DATA, _BLOB_COLUMNS, others))
    warehouse.delete(UNDO_DATA, others)


def blob_table(kind: str) -> str:
    """Names the table that keeps the blobs of a kind."""
    return UNDO_DATA if kind in UNDO_KINDS else BLOBS


def frame(table: str, rows: Sequence[Sequence[object]], more: Columns | None = None) -> pl.DataFrame:
    """Builds a frame for a table of the ledger. It goes by column, since Polars imports pydantic to look at rows."""
    columns = enumerate({**COLUMNS[table], **(more or {})}.items())
    return pl.DataFrame([pl.Series(name, [row[n] for row in rows], dtype_of(kind)) for n, (name, kind) in columns])


def _defaults(record: type, after: int) -> dict[str, object]:
    return {
        item.name: item.default if item.default_factory is MISSING else item.default_factory()
        for item in fields(record)[after:]
    }


_LOAD_DETAILS, _HOLD_DETAILS = _defaults(Load, after=7), _defaults(HoldRecord, after=5)


def _detail(record: object, defaults: dict[str, object], inherited: Sequence[str] = ()) -> str:
    """Writes as JSON the record's fields that have no column, less those that are inherited or at their default."""
    values = {name: getattr(record, name) for name in defaults if name not in inherited}
    return json.dumps({name: value for name, value in values.items() if value != defaults[name]}, separators=(",", ":"))


def load_row(load: Load, previous: Load | None, revision: int) -> tuple[object, ...]:
    """Gives a record as a row of LOADS. What it inherits unchanged from the `previous` record is left out."""
    same = [name for name in INHERITED if previous and getattr(previous, name) == getattr(load, name)]
    head = (load.id, load.table.casefold(), load.delivery, load.outcome, load.at, load.loaded_at)
    return (*head, *asdict(load.counts).values(), _detail(load, _LOAD_DETAILS, same), revision)


def loads_of(rows: pl.DataFrame) -> Iterator[Load]:
    """Gives the records, oldest first. Most tables have so few that any call of Polars would cost more."""
    listed = sorted(rows.rows(), key=itemgetter(0))
    details: list[dict[str, Any]] = json.loads(f"[{','.join(row[-2] for row in listed)}]")
    for row, detail in zip(listed, details, strict=True):
        yield Load(*row[:6], Counts(*row[6:-2]), **detail)  # type: ignore[call-arg]


def hold_row(hold: HoldRecord) -> tuple[str, str, str, datetime, datetime, str]:
    reason = hold.reason.replace("\0", "\\0")
    return hold.table.casefold(), hold.delivery, reason, hold.since, hold.tried_at, _detail(hold, _HOLD_DETAILS)


def holds_of(rows: pl.DataFrame) -> Iterator[HoldRecord]:
    return (HoldRecord(*row[:5], **json.loads(row[5])) for row in rows.iter_rows())
