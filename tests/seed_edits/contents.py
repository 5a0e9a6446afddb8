"""Compares what an edited home holds with what a fresh home holds.

Members, values, intervals and references must be the same. A reference is compared by its parent's business key and
the start of the version. These may differ, as docs/changing.md says:

- Key numbers, and the audit columns that tell of the load.
- A column that has left the seeds stays, and so do versions that differ only in it.
- A table whose last type 2 column has left keeps its versions. Its last ones are compared.
- A member that the files no longer give stays, deleted or inferred.
- A member that was inferred for a `replace` table's earlier delivery. One home may have passed that over as outdated.
- Whether a sale became -1 or was rejected, if its part is in some deliveries only: that depends on their order.
  So does whether the parent has its row of -1.
- Where input is gone, a value or a delete that follows from an earlier delivery.
"""

from collections import Counter, defaultdict
from decimal import Decimal, InvalidOperation

import polars as pl

_OF_THE_LOAD = ("inserted", "last_updated", "row_hash", "fingerprint", "load_id")
_FLAGS = ("is_deleted", "is_inferred", "is_current")
_INTERVAL = ("valid_from", "valid_to")


def read_tables(home):
    """Give the catalog, and the rows of each table and of its view of current rows, if it has one."""
    with home.loader() as loader:
        warehouse, rows = loader.ledger.warehouse, {}
        for name, spec in loader.catalog.tables.items():
            if spec.target:
                path = home.path / spec.target.path
                rows[name] = pl.read_csv(path, infer_schema=False).to_dicts() if path.exists() else []
            elif warehouse.describe(name):
                for each in [name, *[f"{name}_current"] * (spec.versioned or spec.has_deletes)]:
                    rows[each] = pl.concat(warehouse.query(f"select * from {each}")).to_dicts()
        return loader.catalog, rows


class Contents:
    """One home's rows, in a form that does not depend on key numbers. `fresh` says which columns count."""

    def __init__(self, catalog, rows, fresh):
        self.catalog, self.rows, self.fresh = catalog, rows, fresh
        self.audit = catalog.settings.audit_columns
        self._members = {}

    def values(self, table, row):
        spec = self.catalog.table(table)
        hidden = {*self.audit.values(), spec.surrogate_key and spec.surrogate_key.name}
        parents = {column.name: column.references for column in spec.references}
        if table.startswith("stg."):  # an inferred type is never narrowed again, so 5 may have become '5'
            row = {name: _as_text(value) for name, value in row.items()}
        declared = [column.name for column in spec.columns]
        names = dict.fromkeys([*declared, *next(iter(self.fresh.get(table, ())), ())])
        return {
            name: self.parent(parents[name], row[name]) if name in parents else row.get(name, "no such column")
            for name in names
            if name not in hidden
        }

    def parent(self, table, held):
        """Give the business key and the version's start of the row that a reference holds the key of."""
        spec = self.catalog.table(table)
        column = (spec.surrogate_key or spec.business_key[0]).name
        for key, versions in self.members(table).items():
            for version in versions:
                if any(row[column] == held for row in version["rows"]):
                    timed = spec.surrogate_key and spec.versioned and self.is_real(table, key)
                    return "unknown" if held == -1 else (key, str(version["valid_from"])[5:] if timed else None)
        assert held is None, f"nothing in {table} has the key {held!r}"
        return None

    def is_real(self, table, key):
        """Whether the fresh home has a delivered row of this member."""
        fresh = self if self.rows is self.fresh else Contents(self.catalog, self.fresh, self.fresh)
        return any(not version["is_inferred"] for version in fresh.members(table).get(key, ()))

    def members(self, table):
        """Give each member's versions, by business key."""
        if table not in self._members:
            spec, members = self.catalog.table(table), defaultdict(list)
            for row in sorted(self.rows.get(table, ()), key=lambda row: row.get(self.audit["valid_from"]) or 0):
                values = self.values(table, row)
                key = tuple(_member(values[column.name]) for column in spec.business_key)
                audit = {role: row.get(self.audit[role]) for role in (*_FLAGS, *_INTERVAL)}
                self._add_version(table, members[key], {"values": values, **audit, "rows": [row]})
            self._members[table] = members
        return self._members[table]

    def _add_version(self, table, versions, version):
        last = versions[-1] if versions else None
        if not self.catalog.table(table).versioned and version["valid_from"]:  # its last type 2 column has left
            rows = [*(last["rows"] if last else ()), *version["rows"]]
            versions[:] = [version | dict.fromkeys([*_INTERVAL, "is_current"]) | {"rows": rows}]
            return
        if last and last["values"] == version["values"] and last["valid_to"] == version["valid_from"]:
            known = {
                *version["values"],
                *self.audit.values(),
                getattr(self.catalog.table(table).surrogate_key, "name", 0),
            }
            before, after = last["rows"][-1], version["rows"][0]
            if any(before[name] != after[name] for name in set(after) - known):
                last |= version | {"valid_from": last["valid_from"], "rows": [*last["rows"], after]}
                return
        versions.append(version)


def _as_text(value):
    try:
        return str(Decimal(str(value)).normalize())
    except InvalidOperation:
        return str(value)


def _member(value):
    return value[0] if isinstance(value, tuple) else value


def differences(story, ours, theirs):
    """List how the tables of `story`, which are `ours`, differ from a fresh home's."""
    (catalog, rows), (_, fresh_rows) = ours, theirs
    edited, fresh = Contents(catalog, rows, fresh_rows), Contents(catalog, fresh_rows, fresh_rows)
    for name, spec in catalog.tables.items():
        yield from _key_faults(edited, spec)
        if name.startswith("stg.") and (story.undone or story.archived):  # it has the files that the others lack
            continue
        if story.lost_history(name):
            yield from _present_differences(edited, fresh, spec, story.sales_that_depend_on_order())
        elif any(column.on_missing in ("unknown", "reject") for column in spec.references):
            yield from _row_differences(edited, fresh, spec, story.sales_that_depend_on_order())
        elif spec.load == "merge":
            yield from _member_differences(edited, fresh, name)
        else:
            yield from _row_differences(edited, fresh, spec)


def _key_faults(edited, spec):
    rows, audit = edited.rows.get(spec.name, []), edited.audit
    if (key := spec.surrogate_key) and len({row[key.name] for row in rows} - {None}) < len(rows):
        yield f"{spec.name} has a surrogate key twice, or NULL"
    if (view := edited.rows.get(f"{spec.name}_current")) is not None:
        current = [row for row in rows if not row[audit["is_deleted"]] and row.get(audit["is_current"], True)]
        if Counter(map(repr, view)) != Counter(map(repr, current)):
            yield f"{spec.name}_current has {view}, and not {current}"
    for name in set(next(iter(edited.fresh.get(spec.name, ())), ())) & {audit[role] for role in _OF_THE_LOAD}:
        if any(name not in row for row in rows):
            yield f"{spec.name} has no {name}"


def _member_differences(edited, fresh, table):
    ours, theirs = edited.members(table), fresh.members(table)
    may_lack_inferred = any(edited.catalog.table(name).load == "replace" for name in edited.catalog.children(table))
    for key in {*ours, *theirs}:
        got, wanted = ([_shown(version) for version in members.get(key, ())] for members in (ours, theirs))
        if any(_is_unknown_member(contents, table, key) for contents in (edited, fresh)):
            continue
        if fresh.is_real(table, key):
            if got != wanted:
                yield f"{table} {key}:\n    has   {got}\n    fresh {wanted}"
        elif (wanted and not got and not may_lack_inferred) or not _is_placeholder(ours.get(key, [])):
            yield f"{table} {key} should be inferred or deleted:\n    has   {got}\n    fresh {wanted}"


def _present_differences(edited, fresh, spec, depend_on_order):
    """The fresh home lacks the input that is gone, so ours may have more rows, and other first or carried-on values."""
    from_the_past = {"note", *(column.name for column in spec.columns if column.scd == 0)}
    left_out = depend_on_order if any(c.on_missing in ("unknown", "reject") for c in spec.references) else ()

    of_later_sources = {column.name for column in spec.columns if column.from_source}
    held = spec.surrogate_key or next(iter(spec.business_key), None)

    def present(contents):
        audit, rows = contents.audit, contents.rows.get(spec.name, ())
        rows = (row for row in rows if not (held and row[held.name] == -1))
        live = (row for row in rows if not (row.get(audit["is_deleted"]) or row.get(audit["is_inferred"])))
        current = (row for row in live if row.get(audit["is_current"], True) and row.get("id") not in left_out)
        values = (contents.values(spec.name, row) for row in current)
        return Counter(tuple((n, _member(v)) for n, v in each.items() if n not in from_the_past) for each in values)

    if spec.name == "dw.rate" and max(present(edited).values(), default=0) > 1:
        yield f"{spec.name} has a row twice: {present(edited)}"
    ours = present(edited)
    not_carried_on = Counter(tuple((n, None if n in of_later_sources else v) for n, v in row) for row in ours)
    missing = present(fresh) - (ours | not_carried_on)
    if missing := [row for row in missing if not _deleted_by_the_past(edited, spec, dict(row))]:
        yield f"{spec.name} lacks present rows:\n    fresh {list(missing)}\n    has   {list(present(edited))}"


def _deleted_by_the_past(edited, spec, fresh_row):
    """Whether only a later source gives this member now, and we deleted it since the first source once had it."""
    if not spec.later_sources:
        return False
    of_the_first = (fresh_row.get(column.name) for column in spec.columns if not (column.key or column.from_source))
    versions = edited.members(spec.name).get(tuple(fresh_row[column.name] for column in spec.business_key))
    return all(value is None for value in of_the_first) and bool(versions) and versions[-1]["is_deleted"]


def _shown(version):
    interval = [str(version[role])[5:] for role in _INTERVAL if version[role]]
    return version["values"], *interval, *(flag for flag in _FLAGS if version[flag])


def _is_unknown_member(contents, table, key):
    spec = contents.catalog.table(table)
    column = (spec.surrogate_key or spec.business_key[0]).name
    return any(row[column] == -1 for version in contents.members(table).get(key, ()) for row in version["rows"])


def _is_placeholder(versions):
    """Whether a member says nothing of any time: it is inferred, or it is deleted and was never in force."""
    return len(versions) <= 1 and all(
        version["is_inferred"] or (version["is_deleted"] and version["valid_from"] == version["valid_to"])
        for version in versions
    )


def _row_differences(edited, fresh, spec, but_ids=()):
    def counted(contents):
        rows = contents.rows.get(spec.name, ())
        live = (row for row in rows if spec.load != "merge" or not row[contents.audit["is_deleted"]])
        return Counter(tuple(contents.values(spec.name, row).items()) for row in live if row.get("id") not in but_ids)

    got, wanted = counted(edited), counted(fresh)
    if got != wanted:
        extra, missing = ([*map(dict, rows.elements())] for rows in (got - wanted, wanted - got))
        yield f"{spec.name}:\n    has   {extra}\n    fresh {missing}"
