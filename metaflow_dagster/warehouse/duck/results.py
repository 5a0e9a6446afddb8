"""Results as chunks."""

from collections.abc import Sequence

import duckdb
import polars as pl
from polars._plr import PyArrowCStreamReader

from metaflow_dagster.warehouse.duck.inputs import Inputs
from metaflow_dagster.warehouse.duck.session import Session
from metaflow_dagster.warehouse.names import renamed
from metaflow_dagster.warehouse.streams import Chunks, chunk_rows


def streamed(session: Session, sql: str, inputs: Inputs, names: Sequence[str]) -> Chunks:
    with session.running(inputs):
        yield from in_chunks(session.cursor.sql(sql, params=inputs.values), names)


def in_chunks(relation: duckdb.DuckDBPyRelation, names: Sequence[str]) -> Chunks:
    """Polars' public batch reader reads ahead on a thread, which keeps the cursor busy if the caller gives up."""
    reader, limit = PyArrowCStreamReader(relation), chunk_rows(len(names))
    try:
        chunk = pl.DataFrame(schema=reader.schema)
        while (batch := reader.next_batch(None)) is not None:
            if chunk.height >= limit:
                yield renamed(chunk, names)
                chunk = chunk.clear()
            chunk = chunk.vstack(pl.DataFrame._from_pydf(batch))
        yield renamed(chunk, names)
    finally:
        del reader  # a traceback would keep the result open, and the cursor could not roll back
