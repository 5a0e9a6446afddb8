"""What a reload has still to do."""

from dataclasses import dataclass, field
from datetime import datetime


@dataclass
class Redo:
    """Empty outside a reload."""

    tables: frozenset[str] = frozenset()
    loads: set[int] = field(default_factory=set)  # count as never made, until a new load has corrected them
    since: datetime | None = None
    last_only: frozenset[str] = frozenset()  # tables whose sources cannot show what they held earlier
