"""Collects what one record source says now, and inserts the rows of the vault that differ from it."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from hashlib import sha256

from sqlalchemy import Connection, Table, select

from metaflow_dagster.repository.vault import METADATA, is_satellite, key_of
from metaflow_dagster.repository.views import is_newest

Row = dict[str, object]
Identity = tuple[str, ...]  # a hub's or a link's key, or a satellite's key and item

_encode = json.JSONEncoder(sort_keys=True, default=str).encode


def hash_of(*values: object) -> str:
    return sha256(_encode(values).encode()).hexdigest()


class VaultUpdate:
    """The hub, link and satellite rows of one record source, such as the seeds or a harvest.

    If the update is `complete`, that source's satellite rows which it no longer has are marked deleted.
    """

    def __init__(self, record_source: str, complete: bool = True) -> None:
        self._record_source = record_source
        self._complete = complete
        self._rows: dict[Table, dict[Identity, Row]] = defaultdict(dict)

    def add_key(self, hub_or_link: Table, **business_key: str) -> str:
        """Adds a row of a hub or a link, and gives its hash key."""
        key = hash_of(business_key)
        self._rows[hub_or_link][key,] = {key_of(hub_or_link).name: key, **business_key}
        return key

    def add_details(self, satellite: Table, key: str, item: object = None, /, **values: object) -> None:
        """Adds a satellite row for `key`. `item` tells apart several rows of one key, such as its columns."""
        self._rows[satellite][key, hash_of(item)] = values

    def write(self, connection: Connection) -> set[str]:
        """Inserts what is new, under the writer's lock. Gives the keys whose description changed."""
        audit = {"load_time": datetime.now(UTC).replace(tzinfo=None), "record_source": self._record_source}
        changed: set[str] = set()
        for table in METADATA.sorted_tables:
            if is_satellite(table) and (self._complete or table in self._rows):
                rows = list(self._changes(connection, table))
                changed.update(str(row[key_of(table).name]) for row in rows)
            else:
                rows = self._new_keys(connection, table) if table in self._rows else []
            if rows:
                blank = dict.fromkeys(table.columns.keys())
                connection.execute(table.insert(), [_storable(blank | audit | row) for row in rows])
        return changed

    def _new_keys(self, connection: Connection, table: Table) -> list[Row]:
        known = set(connection.scalars(select(key_of(table))))
        return [row for (key,), row in self._rows[table].items() if key not in known]

    def _changes(self, connection: Connection, satellite: Table) -> Iterator[Row]:
        """Yields a new version of each satellite row whose values differ from its newest stored one."""
        newest = self._newest(connection, satellite)
        wanted: dict[Identity, Row | None] = dict.fromkeys(newest) if self._complete else {}
        wanted.update(self._rows.get(satellite, {}))
        for (key, item), values in wanted.items():
            version, stored_hash = newest.get((key, item), (0, ""))
            if (new_hash := hash_of(values)) != stored_hash:
                identity = {key_of(satellite).name: key, "item_key": item, "version": version + 1}
                yield {**identity, "hash_diff": new_hash, "is_deleted": values is None, **(values or {})}

    def _newest(self, connection: Connection, satellite: Table) -> Mapping[Identity, tuple[int, str]]:
        """Reads the version and hash of each of this record source's newest rows."""
        ours = satellite.c.record_source == _text(self._record_source)
        query = select(key_of(satellite), *satellite.c["item_key", "version", "hash_diff"])
        rows = connection.execute(query.where(ours, is_newest(satellite)))
        return {(key, item): (version, digest) for key, item, version, digest in rows}


def _storable(row: Row) -> Row:
    return {name: _text(value) if isinstance(value, str) else value for name, value in row.items()}


def _text(text: str) -> str:
    """Escapes the characters that a header or a file name may hold and a database's text may not."""
    return text.replace("\0", "\\x00").encode(errors="backslashreplace").decode()
