"""Drafts seeds for one source, and adds them to the home only if the result is valid."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from metaflow_dagster.errors import MetadataError, Refused, UsageError
from metaflow_dagster.home.discovery.draft import DeclaredDataset, Draft, Row, SeedRows, seed_rows
from metaflow_dagster.home.discovery.naming import UniqueNames
from metaflow_dagster.home.discovery.source_location import SourceLocation, locate
from metaflow_dagster.home.seed_edits import add_rows, edit_rows, write_atomically
from metaflow_dagster.metadata.catalog import build_catalog
from metaflow_dagster.metadata.problems import Problems
from metaflow_dagster.metadata.secrets import safe_url
from metaflow_dagster.metadata.seed_files import DATASETS, FOLDER, TABLES
from metaflow_dagster.metadata.seed_rows import read_rows
from metaflow_dagster.metadata.seeds import Seeds, read_seeds
from metaflow_dagster.metadata.settings import Settings, read_settings
from metaflow_dagster.metadata.specs import TableSpec

_SETTINGS = "settings.toml"
_SEEDS = ("datasets.csv", "tables.csv", "columns.csv", "views.csv")
_NOT_OPTIONS = ("dataset", "path", "connection", "description", "asset")


@dataclass(frozen=True)
class DraftedTable:
    """One table's line in the report of `mfd discover`."""

    table: str
    load: str
    columns: int
    business_key: tuple[str, ...]
    parents: tuple[str, ...]


@dataclass(frozen=True)
class Drafted:
    """The result of `mfd discover`."""

    tables: tuple[DraftedTable, ...]
    notes: tuple[str, ...]  # what was left out or guessed, and what is still to do


def discover(home: Path, source: str, star: Sequence[str] | None = None, vault: bool = False) -> Drafted:
    """Drafts a copy of the source, or else a star or a vault.

    `source` is a folder, a file, a database file, a URL, or the name of a connection. `star` names the source's tables
    that are to be facts; if it is empty, they are chosen.
    """
    seeds = _existing_seeds(home)
    settings = seeds.settings if seeds else read_settings(home)
    location, existing = locate(settings, source), _existing_tables(seeds)
    wants_model = star is not None or vault
    if star is not None and vault:
        raise UsageError("Give --star or --vault. To have both, draft one after the other: they share their staging.")
    if wants_model and location.connection.kind != "database":
        raise UsageError(f"A star or a vault is drafted from a database's keys, and {safe_url(source)} holds files.")
    draft = _draft(location, [] if wants_model else existing, _unused_datasets(home, seeds))
    if not draft.tables and not draft.notes:
        raise UsageError(f"{safe_url(source)} has no table, and no file of data. Give another source.")
    rows = (
        _model_rows(draft, star, location.connection.name, settings, seeds)
        if wants_model
        else _copy_rows(draft, location, settings, seeds, existing)
    )
    if rows.tables:
        _write(home, location, rows, seeds)
    if rows.tables and location.variable:
        draft.notes.append(f"No secret was written down. Set {location.variable} in the environment or in .env.")
    return Drafted(tuple(_summaries(rows)), tuple(draft.notes))


def _copy_rows(
    draft: Draft, location: SourceLocation, settings: Settings, seeds: Seeds | None, existing: list[TableSpec]
) -> SeedRows:
    """Makes the seed rows for a plain copy of the source."""
    if location.connection.kind == "database":
        from metaflow_dagster.home.discovery.from_database import column_notes

        draft.notes += column_notes(draft.tables)
    return seed_rows(draft, location.connection.name, settings, seeds, UniqueNames(table.name for table in existing))


def _model_rows(
    draft: Draft, star: Sequence[str] | None, connection: str, settings: Settings, seeds: Seeds | None
) -> SeedRows:
    """Makes the seed rows for a star or, if `star` is None, a vault."""
    from metaflow_dagster.home.discovery.modelling import model_rows
    from metaflow_dagster.home.discovery.star import draft_star
    from metaflow_dagster.home.discovery.vault import draft_vault

    if star is None:
        return model_rows(draft, draft_vault, "vault", connection, settings, seeds)
    return model_rows(draft, partial(draft_star, named=star), "dw", connection, settings, seeds)


def _existing_seeds(home: Path) -> Seeds | None:
    """Reads the seeds, if there are any. They may be only a datasets.csv, written to declare some options."""
    if not any((home / FOLDER / name).exists() for name in _SEEDS):
        return None
    if (tables := home / TABLES.place).exists() or not (home / DATASETS.place).exists():
        return read_seeds(home)
    write_atomically(tables, b"")
    try:
        return read_seeds(home)
    finally:
        tables.unlink()


def _unused_datasets(home: Path, seeds: Seeds | None) -> list[DeclaredDataset]:
    """Lists the file datasets that no table reads or writes. Their options apply to the files that they match."""
    if seeds is None:
        return []
    used = {
        dataset.name for table in seeds.tables for dataset in (*table.datasets, table.target, table.publish) if dataset
    }
    rows = {row.cells["dataset"]: row.cells for row in read_rows(home, DATASETS, Problems()) or ()}
    return [
        DeclaredDataset(dataset, {name: cell for name, cell in rows[dataset.name].items() if name not in _NOT_OPTIONS})
        for dataset in seeds.datasets.values()
        if dataset.holds_files and dataset.name not in used
    ]


def _existing_tables(seeds: Seeds | None) -> list[TableSpec]:
    """Lists the tables and wildcards in the seeds.

    A wildcard covers its files, but leaves a database's tables free to be drafted as dimensions.
    """
    return [*build_catalog(seeds).tables.values(), *seeds.wildcards] if seeds else []


def _draft(location: SourceLocation, existing: list[TableSpec], declared: list[DeclaredDataset]) -> Draft:
    if location.connection.kind == "database":
        from metaflow_dagster.home.discovery.from_database import draft_database

        return draft_database(location.connection, existing)
    from metaflow_dagster.home.discovery.from_files import draft_files

    return draft_files(location, existing, declared)


def _write(home: Path, location: SourceLocation, rows: SeedRows, seeds: Seeds | None) -> None:
    """Adds the rows and any new connection to the seeds.

    Raises `Refused`, changing nothing, if they are then invalid.
    """
    settings = home / FOLDER / _SETTINGS
    with _all_or_nothing(home, rows.files) as before:
        if location.url:  # at first without its variable, which may not be set yet
            _add_connection(
                settings, before[settings], location, safe_url(location.connection.url) if location.variable else None
            )
        declared = seeds.datasets if seeds else {}
        lines = {int(declared[name].place.rpartition(":")[2]): cells for name, cells in rows.options.items() if cells}
        edit_rows(home, DATASETS.file, lines)
        for name, added in zip(_SEEDS, (rows.datasets, rows.tables, rows.columns, rows.views), strict=True):
            add_rows(home, name, added)
        for path, query in rows.files.items():
            write_atomically(home / path, query.encode())
        try:
            build_catalog(read_seeds(home))
        except MetadataError as error:
            raise Refused(f"The draft does not fit the seeds, so they were left as they were:\n{error}") from None
        if location.variable:
            _add_connection(settings, before[settings], location)


def _add_connection(file: Path, before: bytes | None, location: SourceLocation, masked_url: str | None = None) -> None:
    """Writes settings.toml as it was `before`, plus a section for the connection."""
    name, url = (
        json.dumps(text, ensure_ascii=False) for text in (location.connection.name, masked_url or location.url)
    )
    key = location.connection.name if location.connection.name.isascii() else name
    section = ("\n" if before else "") + f"[connections.{key}]\nurl = {url}\n"
    if before and b"\r\n" in before:
        section = section.replace("\n", "\r\n")
    write_atomically(file, (before or b"") + section.encode())


@contextmanager
def _all_or_nothing(home: Path, queries: Iterable[str]) -> Iterator[dict[Path, bytes | None]]:
    """Restores the seeds and the query files if the block raises. Yields their content so far."""
    files = [home / FOLDER / name for name in (_SETTINGS, *_SEEDS)] + [home / path for path in queries]
    before = {file: file.read_bytes() if file.exists() else None for file in files}
    try:
        yield before
    except BaseException:
        for file, content in before.items():
            if content is None:
                file.unlink(missing_ok=True)
            elif file.read_bytes() != content:
                write_atomically(file, content)
        raise


def _summaries(rows: SeedRows) -> Iterator[DraftedTable]:
    by_table: dict[str, list[Row]] = defaultdict(list)
    for row in rows.columns:
        by_table[row["table"]].append(row)
    for table in rows.tables:
        columns = by_table[table["table"]]
        key = tuple(column["column"] for column in columns if column.get("key") == "business")
        parents = tuple(dict.fromkeys(column["references"] for column in columns if "references" in column))
        yield DraftedTable(table["table"], table["load"], len(columns), key, parents)
