"""Holds times that lie too far in the future. One such mistake would outrank all that is delivered after it."""

from datetime import datetime

from metaflow_dagster.errors import Held, command
from metaflow_dagster.ledger.records import now
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.sources.base import OpenDelivery

AHEAD_GUARD = "max_ahead"


def latest_allowed(spec: TableSpec, clock: datetime | None = None) -> datetime:
    """Gives the latest time that the table's `max_ahead` allows."""
    clock = clock or now()
    return clock + min(spec.max_ahead, datetime.max - clock)


def guard_date(spec: TableSpec, opened: OpenDelivery) -> None:
    """Holds files that are dated too far ahead. The tables that they feed take the date as it was accepted."""
    delivery = opened.delivery
    had_before = delivery.rebuilds or (opened.txn.reloading and delivery.corrects)
    if delivery.files and delivery.date and delivery.date > latest_allowed(spec) and not had_before:
        date = str(delivery.date).removesuffix(" 00:00:00")
        remedy = f"If the date is wrong, rename the file and run `{command('skip', spec.name)}`"
        hold_future_time(spec, opened, f"{delivery.name} is dated {date}", remedy)


def hold_future_time(spec: TableSpec, opened: OpenDelivery, fault: str, remedy: str) -> None:
    """Holds a delivery for a time past `max_ahead`, unless that was accepted.

    A reload or a rebuild lets through what the table has been allowed before.
    """
    earlier = opened.txn.ledger.history(spec.name).records if opened.txn.keeping_keys else ()
    if AHEAD_GUARD in opened.accepted or any(AHEAD_GUARD in load.accepted for load in earlier):
        return
    raise Held(
        f"{fault}, which is further in the future than max_ahead allows. {remedy}. If it is right, run "
        f"`{command('accept', spec.name)}`, or raise max_ahead in tables.csv.",
        AHEAD_GUARD,
    )
