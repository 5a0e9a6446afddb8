"""Reads a home's metadata_seeds folder."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from metaflow_dagster.errors import MetadataError, Problem
from metaflow_dagster.metadata.assembly import assemble
from metaflow_dagster.metadata.check_rows import CheckSpec, check_specs, checks_by_table
from metaflow_dagster.metadata.column_rows import ColumnRows, custom_types
from metaflow_dagster.metadata.dataset_rows import dataset_specs, with_own_query
from metaflow_dagster.metadata.problems import Problems
from metaflow_dagster.metadata.secrets import public_options, safe_url
from metaflow_dagster.metadata.seed_files import CHECKS, COLUMNS, DATA_TYPES, DATASETS, FOLDER, TABLES, VIEWS
from metaflow_dagster.metadata.seed_rows import Row, read_rows
from metaflow_dagster.metadata.settings import Settings, SettingsFile, settings_from
from metaflow_dagster.metadata.specs import DatasetSpec, TableSpec
from metaflow_dagster.metadata.table_rows import table_specs
from metaflow_dagster.metadata.variables import Variables
from metaflow_dagster.metadata.views import ViewQueries, ViewSpec, view_specs
from metaflow_dagster.metadata.wildcards import is_wildcard


@dataclass(frozen=True)
class Seeds:
    """A home's parsed seeds, before `schema.*` rows are expanded and tables get their columns."""

    settings: Settings
    datasets: Mapping[str, DatasetSpec]
    tables: tuple[TableSpec, ...]  # the rows of tables.csv, as yet without columns
    columns: ColumnRows = field(repr=False, compare=False)
    fingerprint: str  # changes with what the seeds say; no secret goes into it
    checks: tuple[CheckSpec, ...] = ()  # the rows of checks.csv
    views: tuple[ViewSpec, ...] = ()

    @property
    def wildcards(self) -> tuple[TableSpec, ...]:
        """The `schema.*` rows whose tables have to be found in a dataset."""
        return tuple(table for table in self.tables if is_wildcard(table.name) and table.dataset)


def read_seeds(home: Path, variables: Variables | None = None) -> Seeds:
    """Reads and parses all the seeds, or raises `MetadataError`.

    The error also lists the problems that building the catalog would find, so that the user sees all at once.
    """
    if not (home / FOLDER).is_dir():
        remedy = "Go to a home folder, name one with --home, or make one with `mfd init`."
        raise MetadataError([Problem(str(home / FOLDER), f"there is no such folder. {remedy}")])
    problems = Problems()
    file = SettingsFile(home, problems, variables)
    settings = settings_from(file, home)
    files = [read_rows(home, seed, problems) for seed in (DATASETS, TABLES, COLUMNS, DATA_TYPES, CHECKS, VIEWS)]
    if not file.readable or None in files:  # stop here, or every row that refers to that file would be reported
        for row in (row for rows in files if rows for row in rows if row.seed is not COLUMNS):
            row.values(problems)
        problems.raise_any()
    seeds = _parse_seeds(settings, [rows or [] for rows in files], problems)
    if problems:
        views = ViewQueries(seeds.views, settings)
        tables, _ = assemble(settings, seeds.tables, seeds.columns, views, {}, problems)
        checks_by_table(seeds.checks, views, tables, seeds.wildcards, settings, problems)
    problems.raise_any()
    return seeds


def fingerprint(values: Iterable[object]) -> str:
    return hashlib.sha256(ascii(list(values)).encode()).hexdigest()


def _parse_seeds(settings: Settings, files: Sequence[Sequence[Row]], problems: Problems) -> Seeds:
    """Turns the rows of all the files into specs, and fingerprints them with their queries and the settings."""
    dataset_rows, table_rows, column_rows, type_rows, check_rows, view_rows = files
    datasets = dataset_specs(dataset_rows, settings, problems)
    tables = tuple(with_own_query(t, settings.home, problems) for t in table_specs(table_rows, datasets, problems))
    columns = ColumnRows(column_rows, custom_types(type_rows, problems), problems)
    checks = check_specs(check_rows, settings, problems)
    views = view_specs(view_rows, settings, problems)
    cells = [[sorted({**row.cells, **row.extras}.items()) for row in rows] for rows in files]
    queries = [dataset.query for table in tables for dataset in table.datasets]
    queries += [query for check in checks for query in (check.sql, check.equals)]
    queries += [view.sql for view in views]
    return Seeds(
        settings,
        datasets,
        tables,
        columns,
        fingerprint([cells, queries, _settings_without_secrets(settings)]),
        checks,
        views,
    )


def _settings_without_secrets(settings: Settings) -> list[object]:
    """Lists the settings that go into the seeds' fingerprint, with secrets masked."""
    connections = [
        (c.name, safe_url(c.url), public_options(c.options), c.active) for c in settings.connections.values()
    ]
    urls = [safe_url(url) for url in settings.urls]
    return [urls, connections, settings.schedule, settings.audit_columns, settings.row_hash, settings.executor]
