"""How far into the log a table has loaded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

import polars as pl

# The guard for a log that cannot be followed. Lifting it takes a new copy of the table.
NEW_COPY = "new_copy"

# Fields that every logged change has from its transaction. An LSN is a place in the log, counted in bytes.
COMMIT_LSN, XID, COMMIT_TIME = "lsn", "xid", "time"

_XIDS = 2**32  # the log has only the low bits of a transaction's id


class Snapshot(NamedTuple):
    """The transactions that one reader could see: those before `xmax`, but for the ones that were still `running`."""

    xmax: int
    running: Sequence[int]

    def sees(self) -> pl.Expr:
        """Tells whether a change's transaction is visible in this snapshot."""
        is_earlier = (pl.col(XID) - self.xmax) % _XIDS >= _XIDS // 2
        return is_earlier & ~pl.col(XID).is_in([xid % _XIDS for xid in self.running])


@dataclass(frozen=True)
class Position:
    """A table's place in the log: it has every transaction that committed before `lsn`.

    It may have later ones too. A copy holds what its snapshot saw, and a transaction becomes visible a little after its
    commit is logged. So `seen` lists snapshots, each with the LSN before which the table has all that it saw.
    """

    lsn: int
    time: datetime  # of the last change or copy
    seen: Sequence[tuple[int, Snapshot]] = ()

    def lacks(self) -> pl.Expr:
        """Tells whether a change has yet to be loaded."""
        had = ((pl.col(COMMIT_LSN) < until) & snapshot.sees() for until, snapshot in self.seen)
        return ~pl.any_horizontal(pl.col(COMMIT_LSN) < self.lsn, *had)

    def moved(self, lsn: int, time: datetime, until: int, snapshot: Snapshot) -> "Position":
        """Gives the position after all that the snapshot saw before `until` was taken, and everything before `lsn`."""
        lsn = max(lsn, self.lsn)
        seen = [*(earlier for earlier in self.seen if earlier[0] > until), (until, snapshot)]
        return Position(lsn, time, [each for each in seen if each[0] > lsn])

    def stored(self) -> dict[str, Any]:
        """Gives the position as the ledger keeps it, which `of` reads."""
        seen = [[until, snapshot.xmax, list(snapshot.running)] for until, snapshot in self.seen]
        return {"lsn": self.lsn, "time": self.time.isoformat(), "seen": seen}

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> "Position":
        seen = [(until, Snapshot(xmax, running)) for until, xmax, running in stored["seen"]]
        return cls(stored["lsn"], datetime.fromisoformat(stored["time"]), seen)
