"""Turns the business keys by which rows name their parents into the parents' keys."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from functools import cached_property

import polars as pl

from metaflow_dagster.errors import Held, command
from metaflow_dagster.frames.names import DELETE, RECORD, part_field
from metaflow_dagster.loading.look_alikes import LOOK_ALIKE_GUARD, hold_look_alikes
from metaflow_dagster.metadata.specs import ColumnSpec
from metaflow_dagster.tables.members import Members, is_named
from metaflow_dagster.tables.table import Table
from metaflow_dagster.tables.transaction import LoadTransaction

MISSING_PARENTS_GUARD = "missing_parents"
_FLOOD_COUNT, _FLOOD_SHARE = 10, 0.3

Rows = Callable[[], Iterable[pl.DataFrame]]


class Reference:
    """One column that refers to a parent.

    In a row that has been looked up, the parts of the parent's key are NULL unless the parent is still to be found.
    """

    def __init__(self, txn: LoadTransaction, table: Table, field: str) -> None:
        self.field, self._txn, self._table = field, txn, table
        self.column: ColumnSpec = table.columns[field]
        self.parent = self.column.references or ""
        self.parts = [part_field(self.column.name, n) for n in range(len(txn.key_parts(self.parent)))]
        self.to_itself = self.parent == table.name

    @property
    def members(self) -> Members:
        return self._txn.members(self.parent)

    @property
    def unresolved(self) -> pl.Expr:
        return pl.any_horizontal(pl.col(self.parts).is_not_null())

    @property
    def is_sensitive(self) -> bool:
        """Whether messages must hide the keys that it names."""
        return self.column.sensitive or any(part.sensitive for part in self._txn.key_parts(self.parent))

    @cached_property
    def _passes_over_inferred(self) -> bool:
        """Whether no reference infers members of the parent, so that any it has are left over from earlier seeds."""
        catalog = self._txn.catalog
        columns = (column for child in catalog.children(self.parent) for column in catalog.table(child).references)
        kinds = {column.on_missing for column in columns if column.references == self.parent}
        return kinds <= {"unknown", "reject"} and not (self.to_itself or self.column.key)

    def resolved(self, rows: pl.DataFrame, infer: bool = False, unknown: bool = False) -> pl.DataFrame:
        """Looks up each row's parent, and fills in its durable key.

        A missing parent is inferred with `infer`, or taken as the unknown member with `unknown`. Otherwise the key
        stays NULL.
        """
        if self._passes_over_inferred:
            durable_keys = self.members.resolve_delivered(rows.select(self.parts), unknown)
        else:
            durable_keys = self.members.resolve(rows.select(self.parts), infer, unknown)
        rows = rows.with_columns(durable_keys.cast(self._table.merge_spec.dtypes[self.field]).alias(self.field))
        return rows.with_columns(pl.when(pl.col(self.field).is_null()).then(part) for part in self.parts)

    def with_missing_parents(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Resolves what is left, inferring parents or taking them as unknown."""
        waiting = rows.select(self.unresolved).to_series()
        if not waiting.any():
            return rows
        unknown = self.column.on_missing == "unknown"
        found = self.resolved(rows.filter(waiting).select(self.parts), not unknown, unknown)[self.field]
        return rows.with_columns(rows[self.field].clone().scatter(waiting.arg_true(), found))

    def rejected(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Makes these rows bad rows, for referring to a missing parent."""
        reason = pl.concat_str(
            pl.lit(f"'{self.column.name}' refers to "),
            quoted_key(rows, self.parts, self.is_sensitive),
            pl.lit(f", which is not in {self.parent}. Load that member first, or change on_missing in columns.csv."),
        )
        return rows.with_columns(column=pl.lit(self.column.name), reason=reason, keyed=True)


class References:
    """Looks up all of a table's references during one delivery, and counts the missing parents for the guards."""

    def __init__(self, txn: LoadTransaction, table: Table, absent: Collection[str], accepted: Collection[str]) -> None:
        self._txn, self._table, self._absent, self._accepted = txn, table, absent, accepted
        self.all = [Reference(txn, table, field) for field, column in table.columns.items() if column.references]
        self._found: dict[str, list[pl.Series]] = defaultdict(list)
        self._missing: dict[str, list[pl.DataFrame]] = defaultdict(list)

    def parts(self, fields: Collection[str]) -> list[str]:
        """Lists the fields that hold the parents' business keys, for the references among `fields`."""
        return [part for reference in self.all if reference.field in fields for part in reference.parts]

    def look_up(self, rows: pl.DataFrame) -> tuple[pl.DataFrame, list[pl.DataFrame]]:
        """Finds the parents that are stored, and infers none. Also gives the rows that `reject` makes bad."""
        for reference in self.all:
            unknown = reference.column.on_missing == "unknown" and reference.field not in self._absent
            rows = reference.resolved(rows, unknown=unknown and not reference.to_itself)
            if unknown and reference.to_itself:
                rows = self._unknown_if_unnamed(reference, rows)
        rejected = []
        for reference in self.all:
            if reference.column.on_missing == "reject" and not reference.to_itself:
                rejected.append(reference.rejected(rows.filter(self._lacks_parent(reference, rows))))
                rows = rows.filter(~self._lacks_parent(reference, rows))
        return rows, rejected

    def _lacks_parent(self, reference: Reference, rows: pl.DataFrame) -> pl.Expr:
        """Is true for the rows whose parent is still to be found. A delete needs none."""
        return reference.unresolved & ~pl.col(DELETE) if DELETE in rows.columns else reference.unresolved

    def _unknown_if_unnamed(self, reference: Reference, rows: pl.DataFrame) -> pl.DataFrame:
        """Points the rows that name no parent at the unknown member."""
        unnamed = pl.col(reference.field).is_null() & ~reference.unresolved
        if not rows.select(unnamed.any()).item():
            return rows
        reference.members.add_unknown()
        return rows.with_columns(
            pl.when(~unnamed).then(reference.field).otherwise(pl.lit(reference.members.table.unknown_key))
        )

    def look_up_key(self, bad: pl.DataFrame) -> pl.DataFrame:
        """Looks up only the parents that are part of the business key, so that a row's member can be told."""
        for reference in self.all:
            if reference.column.key and not bad.is_empty():
                bad = reference.resolved(bad, unknown=reference.column.on_missing == "unknown")
        return bad

    def note(self, rows: pl.DataFrame) -> None:
        """Counts the parents that a chunk names, for the guard."""
        for reference in self.all:
            if reference.column.on_missing is None:
                self._found[reference.field].append(rows[reference.field].drop_nulls().unique())
                missing = rows.filter(self._lacks_parent(reference, rows)).select(reference.parts)
                self._missing[reference.field].append(missing.unique(maintain_order=True))

    def with_missing_parents(self, rows: pl.DataFrame, but_itself: bool = False) -> pl.DataFrame:
        """Resolves the references that are left, by inferring their parents or taking them as unknown."""
        for reference in self.all:
            if DELETE in rows.columns and not reference.column.key:
                rows = rows.with_columns(pl.when(~pl.col(DELETE)).then(part).alias(part) for part in reference.parts)
            if not (but_itself and reference.to_itself):
                rows = reference.with_missing_parents(rows)
        return rows

    def resolve_self_references(self, rows: Rows) -> pl.DataFrame:
        """Lets rows refer to others of the same delivery. Gives those that `reject` then turns away."""
        own = [reference for reference in self.all if reference.to_itself]
        if not own or not any(chunk.select(r.unresolved.any()).item() for chunk in rows() for r in own):
            return pl.DataFrame()
        key = own[0].members.key
        fields = list(dict.fromkeys([RECORD, *key, *self.parts([reference.field for reference in own])]))
        kept = (chunk.filter(~pl.col(DELETE)) if DELETE in chunk.columns else chunk for chunk in rows())
        members = pl.concat(self.with_missing_parents(chunk, but_itself=True).select(fields) for chunk in kept)
        rejected = []
        while turned_away := [
            part for r in own if r.column.on_missing == "reject" if (part := _orphans(r, members)).height
        ]:
            rejected.append(turned_away[0])
            members = members.join(turned_away[0], on=RECORD, how="anti", maintain_order="left")
        own[0].members.reserve(members.select(key))
        return pl.concat(rejected, how="diagonal") if rejected else pl.DataFrame()

    def guard(self, place: str) -> None:
        """Holds a delivery that would infer a look-alike of a parent, or so many that its mapping is likely wrong."""
        upstream = self._txn.catalog.upstream(self._table.name)
        for reference in self.all:
            if reference.column.on_missing is None and LOOK_ALIKE_GUARD not in self._accepted:
                missing = pl.concat(self._missing[reference.field]).unique(maintain_order=True)
                if reference.to_itself:
                    missing = missing.filter(reference.members.resolve(missing).is_null())
                hold_look_alikes(self._txn, self._table.name, reference.column, missing, place)
            in_a_cycle = not reference.to_itself and reference.parent not in upstream
            if reference.column.on_missing is None and not in_a_cycle and MISSING_PARENTS_GUARD not in self._accepted:
                self._guard(reference, place)

    def _guard(self, reference: Reference, place: str) -> None:
        missing = pl.concat(self._missing[reference.field]).unique(maintain_order=True)
        if missing.height <= _FLOOD_COUNT:
            return
        named = missing.height + pl.concat(self._found[reference.field]).n_unique()
        if reference.to_itself:
            missing = missing.filter(reference.members.resolve(missing).is_null())
        if missing.height > max(_FLOOD_COUNT, _FLOOD_SHARE * named):
            first = missing.head(3).select(quoted_key(missing, reference.parts, reference.is_sensitive)).to_series()
            raise Held(
                f"{place}: {missing.height:,} of the {named:,} members that '{reference.column.name}' refers to are "
                f"not in {reference.parent}, such as {', '.join(first)}. Check its mapping, or load them first; to "
                f"infer them, run `{command('accept', self._table.name)}` or set on_missing to infer.",
                MISSING_PARENTS_GUARD,
            )


def _orphans(reference: Reference, members: pl.DataFrame) -> pl.DataFrame:
    """Rejects the rows of a self-referencing table whose parent is neither stored nor among `members`."""
    waiting = members.filter(is_named(members.select(reference.parts)))
    wanted, _ = reference.members.business_keys(waiting.select(reference.parts))
    there = members.select(wanted.columns).unique().with_columns(there=True)
    found = wanted.join(there, on=wanted.columns, how="left", nulls_equal=True, maintain_order="left")["there"]
    return reference.rejected(waiting.filter(found.is_null()))


def quoted_key(rows: pl.DataFrame, fields: list[str], hidden: bool) -> pl.Expr:
    """A key as a message gives it."""
    if hidden:
        return pl.lit("(hidden)")
    texts = (pl.col(f).bin.encode("hex") if rows.schema[f] == pl.Binary else pl.col(f).cast(pl.String) for f in fields)
    return pl.concat_str((pl.format("'{}'", text).fill_null("NULL") for text in texts), separator=" + ")
