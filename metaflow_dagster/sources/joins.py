"""When the content of several tables takes effect, if some of them are dated and some are not.

Say that a query joins a database table to a daily export. A change in the database is news of today, whatever the
export's date. So it makes a delivery at the time of its load, and no later one may be dated before that.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import timedelta

from metaflow_dagster.ledger.history import History
from metaflow_dagster.ledger.records import Load, now
from metaflow_dagster.sources.base import Delivery


@dataclass(frozen=True)
class Join:
    """Decides when a delivery from other tables takes effect, from the table's `own` history and its sources'."""

    own: History
    sources: Mapping[str, History]

    def timed(self, delivery: Delivery, changed_elsewhere: bool) -> Delivery:
        """Removes the date from a delivery that must take effect at the time of its load.

        `changed_elsewhere` says that it is due to something outside the seeds, which has no date either.
        """
        date, standing = delivery.date, self.own.standing
        if date is None:
            return delivery
        overtaken = any(not load.dated and load.at > date for load in standing)
        if not (changed_elsewhere or overtaken or self._has_undated_news()):
            return delivery
        latest = max((load.at for load in standing), default=now())
        after_it = latest + timedelta(microseconds=1) if latest > now() else None  # a file may be dated tomorrow
        name = ", ".join(self.sources)
        return Delivery(name, upstream=delivery.upstream, first_loaded=after_it, input_date=date)

    def again(self, delivery: Delivery, left: tuple[Load, ...], reproducible: bool) -> Delivery:
        """In a reload, makes an undated delivery correct the last load, but only if it is made of the same input."""
        same_input = reproducible and left and not (self.has_news() or any(load.dated for load in left))
        return replace(delivery, corrects=left, first_loaded=None) if same_input else replace(delivery, corrects=())

    def has_news(self) -> bool:
        """Whether the table's last load had other sources, or one of them has had a delivery since."""
        last = self.own.last
        return last is not None and (any(self._news()) or not set(self.sources) <= set(last.upstream))

    def is_mixed(self) -> bool:
        """Whether dated input was joined to undated input that has changed since, so that it cannot be replayed."""
        if not any(load.dated for history in self.sources.values() for load in history.standing[-1:]):
            return False
        standing = self.own.standing
        joined = [load for load in standing if set(self.sources) <= set(load.upstream)]
        return any(not load.dated for load in joined) or any(not load.dated for load in self._news(*joined[:1]))

    def _has_undated_news(self) -> bool:
        """Whether an undated source has changed since the table's last load.

        A first load is no change, unless a source is itself a join that has left its dates behind.
        """
        if self.own.last:
            return any(not load.dated for load in self._news())
        changes = ([load for load in history.standing if load.changed] for history in self.sources.values())
        return any(loads[0].dated and not loads[-1].dated for loads in changes if loads)

    def _news(self, since: Load | None = None) -> Iterator[Load]:
        """Lists the deliveries that have changed the sources since a load of the table, by default its last."""
        since = since or self.own.last
        for name, history in self.sources.items():
            if since and name in since.upstream:
                yield from (load for load in history.standing if load.changed and history.origin(load.id) > since.id)
