"""Holds a delivery that would add a member whose key looks like another's: `ab1`, `AB1 ` or `0AB1` beside `AB1`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import polars as pl

from metaflow_dagster.conform.normalizing import normalized
from metaflow_dagster.errors import Held, command
from metaflow_dagster.merge.fields import IS_DELETED, IS_INFERRED
from metaflow_dagster.metadata.column_types import TEXT
from metaflow_dagster.metadata.specs import ColumnSpec
from metaflow_dagster.tables.members import Members, is_named, shown_key
from metaflow_dagster.tables.merging import members_where
from metaflow_dagster.tables.table import Table
from metaflow_dagster.tables.transaction import LoadTransaction
from metaflow_dagster.warehouse.base import Condition

LOOK_ALIKE_GUARD = "look_alike_parents"
_ALL_STEPS = ("unicode", "trim", "zeros", "upper")


@dataclass(frozen=True)
class _LookAlikes:
    """Keys that are not in a table, each beside the member that it looks like. Both are given as their parts."""

    table: str
    missing: pl.DataFrame
    members: pl.DataFrame


def hold_look_alikes(txn: LoadTransaction, child: str, column: ColumnSpec, missing: pl.DataFrame, place: str) -> None:
    """Holds a delivery that refers to a missing parent whose key looks like that of a stored one.

    `missing` are the parts of each key that the reference names and its parent lacks.
    """
    if not (alike := next(_find_look_alikes(txn, column.references or "", missing), None)):
        return
    remedy = f"run `{command('accept', child)}` or set on_missing to infer"
    raise _held(txn, alike, f"{place}: '{column.name}' refers to", remedy, column.sensitive)


class NewLookAlikes:
    """Finds the members that a delivery would add beside a stored one whose key is only spelt differently.

    A stored member counts only if the delivery does not name it too. With several sources that may be any member. With
    one, it is a member that a reference inferred before its row came. Make this before the merge, and call `hold` after
    it.
    """

    def __init__(self, txn: LoadTransaction, table: Table, rows: Iterable[pl.DataFrame]) -> None:
        self._txn, self._table, self._key = txn, table, table.layout.key
        self._found = self._find(rows)

    @property
    def _members(self) -> Members:
        return self._txn.members(self._table.name)

    def hold(self, place: str, corrects: bool) -> None:
        """Raises `Held` if there are any, unless the delivery is a correction that deleted the other spelling."""
        alike = self._found
        if alike and corrects:
            left = self._stored([Condition(IS_DELETED, "=", False)])
            alike = _paired(self._txn, alike.table, alike.missing, self._members.parts_of(self._unnamed(left)))
        if alike:
            raise _held(self._txn, alike, f"{place} has the key", f"run `{command('accept', alike.table)}`")

    def _find(self, rows: Iterable[pl.DataFrame]) -> _LookAlikes | None:
        if not (self._table.spec.later_sources or self._txn.catalog.children(self._table.name)):
            return None
        has_text = any((part.type or TEXT).kind == "text" for part in self._txn.key_parts(self._table.name))
        if not has_text or (stored := self._stored([])).is_empty():
            return None
        self._named = pl.concat(chunk.select(self._key) for chunk in rows)
        new = self._named.join(stored, on=self._key, how="anti", nulls_equal=True, maintain_order="left")
        if new.is_empty() or (others := self._unnamed(stored)).is_empty():
            return None
        members, name = self._members, self._table.name
        if not (alike := _paired(self._txn, name, members.parts_of(new), members.parts_of(others))):
            return None
        is_new = members.find(members.business_keys(alike.missing)[0]).is_null()
        return _LookAlikes(name, alike.missing.filter(is_new), alike.members.filter(is_new)) if is_new.any() else None

    def _stored(self, where: list[Condition]) -> pl.DataFrame:
        """Reads the keys of the stored members that a new key may be another spelling of."""
        table, catalog = self._table, self._txn.catalog
        if not table.spec.later_sources:
            children = map(catalog.table, catalog.children(table.name))
            if not any(c.references == table.name and not c.on_missing for t in children for c in t.references):
                return pl.DataFrame()
            where = [*where, Condition(IS_INFERRED, "=", True)]
        return members_where(self._txn, table, *where)

    def _unnamed(self, keys: pl.DataFrame) -> pl.DataFrame:
        """Keeps the keys that the delivery does not have."""
        return keys.join(self._named, on=self._key, how="anti", nulls_equal=True)


def _held(txn: LoadTransaction, alike: _LookAlikes, start: str, otherwise: str, sensitive: bool = False) -> Held:
    """Builds the hold, whose message names the `normalize` steps that would make the keys equal."""
    parts, count = txn.key_parts(alike.table), alike.missing.height
    hidden = sensitive or any(part.sensitive for part in parts)
    new, old = (shown_key(keys, hidden) for keys in (alike.missing, alike.members))
    steps = "|".join(step for step in _ALL_STEPS if step in _steps_needed(alike) | _steps_of(parts))
    steps = steps.replace("upper", "lower") if any("lower" in part.normalize for part in parts) else steps
    return Held(
        f"{start} {new}, which is not in {alike.table} but looks like its member {old}"
        f"{f' (one of {count:,} such keys)' if count > 1 else ''}. If they are the same, set "
        f"normalize={steps} on the business key of {alike.table} in columns.csv. If they are not, {otherwise}.",
        LOOK_ALIKE_GUARD,
    )


def _find_look_alikes(txn: LoadTransaction, table: str, missing: pl.DataFrame) -> Iterator[_LookAlikes]:
    """Finds look-alikes in the table, and in each parent that its key refers to, where one would be inferred too."""
    members = txn.members(table)
    if missing.is_empty() or pl.String not in missing.dtypes:
        return
    yield from filter(None, (_paired(txn, table, missing, stored) for stored in members.every_key()))
    start = 0
    for column in (members.table.columns.get(field) for field in members.key):
        parent = column.references if column else None
        width = len(txn.key_parts(parent)) if parent else 1
        if column and parent and column.on_missing is None:
            own = missing.select(missing.columns[start : start + width]).unique(maintain_order=True)
            yield from _find_look_alikes(
                txn, parent, own.filter(txn.members(parent).resolve(own).is_null() & is_named(own))
            )
        start += width


def _paired(txn: LoadTransaction, table: str, missing: pl.DataFrame, stored: pl.DataFrame) -> _LookAlikes | None:
    """Pairs each missing key with a stored one that differs only in case, spaces, leading zeros or Unicode form."""
    # A key that today's `normalize` would change was loaded under earlier seeds, and nothing can name it now.
    parts = enumerate(txn.key_parts(table))
    stored = stored.filter(*(pl.nth(n).eq_missing(_as_read(stored, n, part)) for n, part in parts))
    wanted = _loosened(missing)
    loose = _loosened(stored).cast(wanted.schema).with_row_index("member")
    pairs = wanted.with_row_index("missing").join(loose, on=wanted.columns, nulls_equal=True, maintain_order="left")
    pairs = pairs.unique("missing", maintain_order=True)
    return _LookAlikes(table, missing[pairs["missing"]], stored[pairs["member"]]) if pairs.height else None


def _as_read(keys: pl.DataFrame, position: int, part: ColumnSpec) -> pl.Expr:
    return normalized(pl.nth(position), part.normalize if keys.dtypes[position] == pl.String else ())


def _loosened(keys: pl.DataFrame, steps: Sequence[str] = _ALL_STEPS) -> pl.DataFrame:
    """Gives the keys without the differences that these steps remove. The parts are named by position."""
    return keys.select(
        normalized(pl.nth(n), steps if dtype == pl.String else ()).alias(str(n)) for n, dtype in enumerate(keys.dtypes)
    )


def _steps_needed(alike: _LookAlikes) -> set[str]:
    """Finds `normalize` steps that make each pair equal, and of which none can be spared."""
    needed = list(_ALL_STEPS)
    for step in _ALL_STEPS:
        others = [each for each in needed if each != step]
        if _loosened(alike.missing, others).equals(_loosened(alike.members, others)):
            needed = others
    return set(needed)


def _steps_of(parts: Sequence[ColumnSpec]) -> set[str]:
    return {"upper" if step == "lower" else step for part in parts for step in part.normalize}
