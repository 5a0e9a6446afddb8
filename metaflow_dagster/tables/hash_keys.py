"""`key=hash`: a surrogate key that is made from the business key, and so is the same in every environment."""

import polars as pl
import polars_hash

from metaflow_dagster.errors import Held, command
from metaflow_dagster.frames.dtypes import dtype_of
from metaflow_dagster.frames.text import key_text, widened
from metaflow_dagster.merge.fields import KEY, UNKNOWN_HASH
from metaflow_dagster.metadata.column_types import TEXT
from metaflow_dagster.metadata.specs import ColumnSpec
from metaflow_dagster.tables.members import Members, is_named, shown_key


def hashes(parts: pl.DataFrame) -> pl.Series:
    """Hashes business keys as AutomateDV does: `n`, NULL and ` a1` give the MD5 of `N||^^||A1`, in upper case."""
    texts = (key_text(pl.nth(n), dtype).str.strip_chars(" ").str.to_uppercase() for n, dtype in enumerate(parts.dtypes))
    joined = pl.concat_str((text.replace("", None).fill_null("^^") for text in texts), separator="||")
    return parts.select(joined.alias(KEY)).select(polars_hash.col(KEY).nchash.md5().str.to_uppercase()).to_series()


class HashKeys:
    """Gives one table's rows their hash keys.

    A hash cannot be turned back into its member, so the ledger keeps the business key of each that was given.
    """

    def __init__(self, members: Members, parts: list[ColumnSpec]) -> None:
        self._members, self._table, self._parts = members, members.table, parts

    def assign(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Adds KEY to rows that are about to be inserted, and holds the delivery if two members would share one."""
        key, table = self._members.key, self._table
        parts = self._members.parts_of(rows.select(key))
        rows = rows.with_columns(hashes(parts))
        new, stored = rows.select(KEY, *key), table.stored.empty([KEY, *key])
        if table.rows or not table.created:
            stored = table.to_durable_keys(table.stored.read([KEY, *key], keys=new.select(KEY).unique()))
        self._hold_collisions(pl.concat([stored.select(new.columns), new.cast(stored.select(new.columns).schema)]))
        table.blobs.put("hashed", parts.filter(~rows[KEY].is_in(stored[KEY].implode())))
        return rows

    def adopt(self) -> None:
        """Gives keys to the stored rows that have none, and holds a table whose keys were made in another way."""
        key, table = self._members.key, self._table
        stored = table.stored.distinct([KEY, *key]).filter(pl.col(KEY).ne_missing(UNKNOWN_HASH))
        members = table.to_durable_keys(stored).select(key)
        right = hashes(parts := self._members.parts_of(members))
        if (wrong := (stored[KEY] != right).fill_null(False)).any():
            raise Held(
                f"{table.name} cannot be adopted: its member {self._shown(parts.filter(wrong))} has a key that is "
                f"not the hash of its business key. Empty '{table.schema.names[KEY]}', and run again."
            )
        self._hold_collisions(members.with_columns(right))
        table.stored.update(stored.with_columns(right).unique(), on=key)
        table.blobs.put("hashed", parts)

    def infer_again(self, held: pl.Series) -> None:
        """Infers the members behind these keys that the table has lost, by an undo or a rebuild."""
        there = self._table.stored.read([KEY], keys=held.to_frame(KEY))[KEY]
        lost = held.filter(~held.is_in(there.implode()))
        dtypes = {str(n): dtype_of(part.type or TEXT) for n, part in enumerate(self._parts)}
        for parts in self._table.blobs.get("hashed") if lost.len() else ():
            if parts.width == len(dtypes):
                parts = widened(parts, dtypes, strict=False)
                found = hashes(parts)
                wanted = found.is_in(lost.implode()) & found.is_first_distinct() & is_named(parts)
                self._members.resolve(parts.filter(wanted), infer=True)
                lost = lost.filter(~lost.is_in(found.implode()))

    def _hold_collisions(self, members: pl.DataFrame) -> None:
        """Holds the delivery if two different members have the same hash key.

        `members` have KEY and the business key, and may repeat.
        """
        if members[KEY].hash().n_unique() == members.height:
            return
        sharing = members.unique(maintain_order=True).filter(pl.col(KEY).is_duplicated())
        if sharing.height:
            pair = self._members.parts_of(sharing.filter(pl.col(KEY) == sharing[KEY][0]).select(self._members.key))
            raise Held(
                f"{self._table.name}: the members {self._shown(pair)} and {self._shown(pair.slice(1))} would have the "
                "same hash key, which ignores case and outer spaces. If they are one member, set normalize=trim|upper "
                "on the business key in columns.csv. If they are two, use key=surrogate. If the input has been mended "
                f"since the first was loaded, run `{command('rebuild', self._table.name)}`."
            )

    def _shown(self, parts: pl.DataFrame) -> str:
        return shown_key(parts, any(part.sensitive for part in self._parts))
