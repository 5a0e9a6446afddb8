"""What the ledger remembers of a table's design, to tell a safe change of the metadata from one that loses data."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from metaflow_dagster.errors import Held, command
from metaflow_dagster.frames.names import value_field
from metaflow_dagster.ledger.ledger import Ledger
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.column_types import BIGINT, BOOLEAN, TEXT, TIMESTAMP, ColumnType
from metaflow_dagster.metadata.specs import ColumnSpec, DatasetSpec, TableSpec
from metaflow_dagster.metadata.type_names import parse_type

AUDIT_TYPES = {
    "inserted": TIMESTAMP,
    "last_updated": TIMESTAMP,
    "row_hash": TEXT,
    "load_id": BIGINT,
    "is_deleted": BOOLEAN,
    "is_inferred": BOOLEAN,
    "valid_from": TIMESTAMP,
    "valid_to": TIMESTAMP,
    "is_current": BOOLEAN,
}
FILE = "file"  # in place of the kind of load, for a file target
VERSION_ROLES = ("valid_from", "valid_to", "is_current")


@dataclass(frozen=True)
class StoredLayout:
    """Plain JSON values, and columns as fields. The names here are part of the stored format."""

    load: str
    types: dict[str, str]  # also of columns that are no longer mapped
    key: list[str]
    surrogate: str | None
    tracked: list[str]
    references: dict[str, str]
    audit: dict[str, str]  # role: column
    view: bool
    comments: str  # a fingerprint
    adopted_until: str | None = None  # deliveries before this time would rewrite adopted history

    @property
    def versioned(self) -> bool:
        return "valid_from" in self.audit

    def stored(self) -> dict[str, Any]:
        return dict(vars(self))

    def renamed(self, fields: Mapping[str, str]) -> "StoredLayout":
        def new(name: str) -> str:
            return fields.get(name, name)

        return replace(
            self,
            types={new(name): kind for name, kind in self.types.items()},
            key=[new(name) for name in self.key],
            surrogate=self.surrogate and new(self.surrogate),
            tracked=[new(name) for name in self.tracked],
            references={new(name): parent for name, parent in self.references.items()},
        )


def layout_of(
    spec: TableSpec, columns: Sequence[ColumnSpec], audit: Mapping[str, str], old: StoredLayout | None
) -> StoredLayout:
    """`columns` have types, and include the surrogate key."""
    named = {value_field(column.name): column for column in columns}
    tracked = [name for name, column in named.items() if column.scd == 2 and not column.key]
    key = [name for name, column in named.items() if column.key == "business"]
    versioned = spec.versioned or bool(old and old.versioned)
    return StoredLayout(
        load=FILE if spec.target else spec.load,
        types={**(old.types if old else {}), **{name: str(column.type) for name, column in named.items()}},
        key=old.key if old and set(key) in (set(old.key), set()) else key,  # its first order orders the key book
        surrogate=next((name for name, column in named.items() if column.key == "surrogate"), None),
        tracked=tracked + [name for name in (old.tracked if old else ()) if name not in named],
        references={name: parent for name, parent in (old.references if old else {}).items() if name not in named}
        | {name: column.references.casefold() for name, column in named.items() if column.references},
        audit={role: audit[role] for role in AUDIT_TYPES if versioned or role not in VERSION_ROLES},
        view=versioned or spec.has_deletes,
        comments=_fingerprint([spec.description, *(f"{n}={c.description}" for n, c in named.items() if c.description)]),
        adopted_until=old.adopted_until if old else None,
    )


def _fingerprint(texts: list[str]) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:12] if any(texts) else ""


def refuse_losses(spec: TableSpec, old: StoredLayout, new: StoredLayout, reloading: bool) -> None:
    def refuse(change: str, why: str) -> Held:
        return Held(f"{spec.place}: {spec.name} {change}, which {why}. Change it back, or load into a new table.")

    if old.load != new.load and not (old.load in ("replace", "consolidate") and new.load != "merge"):
        raise refuse(f"was loaded by {old.load} and is now {new.load}", "would lose or double stored rows")
    if new.load == "merge" and set(old.key) != set(new.key):
        raise refuse(f"had the business key {_listed(old.key)} and now has {_listed(new.key)}", "would mix up members")
    if old.surrogate and old.surrogate != new.surrogate:
        raise refuse(f"no longer has the surrogate key {_listed([old.surrogate])}", "would strand references to it")
    if dropped := [name for name in old.tracked if name not in new.tracked]:
        raise refuse(f"kept the history of {_listed(dropped)} and no longer does", "would overwrite that history")
    moved = [name for name in old.types if old.references.get(name) != new.references.get(name)]
    if moved and not reloading:
        parent = old.references.get(moved[0])
        raise Held(
            f"{spec.place}: what {_listed(moved[:1])} of {spec.name} refers to has changed, but its rows hold "
            f"{f'keys of {parent}' if parent else 'plain values'}. Change it back, or run "
            f"`{command('reload', spec.name)}`."
        )


def _listed(fields: Sequence[str]) -> str:
    return ", ".join(f"'{name[1:]}'" for name in fields)


def known_layout(table: str, ledger: Ledger) -> StoredLayout | None:
    """None unless it was last loaded into the warehouse."""
    stored = ledger.history(table).layout
    return StoredLayout(**stored) if stored and stored["load"] != FILE else None


def refuse_if_lost(spec: TableSpec, ledger: Ledger) -> None:
    if not spec.target and known_layout(spec.name, ledger) and ledger.warehouse.describe(spec.name) is None:
        raise Held(
            f"{spec.name} has been loaded before, and is no longer in the warehouse. Restore it, or rebuild it with "
            f"`{command('reload', spec.name)}`."
        )


def design_is_current(spec: TableSpec, catalog: Catalog, ledger: Ledger) -> bool:
    """Whether the metadata asks for no change to a table that has been loaded."""
    if spec.target or not (old := known_layout(spec.name, ledger)):
        return True
    typed = [replace(column, type=kind) for column in spec.columns if (kind := _type(column, old))]
    new = layout_of(spec, typed, catalog.settings.audit_columns, old)
    return replace(new, tracked=sorted(new.tracked)) == replace(old, tracked=sorted(old.tracked))


def _type(column: ColumnSpec, layout: StoredLayout) -> ColumnType | None:
    stored = layout.types.get(value_field(column.renamed_from or "")) or layout.types.get(value_field(column.name))
    return column.type or (parse_type(stored) if stored else None)


_TABLE = ("where", "deletes_missing", "deletes_where", "changed_at", "source_table")
_COLUMN = ("key", "scd", "expression", "formats", "references", "on_missing", "as_of")
_DATASET = (
    "query",
    "delimiter",
    "quote",
    "encoding",
    "header",
    "skip_rows",
    "skip_footer",
    "sheet",
    "decimal",
    "null_values",
    "timezone",
)


def mapping_fingerprint(spec: TableSpec) -> str:
    """Defaults are left out, so that a release that adds a setting does not change it. So is a column's type, and a
    column goes by its former name, since widening and renaming change no value."""
    columns = sorted(_column(column) for column in (*spec.columns, *spec.rules))
    parts = [_settings(spec, _TABLE), _settings(spec.dataset, _DATASET) if spec.dataset else "", *columns]
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:12]


def _column(column: ColumnSpec) -> str:
    source = " + ".join("|".join(map(str, alternatives)) for alternatives in column.source)
    return f"{(column.renamed_from or column.name).casefold()} {source} {_settings(column, _COLUMN)}"


def _settings(spec: TableSpec | ColumnSpec | DatasetSpec, names: tuple[str, ...]) -> str:
    defaults = type(spec)  # a dataclass keeps them as its own attributes
    return ",".join(f"{name}={getattr(spec, name)}" for name in names if getattr(spec, name) != getattr(defaults, name))
