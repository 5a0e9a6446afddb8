"""dlt on Arrow tables, which skips its row-by-row normalizer. A first load appends, which skips its staging."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import dlt
import pyarrow as pa
import pyarrow.csv
from task import COLUMNS, LOAD, SOURCE, STEP, TABLES, TO_DELTA, WAREHOUSE, files, pattern, read_files

_TYPES = {
    "text": pa.string(),
    "decimal(12,2)": pa.decimal128(12, 2),
    "date": pa.date32(),
    "int": pa.int32(),
    "boolean": pa.bool_(),
}


def rows(table: str) -> Iterator[pa.Table]:
    options = pyarrow.csv.ConvertOptions(column_types={name: _TYPES[kind] for name, kind in COLUMNS.items()})
    yield pa.concat_tables(
        pyarrow.csv.read_csv(file, convert_options=options) for file in files(table)
    ).combine_chunks()


def hashed_rows(table: str) -> Iterator[pa.Table]:
    """Its type 2 merge wants a hash of each Arrow row. DuckDB gives one faster than dlt's helper on pandas."""
    import duckdb

    query = f"select *, hash({', '.join(COLUMNS)})::text as row_hash from {read_files(pattern(table))}"
    yield duckdb.sql(query).to_arrow_table()


def resource(table: str) -> Any:
    if LOAD == "arrow":
        from arrow_source import batches

        return dlt.resource(batches(SOURCE, table), name=table, write_disposition="append")
    if LOAD == "type2":
        history = {"disposition": "merge", "strategy": "scd2", "row_version_column_name": "row_hash"}
        return dlt.resource(hashed_rows(table), name=table, write_disposition=history)
    if TO_DELTA:  # upsert is its one merge for a Delta table
        how = "append" if STEP == 0 or LOAD == "append" else {"disposition": "merge", "strategy": "upsert"}
        key = None if LOAD == "append" else "code"
        return dlt.resource(rows(table), name=table, write_disposition=how, primary_key=key, table_format="delta")
    if STEP == 0:
        index = {"code": {"unique": True}} if WAREHOUSE and LOAD == "delta" else {}
        return dlt.resource(rows(table), name=table, write_disposition="append", columns=index)
    merge = {"disposition": "merge", "strategy": "delete-insert", "deduplicated": True}
    return dlt.resource(rows(table), name=table, write_disposition=merge, primary_key="code")


def source() -> Any:
    if not SOURCE.startswith("postgresql"):
        return [resource(table) for table in TABLES]
    from dlt.sources.sql_database import sql_database

    url = SOURCE.replace("postgresql:", "postgresql+psycopg2:", 1)
    backend = "connectorx" if len(TABLES) == 1 else "pyarrow"  # the faster for one large table, and for many small
    return sql_database(url, table_names=TABLES, backend=backend)


if WAREHOUSE and not urlsplit(WAREHOUSE).password:
    # dlt wants a password even where the server does not.
    os.environ["DESTINATION__POSTGRES__CREDENTIALS__PASSWORD"] = os.environ.get("PGPASSWORD", "unused")
os.environ |= {
    "DATA_WRITER__COMPRESSION": "none",
    "RESTORE_FROM_DESTINATION": "false",
    "EXTRACT__NEXT_ITEM_MODE": "fifo",
}
destination = (
    dlt.destinations.postgres(WAREHOUSE)
    if WAREHOUSE
    else dlt.destinations.duckdb(str(Path("warehouse.duckdb").resolve()))
)
if TO_DELTA:
    destination = dlt.destinations.filesystem(Path("lake").resolve().as_uri())
pipeline = dlt.pipeline("bench", pipelines_dir="pipelines", destination=destination, dataset_name="dw")
pipeline.run(source(), loader_file_format="parquet")
