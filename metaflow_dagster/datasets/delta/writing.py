"""Writes a published copy as a Delta table that any reader of protocol version 1 can open.

Polars writes the Parquet files, and `deltalake` commits them. The log gets each file's row count and no column
statistics: those are values of the table, and no erasure could take them out of it.
"""

import json
import re
import time
import uuid
from collections.abc import Iterable, Mapping
from datetime import timedelta
from math import ceil
from typing import TYPE_CHECKING

import polars as pl

from metaflow_dagster.datasets.delta.folder import DeltaFolder
from metaflow_dagster.errors import Unavailable
from metaflow_dagster.frames.spool import regrouped
from metaflow_dagster.metadata.column_types import ColumnType

if TYPE_CHECKING:
    from deltalake import Schema
    from deltalake.transaction import AddAction

APPLICATION = "metaflow_dagster"  # the name under which the table keeps the number of our last commit
FILE_VALUES = 12_000_000  # rows times columns, in one file and so in memory
SMALL_FILES, _SMALL_BYTES = 100, 8 * 2**20  # this many files below this size are joined

_OUR_FILE = re.compile(r"part-mfd-[0-9a-f]{32}\.parquet")
_DATA_FILE = re.compile(r"part-[^/]*\.parquet")  # ours, and those that an OPTIMIZE has made of them
_KEEP_THE_ROWS = ("OPTIMIZE", "VACUUM START", "VACUUM END", "SET TBLPROPERTIES")
_TYPES = {"text": "string", "uuid": "string", "time": "string", "int": "integer", "bigint": "long"}


class DeltaWriter:
    """Writes one published copy. It refuses a folder that holds anything else.

    Use it within `DeltaFolder.explaining_errors`.
    """

    def __init__(self, folder: DeltaFolder, retention: timedelta) -> None:
        self._folder, self._table = folder, folder.open()
        self._hours = ceil(retention / timedelta(hours=1))
        self.retention = timedelta(hours=self._hours)  # the library counts whole hours
        if self._table is None:
            found = next((f.path for f in folder.files() if not _OUR_FILE.fullmatch(f.path.rpartition("/")[2])), None)
        else:
            found = "a Delta table" if self._table.transaction_version(APPLICATION) is None else None
        if found:
            raise Unavailable(
                f"{folder.place} holds {found}, which was not published from here. "
                f"Move that away, or give '{folder.dataset.name}' another path at {folder.dataset.place}."
            )

    @property
    def version(self) -> int:
        assert self._table
        return self._table.version()

    def is_as_left(self, version: int, commit: int) -> bool:
        """Whether the table still has the rows of that commit, which were last seen at that version."""
        if not self._table or self._table.transaction_version(APPLICATION) != commit or self.version < version:
            return False
        later = list(self._table.history(self.version - version)) if self.version > version else []
        return len(later) == self.version - version and all(each.get("operation") in _KEEP_THE_ROWS for each in later)

    def write(self, columns: Mapping[str, ColumnType], chunks: Iterable[pl.DataFrame], append: bool) -> int:
        """Adds the rows, or puts them in place of all others, in one commit. Gives that commit's number."""
        from deltalake import CommitProperties, Transaction
        from deltalake.transaction import create_table_with_add_actions

        files = [self._write_file(rows) for rows in regrouped(chunks, max(1, FILE_VALUES // len(columns)))]
        commit, schema = time.time_ns() // 1000, _schema(columns)
        # With no retries, a commit that another writer has overtaken fails, and the next one starts afresh.
        marked = CommitProperties(app_transactions=[Transaction(APPLICATION, commit)], max_commit_retries=0)
        if self._table:
            self._set_properties()
            mode = "append" if append else "overwrite"
            self._table.create_write_transaction([*files], mode, schema, commit_properties=marked)
            self._table.update_incremental()
        else:
            create_table_with_add_actions(
                self._folder.url,
                schema,
                files,
                configuration=self._properties,
                storage_options=self._folder.storage_options,
                commit_properties=marked,
            )
            self._table = self._folder.open()
        return commit

    def join_small_files(self) -> None:
        """Compacts small files, so that a table that only grows stays quick to read. Large ones are left alone."""
        assert self._table
        sizes = pl.Series(self._table.get_add_actions().column("size_bytes"))
        if (sizes < _SMALL_BYTES).sum() >= SMALL_FILES:
            self._table.optimize.compact(target_size=2 * _SMALL_BYTES)

    def vacuum(self, at_once: bool) -> None:
        """Deletes the data files that left the table before the retention, and those that a killed run left.

        The library would also delete whatever else someone has put in the folder, so it only lists them.
        """
        assert self._table
        hours = 0 if at_once else self._hours
        for name in self._table.vacuum(hours, dry_run=True, enforce_retention_duration=False, full=True):
            if _DATA_FILE.fullmatch(name):
                self._folder.store.discard(f"{self._folder.path}/{name}", name)

    @property
    def _properties(self) -> dict[str, str]:
        """The table properties that hold other tools' VACUUM and OPTIMIZE to our rules."""
        return {
            "delta.deletedFileRetentionDuration": f"interval {self._hours} hours",
            "delta.dataSkippingNumIndexedCols": "0",
        }

    def _set_properties(self) -> None:
        assert self._table
        if not self._properties.items() <= self._table.metadata().configuration.items():
            self._table.alter.set_table_properties(self._properties)

    def _write_file(self, rows: pl.DataFrame) -> "AddAction":
        from deltalake.transaction import AddAction

        name = f"part-mfd-{uuid.uuid4().hex}.parquet"
        with self._folder.store.stage(f"{self._folder.path}/{name}", name) as local:
            with local.open("wb") as file:
                pl.DataFrame([*map(_as_delta_type, rows)]).write_parquet(file, compression="snappy")
            size = local.stat().st_size
        return AddAction(name, size, {}, int(time.time() * 1000), True, json.dumps({"numRecords": rows.height}))


def _as_delta_type(values: pl.Series) -> pl.Series:
    """Writes a time of day as text, as Delta has none, and marks a timestamp as UTC, as one without needs version 3."""
    if values.dtype == pl.Time:
        return values.dt.to_string("%H:%M:%S%.6f")
    return values.dt.replace_time_zone("UTC") if values.dtype == pl.Datetime else values


def _schema(columns: Mapping[str, ColumnType]) -> "Schema":
    from deltalake import Schema

    def type_name(column: ColumnType) -> str:
        if column.kind == "decimal":
            return f"decimal({column.precision},{column.scale})"
        return _TYPES.get(column.kind, column.kind)

    fields = [{"name": name, "type": type_name(c), "nullable": True, "metadata": {}} for name, c in columns.items()]
    return Schema.from_json(json.dumps({"type": "struct", "fields": fields}))
