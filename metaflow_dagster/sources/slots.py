"""The replication slots that tables with changes=log use: who uses each, what it retains, and releasing it.

The ledger names a table's slot before the slot is made, so that no crash leaves one that nothing knows of.
"""

import hashlib
import re
import socket
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from metaflow_dagster.errors import Held, Unavailable, command
from metaflow_dagster.ledger.history import History
from metaflow_dagster.ledger.ledger import Ledger
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.settings import Settings
from metaflow_dagster.sources.connections import Connections

if TYPE_CHECKING:
    from metaflow_dagster.datasets.databases.log.server import LogServer, SlotState


class Slot(NamedTuple):
    server: str  # see `LogServer.identity`
    name: str

    @property
    def how_to_drop(self) -> str:
        return f"SELECT pg_drop_replication_slot('{self.name}');"


@dataclass(frozen=True)
class SlotStatus:
    """A replication slot at a source, which keeps the log that its tables have yet to take."""

    name: str
    connection: str
    tables: tuple[str, ...]
    retained_bytes: int | None = None  # None if it is lost, or could not be looked at
    trouble: str = ""  # with its remedy


def slot_of(history: History) -> Slot | None:
    return Slot(history.log["server"], history.log["slot"]) if history.log else None


def mark_of(history: History) -> Mapping[str, Any] | None:
    """Gives how far the table's rows have followed the log. None if its last load was not from there."""
    return history.last.log if history.last else None


def slot_users(ledger: Ledger) -> dict[Slot, dict[str, History]]:
    """Lists each slot's tables. One that is inactive or has left the seeds may come back, and so counts too."""
    users: dict[Slot, dict[str, History]] = defaultdict(dict)
    for name in ledger.tables():
        if slot := slot_of(history := ledger.history(name)):
            users[slot][name] = history
    return users


def new_slot(settings: Settings, server: str) -> Slot:
    """Names a slot after the warehouse, so that one which is deleted and loaded anew takes its slot over."""
    place = re.sub(r"//.*@|\?.*", "//", settings.warehouse)
    host = socket.gethostname() if place.startswith("duckdb") else ""
    return Slot(server, f"mfd_{hashlib.sha256(f'{host} {place} {server}'.encode()).hexdigest()[:12]}")


def release_slot(catalog: Catalog, ledger: Ledger, connections: Connections, table: str) -> str | None:
    """Drops the table's slot unless another table uses it, and says what became of it.

    The caller then removes the slot from the table's ledger. Raises `Unavailable` if the source does not answer.
    """
    history = ledger.history(table)
    if not (slot := slot_of(history)) or set(slot_users(committed(ledger)).get(slot, ())) - {table.casefold()}:
        return None
    name = (history.log or {})["connection"]

    def drop(server: "LogServer") -> bool:
        if is_there := server.identity() == slot.server:
            server.drop_slot(slot.name)
        return is_there

    connection = catalog.settings.connections.get(name)
    try:
        if connection and connection.active and connections.databases.log(connection, f"the slot {slot.name}", drop):
            return f"The replication slot {slot.name} of the connection '{name}' was released."
    except (Held, Unavailable) as error:
        raise Unavailable(
            f"{error}\nThe replication slot {slot.name} would go on filling that server's disk. If the server is gone "
            f"for good, set `active = false` for the connection '{name}' in settings.toml, and try again."
        ) from None
    return (
        f"The connection '{name}' no longer leads to the replication slot {slot.name}, which fills its server's disk "
        f"until it is dropped. Run `{slot.how_to_drop}` there."
    )


def committed(ledger: Ledger) -> Ledger:
    """Gives the ledger with what other processes have committed to tables that this run has not locked."""
    return Ledger(ledger.warehouse) if ledger.warehouse.parallel_processes else ledger


def slot_statuses(catalog: Catalog, ledger: Ledger, connections: Connections) -> list[SlotStatus]:
    """Asks the sources about each slot that the ledger knows, for `mfd status`."""
    return [_status(catalog, connections, slot, users) for slot, users in slot_users(ledger).items()]


def _status(catalog: Catalog, connections: Connections, slot: Slot, users: Mapping[str, History]) -> SlotStatus:
    latest = max(users.values(), key=lambda history: history.records[-1].id)
    status = SlotStatus(slot.name, (latest.log or {})["connection"], tuple(users))
    connection = catalog.settings.connections.get(status.connection)
    elsewhere = f"If it is still there, it fills that server's disk: mend the connection, or run `{slot.how_to_drop}`"

    def look(server: "LogServer") -> "tuple[str, SlotState | None]":
        return server.identity(), server.slot(slot.name)

    if not (connection and connection.active):
        return replace(status, trouble=f"The connection is gone or inactive, so the slot does not move. {elsewhere}")
    try:
        identity, state = connections.databases.log(connection, "its replication slots", look)
    except (Held, Unavailable) as error:
        return replace(status, trouble=str(error))
    if identity != slot.server:
        return replace(status, trouble=f"The connection now leads to another database than the slot's. {elsewhere}")
    if not (state and state.works):
        return replace(status, trouble="It is lost, or was never made. `mfd run` says how to go on.")
    return replace(status, retained_bytes=state.retained, trouble=held_back(catalog, users))


def held_back(catalog: Catalog, users: Mapping[str, History]) -> str:
    """Names the tables that no run loads, and which therefore keep the slot from moving."""
    seeded = {name.casefold(): spec for name, spec in catalog.tables.items()}
    renamed = {spec.renamed_from.casefold() for spec in seeded.values() if spec.renamed_from}
    return " ".join(
        f"{name} is inactive, and keeps the slot from moving: make it active, or empty its `changes`."
        if name in seeded
        else f"{name} has left the seeds, and keeps the slot from moving. Run `{command('drop', name)}`."
        for name in users
        if name not in renamed and not (name in seeded and (seeded[name].active or not seeded[name].changes))
    )
