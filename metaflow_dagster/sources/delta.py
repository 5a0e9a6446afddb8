"""A Delta table as a source. It is polled like a database, and read only if it has a new version."""

from collections.abc import Mapping
from itertools import chain
from typing import TYPE_CHECKING

import polars as pl

from metaflow_dagster.datasets.databases import DatabaseReading, arrow
from metaflow_dagster.datasets.delta.folder import DeltaFolder
from metaflow_dagster.datasets.python.results import frames_of, read_frames
from metaflow_dagster.errors import Unavailable
from metaflow_dagster.frames.spool import regrouped
from metaflow_dagster.sources.base import Delivery, OpenDelivery
from metaflow_dagster.sources.databases import used_parameters
from metaflow_dagster.sources.python import PythonSource

if TYPE_CHECKING:
    from deltalake import DeltaTable

_ROWS_AT_ONCE = 100_000


class DeltaSource(PythonSource):
    """Reads the table's latest version whole, as if a function had returned it. A watermark then picks the new rows."""

    def pending(self) -> list[Delivery]:
        if not (self.reload.tables or self._is_due()):  # naming the delivery would open the table
            return []
        deliveries = super().pending()
        if self.reload.tables or self.reload.rebuild:
            return deliveries
        settled = [load.delivery for load in self.own(self.history.settled)[-1:]]
        return [delivery for delivery in deliveries if delivery.name not in settled]

    def record_findings(self) -> None:
        """Ends an earlier failure to open the table, now that it has been opened and has no news."""
        hold, datasets = self.ledger.hold(self.spec.name), self.catalog.table(self.spec.name).datasets
        may_be_anothers = any(dataset.is_polled and dataset.kind != "delta" for dataset in datasets)
        is_of_table = hold and hold.shown().is_of_table and not hold.files
        if is_of_table and not may_be_anothers and self._is_due() and not self.pending():
            self.ledger.release(self.spec.name)

    @property
    def _folder(self) -> DeltaFolder:
        return DeltaFolder(self.connections.store(self._dataset), self._dataset, self._parameters)

    @property
    def _key(self) -> str:
        return f"{self.spec.source_label} as Delta"

    @property
    def _table(self) -> "DeltaTable":
        """The table at the version that this run first saw."""
        if self._key not in self.context.memo:
            with self._folder.explaining_errors("read"):
                table = self._folder.open()
            if table is None:
                raise Unavailable(
                    f"There is no Delta table at {self._folder.place}. The path at {self._dataset.place} must name "
                    "the folder that has _delta_log."
                )
            self.context.memo[self._key] = table
        opened: DeltaTable = self.context.memo[self._key]
        return opened

    @property
    def _delivery_name(self) -> str:
        """The table's path, version and the start of its id. One that is dropped and made again counts from 0."""
        return f"{self._folder.path} version {self._table.version()} ({str(self._table.metadata().id)[:8]})"

    def _used_parameters(self) -> Mapping[str, str]:
        return used_parameters(self.spec, self.connections.parameters)

    def _read(self, opened: OpenDelivery, since: object) -> DatabaseReading:
        place = self._delivery_name
        with self._folder.explaining_errors("read"):
            no_rows = pl.DataFrame(schema=pl.Schema(self._table.schema().to_arrow()))  # so an empty table has columns
            batches = regrouped(map(pl.DataFrame, arrow.batches(self._table.scan())), _ROWS_AT_ONCE)
            frames = frames_of(chain([no_rows], batches), place)
            reading = read_frames(frames, opened.spool(), place, self._dataset.null_values, ())
        return opened.resources.enter_context(reading)
