"""Builds scratch homes, and drives them through the Python API."""

import csv
import io
import textwrap
import uuid
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import duckdb

from metaflow_dagster import Home
from metaflow_dagster.loading.merge_writer import _DeliveryMerge
from tests.servers import server
from tests.sql_server import run_tsql, scratch_sql_server

DATED = "in/{date}.csv"


def dimension(table="dw.part", key="code", **attributes):
    """Rows of columns.csv: a surrogate key `sk`, a text business key, and attributes that default to text."""
    rows = [{"column": "sk", "type": "bigint", "key": "surrogate"}]
    rows += [{"column": part, "type": "text", "key": "business"} for part in key.split()]
    rows += [{"column": name, "type": "text", **cells} for name, cells in attributes.items()]
    return [{"table": table, **row} for row in rows]


def reference(parent, source, **cells):
    return {"type": "bigint", "references": parent, "source": source, **cells}


@contextmanager
def in_pieces():
    """Files are read two lines or so at a time, merged five rows at a time, and their undo data is split."""
    with (
        patch("metaflow_dagster.datasets.formats.content.BLOCK_BYTES", 16),
        patch("metaflow_dagster.datasets.formats.csv.reader.SMALL_BYTES", 0),
        patch("metaflow_dagster.datasets.files.chunk_rows", lambda columns: 1),
        patch("metaflow_dagster.tables.merging.BUCKET_VALUES", 12 * 5),
        patch("metaflow_dagster.frames.prefetch._SMALL_BYTES", 0),
        patch("metaflow_dagster.ledger.blobs._PIECE_BYTES", 500),
    ):
        yield


@contextmanager
def counting_unchanged(counts):
    """Adds the rows that the filter drops to a Counter, by the stage at which they were fingerprinted."""
    run = _DeliveryMerge.run

    def counted(merge):
        scope, unchanged = run(merge), merge._unchanged
        if unchanged.count:
            counts[unchanged._fingerprinter.stage] += unchanged.count
        return scope

    with patch.object(_DeliveryMerge, "run", counted):
        yield counts


@contextmanager
def scratch_postgres():
    """The URL of a new, empty database."""
    address = server("postgres")
    import psycopg

    name = f"mfd_{uuid.uuid4().hex}"
    with psycopg.connect(address.replace("+psycopg", ""), autocommit=True) as admin:
        admin.execute(f"create database {name}")
        try:
            yield f"{address.rpartition('/')[0]}/{name}"
        finally:
            admin.execute(f"drop database {name} with (force)")


WAREHOUSES = {"duckdb": nullcontext, "postgres": scratch_postgres, "mssql": scratch_sql_server}  # each gives a URL


class ScratchHome(Home):
    def __init__(self, path, postgres=None):
        super().__init__(path)
        self.postgres = postgres
        self.settings()

    def settings(self, text=""):
        warehouse = f'warehouse = "{self.postgres}"\n' if self.postgres else ""
        self.put("metadata_seeds/settings.toml", warehouse + textwrap.dedent(text))

    def put(self, name, content):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())

    def seeds(self, **files):
        for name, rows in files.items():
            text = io.StringIO()
            writer = csv.DictWriter(text, list(dict.fromkeys(cell for row in rows for cell in row)))
            writer.writeheader()
            writer.writerows(rows)
            self.put(f"metadata_seeds/{name}.csv", text.getvalue())

    def one_table(self, columns, path="in/*.csv", dataset=None, **table):
        self.seeds(
            datasets=[{"dataset": "feed", "path": path, **(dataset or {})}],
            tables=[{"table": "dw.part", "source": "feed", **table}],
            columns=columns,
        )

    def deliver(self, name, lines):
        """Writes a file whose lines are separated by spaces."""
        self.put(name, "".join(f"{line}\n" for line in lines.split(" ")))

    def load(self, name=None, lines=None):
        """Runs, after delivering a file, and expects nothing to be held. Gives the loads."""
        if name:
            self.deliver(name, lines)
        result = self.run()
        assert result.ok, [table for table in result.tables if not table.ok]
        return [load for table in result.tables for load in table.loads]

    def held(self, name=None, lines=None):
        """Runs, after delivering a file, and gives the reason for the one hold that is expected."""
        if name:
            self.deliver(name, lines)
        (hold,) = [table.hold for table in self.run().tables if table.hold]
        return hold.reason

    def execute(self, sql):
        """Changes the warehouse behind the product's back."""
        if self.postgres and self.postgres.startswith("mssql"):
            run_tsql(self.postgres, *sql.split(";"))
        elif self.postgres:
            import psycopg

            with psycopg.connect(self.postgres.replace("+psycopg", ""), autocommit=True) as connection:
                connection.execute(sql)
        else:
            with duckdb.connect(self.path / "warehouse.duckdb") as connection:
                connection.execute(sql)

    def rows(self, columns, table="dw.part", where="1 = 1"):
        """Sorted, with NULL first."""
        rows = self.query(f"select {columns} from {table} where {where}").rows()
        return sorted(rows, key=lambda row: [(value is not None, value) for value in row])

    def versions(self, columns, table="dw.part"):
        """With each version's first and last day of the month."""
        rows = self.rows(f"{columns}, _valid_from, _valid_to", table)
        return [(*row[:-2], *(time and time.day for time in row[-2:])) for row in rows]
