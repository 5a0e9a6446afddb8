"""One unit of input that waits to be loaded."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime

from metaflow_dagster.datasets.stores.base import SourceFile
from metaflow_dagster.errors import Held
from metaflow_dagster.loading.ledger.records import Load


@dataclass(frozen=True)
class Delivery:
    name: str
    date: datetime | None = None
    files: tuple[SourceFile, ...] = ()
    parameters: Mapping[str, str] = field(default_factory=dict)  # the path parameters that all its files share
    upstream: Mapping[str, int] = field(default_factory=dict)
    one_load: bool = False  # only the rows of the `upstream` load, and not the table's whole content
    corrects: tuple[Load, ...] = ()
    extends: tuple[Load, ...] = ()  # for `append`: the earlier loads of an undated file that has changed
    rereads: tuple[Load, ...] = ()  # for a database: the loads whose rows a reload asks for again
    newer: int = 0  # of the rows that it gives, those that lie past the mark which those loads left
    last_record: int | None = None  # for a reload of a file that grew: how far it reached at the time
    outdated: bool = False  # for `replace`: a newer delivery has been loaded
    late: bool = False  # for `replace`: the tables that it feeds have had a newer one
    obstacle: Held | None = None

    @property
    def time(self) -> datetime | None:
        """The effective time, unless that is the time of its load."""
        return self.date or min((load.at for load in self.corrects), default=None)
