"""Finds the tables whose files or seeds have changed, and have stopped changing."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from hashlib import sha256

import dagster as dg

from metaflow_dagster.datasets.stores.base import SourceFile
from metaflow_dagster.errors import MetaflowError
from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.secrets import safe_url
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.orchestration.asset_specs import source_key
from metaflow_dagster.orchestration.names import Names
from metaflow_dagster.orchestration.resources import Listing
from metaflow_dagster.orchestration.sensing.cursor import Cursor

QUIET_SECONDS = 3  # by the sensor's clock, so a store's own may be wrong


@dataclass
class Changes:
    settled: dict[str, str] = field(default_factory=dict)  # table to its new mark
    unready: set[str] = field(default_factory=set)  # still changing, or could not be listed
    arrivals: dict[str, list[SourceFile]] = field(default_factory=dict)  # of settled tables whose files changed
    errors: list[str] = field(default_factory=list)


def digest(*parts: object) -> str:
    return sha256(repr(parts).encode()).hexdigest()[:12]


def seed_marks(catalog: Catalog) -> dict[str, str]:
    """For each active table, a mark of all in the seeds that its load depends on."""
    shared = safe_url(catalog.settings.warehouse), dict(catalog.settings.audit_columns)
    return {table.name: digest(shared, _meaning(table)) for table in catalog.select(())}


def find_changes(catalog: Catalog, marks: Mapping[str, str], listing: Listing, cursor: Cursor, now: float) -> Changes:
    changes = Changes()
    for name, seeds in marks.items():
        try:
            files = listing(catalog.tables[name]) if _has_files(catalog.tables[name]) else []
        except MetaflowError as error:
            changes.unready.add(name)
            changes.errors.append(str(error))
            continue
        listed = digest([(file.path, file.signature) for file in files])
        mark = seeds + listed
        if mark == cursor.seen.get(name):
            cursor.changing.pop(name, None)
        elif _is_quiet(name, mark, cursor, now):
            changes.settled[name] = mark
            if files and not cursor.seen.get(name, "").endswith(listed):
                changes.arrivals[name] = files
        else:
            changes.unready.add(name)
    return changes


def arrivals(changes: Changes, catalog: Catalog, names: Names) -> list[dg.AssetMaterialization]:
    """New files, as events of the external assets that stand for the sources."""
    sources = {source_key(catalog.tables[name], catalog, names): files for name, files in changes.arrivals.items()}
    return [
        dg.AssetMaterialization(
            key,
            metadata={
                "files": len(files),
                "bytes": sum(file.size for file in files),
                "latest file": max(files, key=lambda file: file.modified).path,
            },
        )
        for key, files in sources.items()
    ]


def unharvested(catalog: Catalog, wildcards: tuple[TableSpec, ...], listing: Listing) -> list[str]:
    """The tables that files have come for, and that the repository does not know yet, or not by these spellings."""
    known = {name.casefold(): table for name, table in catalog.tables.items()}
    found: set[str] = set()
    for wildcard in filter(_has_files, wildcards):
        try:
            names = {wildcard.name[:-1] + file.parameters["table"] for file in listing(wildcard)}
        except MetaflowError:
            continue  # its tables report the same error
        spellings = Counter(map(str.casefold, names))
        for name in names:
            table = known.get(name.casefold())
            if not table or (
                table.place == wildcard.place and spellings[name.casefold()] != (len(table.case_collisions) or 1)
            ):
                found.add(name)
    return sorted(found)


def _is_quiet(name: str, mark: str, cursor: Cursor, now: float) -> bool:
    last, since = cursor.changing.get(name, ("", now))
    if last != mark:
        cursor.changing[name] = mark, now
        return False
    return now - since >= QUIET_SECONDS


def _has_files(table: TableSpec) -> bool:
    dataset = table.dataset
    return table.active and dataset is not None and dataset.holds_files and dataset.connection.active


def _meaning(value: object) -> object:
    """A spec without its line numbers, which move when another table is edited, and without secrets."""
    if is_dataclass(value):
        return [_meaning(getattr(value, each.name)) for each in fields(value) if each.compare and each.repr]
    return [_meaning(item) for item in value] if isinstance(value, tuple) else value
