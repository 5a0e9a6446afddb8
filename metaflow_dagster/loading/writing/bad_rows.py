"""A delivery's bad rows: held past `max_rejects`, and quarantined within it."""

from collections.abc import Callable, Collection
from shlex import quote

import polars as pl

from metaflow_dagster.conform.mapping import Mapping
from metaflow_dagster.errors import Held
from metaflow_dagster.frames.names import RECORD
from metaflow_dagster.frames.reading import Reading
from metaflow_dagster.frames.spool import Spool
from metaflow_dagster.loading.ledger.format import COLUMNS, REJECTS
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.warehouse.base import Warehouse

GUARD = "max_rejects"
_SHOWN = 5


class BadRows:
    """Each has RECORD, `column`, `reason`, `raw`, `keyed`, and the business key's fields."""

    def __init__(
        self, spec: TableSpec, reading: Reading, mapping: Mapping, accepted: Collection[str], spool: Spool
    ) -> None:
        self._spec, self._reading, self._mapping, self.rows = spec, reading, mapping, spool
        self._unlimited = GUARD in accepted

    def add(self, bad: pl.DataFrame, chunk: pl.DataFrame | None = None) -> None:
        """Without the chunk that they came from, the raw values take another pass over the reading."""
        if bad.is_empty():
            return
        wanted = pl.col(RECORD).is_in(bad[RECORD].implode())
        chunks = self._reading.chunks() if chunk is None else [chunk]
        raw = pl.concat(self._mapping.raw(chunk.filter(wanted)) for chunk in chunks)
        self.rows.append(bad.join(raw, on=RECORD, how="left").sort(RECORD))

    def check(self, total: int | None) -> None:
        """`total` is None until the whole delivery has been read."""
        limit = self._spec.max_rejects
        if self._unlimited or (limit.percent and total is None) or limit.allows(self.rows.rows, total or 0):
            return
        first = pl.concat(rows.select(RECORD, "reason").head(_SHOWN) for rows in self.rows).sort(RECORD).head(_SHOWN)
        places = self._reading.locate(first[RECORD].to_list())
        lines = [f"{place}: {reason}" for place, reason in zip(places, first["reason"], strict=True)]
        count = f"{'At least ' if total is None else ''}{self.rows.rows:,} bad row{'s' * (self.rows.rows > 1)}"
        remedy = (
            f"{count}, and max_rejects is {limit}. Mend the data or the metadata; or run "
            f"`mfd accept {quote(self._spec.name)}` to quarantine the bad rows and load the rest."
        )
        raise Held("\n".join([*lines, remedy]), GUARD)

    def quarantine(self, warehouse: Warehouse, load_id: int, blank: Callable[[pl.DataFrame], pl.DataFrame]) -> None:
        if not self.rows.rows:
            return
        bad = pl.concat(rows.select(RECORD, "column", "reason", "raw") for rows in self.rows).sort(RECORD)
        stored = bad.with_columns(
            pl.col("reason").str.replace_all("\0", "\\0", literal=True),
            table_name=pl.lit(self._spec.name.casefold()),
            load_id=pl.lit(load_id, pl.Int64),
            place=pl.Series(self._reading.locate(bad[RECORD].to_list())),
            column_name=pl.col("column").cast(pl.String),
        )
        warehouse.insert(REJECTS, blank(stored.select(COLUMNS[REJECTS].keys())))


def shown(rows: pl.DataFrame, fields: list[str], hidden: bool) -> pl.Expr:
    """A key as a message gives it."""
    if hidden:
        return pl.lit("(hidden)")
    texts = (pl.col(f).bin.encode("hex") if rows.schema[f] == pl.Binary else pl.col(f).cast(pl.String) for f in fields)
    return pl.concat_str((pl.format("'{}'", text).fill_null("NULL") for text in texts), separator=" + ")
