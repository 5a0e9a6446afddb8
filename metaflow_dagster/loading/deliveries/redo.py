"""What a reload has still to do."""

from dataclasses import dataclass, field
from datetime import datetime

import polars as pl

from metaflow_dagster.loading.ledger.history import History
from metaflow_dagster.loading.ledger.records import Load


@dataclass
class Redo:
    """Empty outside a reload."""

    tables: frozenset[str] = frozenset()
    loads: set[int] = field(default_factory=set)  # count as never made, until a new load has corrected them
    since: datetime = datetime.min
    last_only: frozenset[str] = frozenset()  # tables whose sources cannot show what they held earlier
    late: frozenset[tuple[str, str]] = frozenset()  # table and path of each file that was held as late
    spare_keys: dict[str, pl.DataFrame] = field(default_factory=dict)  # by table, handed on from load to load

    def left(self, history: History) -> tuple[Load, ...]:
        """The table's loads that are yet to be made again."""
        return tuple(load for load in history.standing if load.id in self.loads) if self.loads else ()

    def so_far(self, history: History) -> list[Load]:
        return [load for load in history.standing if load.id not in self.loads] if self.loads else history.standing
