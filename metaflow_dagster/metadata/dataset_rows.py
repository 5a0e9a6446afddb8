"""Parses and validates datasets.csv, and reads the `.sql` files that the seeds name."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from metaflow_dagster.delimited.encodings import Undecodable, as_utf8
from metaflow_dagster.errors import suggestion
from metaflow_dagster.metadata.path_patterns import PathPattern
from metaflow_dagster.metadata.placeholders import fill_known, has_placeholders
from metaflow_dagster.metadata.problems import Problems
from metaflow_dagster.metadata.python_sources import source_file
from metaflow_dagster.metadata.seed_rows import Row, unique
from metaflow_dagster.metadata.settings import Settings
from metaflow_dagster.metadata.specs import WORKBOOK_FORMATS, ConnectionSpec, DatasetSpec, TableSpec

_FILE_OPTIONS = (
    "format", "delimiter", "quote", "escape", "comment", "encoding", "skip_rows", "skip_footer", "footer_count",
    "records", "sheet", "ready", "formulas",
)  # fmt: skip
_FORMATS_WITH = {
    "escape": ("csv",),
    "comment": ("csv", "fixed"),
    "footer_count": ("csv", "fixed", *WORKBOOK_FORMATS),
    "records": ("json",),
}


def dataset_specs(rows: Sequence[Row], settings: Settings, problems: Problems) -> dict[str, DatasetSpec]:
    """Parses the rows of datasets.csv. Returns the datasets by name."""
    connections = {name.casefold(): connection for name, connection in settings.all_connections.items()}
    specs = (_dataset(row, connections, settings.home, problems) for row in unique(rows, "dataset", problems))
    return {spec.name: spec for spec in specs}


def with_own_query(table: TableSpec, home: Path, problems: Problems) -> TableSpec:
    """Reads the table's own `.sql` file, where its dataset's path is like `sql/{table}.sql`."""

    def own(dataset: DatasetSpec | None) -> DatasetSpec | None:
        if dataset is None or dataset.query is None or not has_placeholders(dataset.path) or table.name.endswith(".*"):
            return dataset
        path = fill_known(dataset.path, table.parameters)
        return replace(dataset, query=read_query(home, path, table.place, problems))

    later = tuple(replace(source, dataset=own(source.dataset)) for source in table.later_sources)
    return replace(table, dataset=own(table.dataset), later_sources=later)


def has_valid_connection(dataset: DatasetSpec) -> bool:
    """Whether the dataset's connection is declared and valid. If not, other checks of the dataset are skipped."""
    return bool(dataset.connection.url)


def _dataset(row: Row, connections: dict[str, ConnectionSpec], home: Path, problems: Problems) -> DatasetSpec:
    values = row.values(problems)
    values.pop("dataset", None)
    values["connection"] = named_connection(row, connections, problems)
    dataset = DatasetSpec(row.cells["dataset"], extras=row.extras, place=row.place, **values)
    if has_valid_connection(dataset):
        problems.add_all(row.place, _dataset_problems(dataset, row))
    if "retention" in row.cells and dataset.format != "delta":
        problems.add(row.place, "'retention' is for the format 'delta'. Empty the cell.")
    if not dataset.holds_files and dataset.path.lower().endswith(".sql"):
        per_table = has_placeholders(dataset.path)
        return replace(dataset, query="" if per_table else read_query(home, dataset.path, row.place, problems))
    return dataset


def _dataset_problems(dataset: DatasetSpec, row: Row) -> Iterator[str]:
    if dataset.kind == "python":
        return _function_problems(dataset, row)
    if dataset.format == "delta":
        return _delta_problems(dataset, row)
    return _file_problems(dataset) if dataset.holds_files else _database_problems(dataset, row)


def named_connection(row: Row, connections: dict[str, ConnectionSpec], problems: Problems) -> ConnectionSpec:
    """Looks up the row's `connection`. An unknown one is reported, and gets an empty URL."""
    name = row.cells.get("connection", "home")
    if name.casefold() not in connections:
        nearest = suggestion(name, (connection.name for connection in connections.values()))
        remedy = nearest or " Declare it in settings.toml, under [connections.NAME]."
        problems.add(row.place, f"unknown connection '{name}'.{remedy}")
    return connections.get(name.casefold(), ConnectionSpec(name, "folder", ""))


def _file_problems(dataset: DatasetSpec) -> Iterator[str]:
    try:
        PathPattern(dataset.path)
    except ValueError as error:
        yield f"path: {error}"
    if dataset.path.lower().endswith(".sql") and not dataset.format:
        yield f"'{dataset.path}' is a query, which needs a database. Set connection to one, or to 'warehouse'."
    if re.search(r"\.py(:.*)?$", dataset.path) and not dataset.format:
        yield f"'{dataset.path}' is Python. Name one function in it, with no brackets, as in api.py:customers."
    yield from _option_problems(dataset)
    if dataset.sheet and dataset.format not in (None, *WORKBOOK_FORMATS):
        yield f"only a workbook has sheets, and the format is '{dataset.format}'. Empty one of the two cells."
    if dataset.ready and set(dataset.ready) & set("/\\"):
        yield f"ready: '{dataset.ready}' has a folder. Give only the name of the file that lies beside the data."


def _option_problems(dataset: DatasetSpec) -> Iterator[str]:
    delimiter = dataset.delimiter or ""
    if delimiter and dataset.quote and dataset.quote in delimiter:
        yield f"'{dataset.quote}' is both the delimiter and the quote. Change one."
    if dataset.escape and dataset.escape == dataset.quote:
        yield "a doubled quote needs no escape: it is always read as one quote. Empty the cell."
    if dataset.escape and dataset.escape in delimiter:
        yield f"'{dataset.escape}' is both the delimiter and the escape. Change one."
    if dataset.comment and dataset.comment in (delimiter, dataset.quote):
        yield f"comment: a record may start with '{dataset.comment}' too. Change it."
    if dataset.footer_count and dataset.skip_footer == 0:
        yield "footer_count reads the footer, and skip_footer says that there is none. Empty one of the two cells."
    for name, formats in _FORMATS_WITH.items():
        if getattr(dataset, name) and dataset.format not in (None, *formats):
            yield f"'{name}' is not for the format '{dataset.format}'. Empty one of the two cells."


def _delta_problems(dataset: DatasetSpec, row: Row) -> Iterator[str]:
    if dataset.kind != "delta":
        yield f"a Delta table lies in a folder, Azure or S3, and '{dataset.connection.name}' is none of them."
    for name in (name for name in _FILE_OPTIONS if name in row.cells and name != "format"):
        yield f"'{name}' is not for the format 'delta'. Empty the cell."
    try:
        if PathPattern(dataset.path).dated or set(dataset.path) & set("*?"):
            yield f"path: '{dataset.path}' has a glob or a date. Name the one folder that has _delta_log."
    except ValueError as error:
        yield f"path: {error}"


def _function_problems(dataset: DatasetSpec, row: Row) -> Iterator[str]:
    for name in _FILE_OPTIONS:
        if name in row.cells:
            yield f"'{name}' is for files, and '{dataset.path}' is a Python function. Empty the cell."
    if dataset.connection.name != "home":
        yield f"'{dataset.path}' is a Python function, which lies in the home and has no connection. Empty the cell."
    elif not os.path.isfile(source_file(dataset)):  # noqa: PTH113 - unlike Path.is_file, it takes any text
        yield f"there is no file '{dataset.path.rpartition(':')[0]}'. Give its path from the home."


def _database_problems(dataset: DatasetSpec, row: Row) -> Iterator[str]:
    for name in _FILE_OPTIONS:
        if name in row.cells:
            yield f"'{name}' is for files, and '{dataset.connection.name}' is a database. Empty the cell."
    if "*" in dataset.path:
        nearest = dataset.path.replace("*", "{table}")
        yield f"path: '{dataset.path}' is a glob, and a database needs schema.table. Did you mean '{nearest}'?"


def query_of_cell(home: Path, cell: str, place: str, problems: Problems) -> str:
    """Gives the query that a cell holds, or that of the `.sql` file which it names."""
    names_a_file = re.fullmatch(r"(?!(?:select|with|from)\s)[^\n]+\.sql", cell, re.IGNORECASE)
    return read_query(home, cell, place, problems) if names_a_file else cell


def read_query(home: Path, path: str, place: str, problems: Problems) -> str:
    """Gives the text of a `.sql` file that the seed row at `place` names."""
    try:
        query = b"".join(as_utf8([(home / path.replace("\\", "/")).read_bytes()])).decode()
    except (OSError, ValueError, Undecodable):
        problems.add(place, f"the query '{path}' cannot be read. Save it as UTF-8, and give its path from the home.")
        return ""
    if not query.strip():
        problems.add(place, f"the query '{path}' is empty. Write one SELECT in it.")
    return query
