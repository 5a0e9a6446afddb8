"""The part of a table's definition that the warehouse shows: its columns, keys and audit names."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from metaflow_dagster.errors import Held, command
from metaflow_dagster.frames.names import value_field
from metaflow_dagster.ledger.ledger import Ledger
from metaflow_dagster.merge.unchanged import DIGITS
from metaflow_dagster.metadata.column_types import BIGINT, BOOLEAN, TEXT, TIMESTAMP, ColumnType
from metaflow_dagster.metadata.specs import ColumnSpec, TableSpec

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
    "fingerprint": ColumnType("decimal", precision=DIGITS),
}
FILE = "file"  # in place of the kind of load, for a file target
VERSION_ROLES = ("valid_from", "valid_to", "is_current")


@dataclass(frozen=True)
class StoredLayout:
    """A table's columns, keys and audit names, as the ledger stores them.

    Plain JSON values, and columns as fields. The names here are part of the stored format.
    """

    load: str
    types: dict[str, str]  # also of columns that are no longer mapped
    key: list[str]
    surrogate: str | None
    tracked: list[str]
    references: dict[str, str]
    audit: dict[str, str]  # role: column
    view: bool
    comments: str  # a fingerprint
    adopted: bool = False  # a `merge` that had rows before its first load, which later loads may have written over
    adopted_until: str | None = None  # deliveries before this time would rewrite adopted history
    business_key_references: list[str] | None = None  # those whose parent has no surrogate key; None in format 1
    hashed: bool = False  # the surrogate key is a hash of the business key

    @property
    def versioned(self) -> bool:
        return "valid_from" in self.audit

    @property
    def has_numbered_key(self) -> bool:
        """Whether each row has a number of its own. A hash key is the member's, and singles out no row."""
        return self.surrogate is not None and not self.hashed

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
            business_key_references=self.business_key_references and sorted(map(new, self.business_key_references)),
        )

    def with_parents_renamed(self, renamed: Mapping[str, str]) -> "StoredLayout":
        names = {former.casefold(): name.casefold() for former, name in renamed.items()}
        return replace(self, references={field: names.get(parent, parent) for field, parent in self.references.items()})


def layout_of(
    spec: TableSpec,
    columns: Sequence[ColumnSpec],
    audit: Mapping[str, str],
    old: StoredLayout | None,
    business_key_references: Sequence[str],
) -> StoredLayout:
    """Gives the layout that `old` becomes with these columns, which have types and include the surrogate key."""
    named = {value_field(column.name): column for column in columns}
    tracked = [name for name, column in named.items() if column.scd == 2 and not column.key]
    key = [name for name, column in named.items() if column.key == "business"]
    unmapped = (old and old.business_key_references) or ()
    versioned = spec.versioned or bool(old and old.versioned)
    return StoredLayout(
        load=FILE if spec.target else spec.load,
        types={**(old.types if old else {}), **{name: str(column.type) for name, column in named.items()}},
        key=old.key if old and set(key) in (set(old.key), set()) else key,  # its first order orders the key book
        surrogate=next((name for name, column in named.items() if column.key == "surrogate"), None),
        hashed=spec.has_hash_key,
        tracked=tracked + [name for name in (old.tracked if old else ()) if name not in named],
        references={name: parent for name, parent in (old.references if old else {}).items() if name not in named}
        | {name: column.references.casefold() for name, column in named.items() if column.references},
        audit={role: audit[role] for role in AUDIT_TYPES if role in audit and (versioned or role not in VERSION_ROLES)},
        view=versioned or spec.has_deletes,
        comments=_fingerprint([spec.description, *(f"{n}={c.description}" for n, c in named.items() if c.description)]),
        adopted=bool(old and old.adopted),
        adopted_until=old.adopted_until if old else None,
        business_key_references=sorted([*business_key_references, *(name for name in unmapped if name not in named)]),
    )


def _fingerprint(texts: list[str]) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:12] if any(texts) else ""


def is_lost(spec: TableSpec, ledger: Ledger) -> bool:
    """Whether the ledger knows the table, and the warehouse no longer has it."""
    layout = ledger.history(spec.name).layout
    return bool(layout and layout["load"] != FILE and not spec.target) and ledger.warehouse.describe(spec.name) is None


def refuse_if_lost(spec: TableSpec, ledger: Ledger) -> None:
    """Holds a table that the ledger knows and the warehouse no longer has."""
    if is_lost(spec, ledger):
        raise Held(
            f"{spec.name} has been loaded before, and is no longer in the warehouse. Restore it, or rebuild it with "
            f"`{command('reload', spec.name)}`."
        )
