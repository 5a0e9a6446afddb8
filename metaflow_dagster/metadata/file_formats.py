"""Tells a file's format from its name. The readers, the writers and the checks of the seeds all go by this."""

from pathlib import PurePosixPath
from typing import get_args

from metaflow_dagster.errors import Held
from metaflow_dagster.metadata.specs import DatasetSpec, FileFormat

WRITABLE_FORMATS = ("csv", "parquet", "json", "jsonl", "xlsx")

_EXTENSIONS: dict[str, FileFormat] = {
    ".csv": "csv",
    ".tsv": "csv",
    ".tab": "csv",
    ".psv": "csv",
    ".txt": "csv",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".json": "json",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".xlsx": "xlsx",
    ".xlsm": "xlsx",
    ".xls": "xls",
    ".xlsb": "xlsb",
    ".ods": "ods",
}


def is_gzip(name: str) -> bool:
    return name.lower().endswith(".gz")


def is_zip(name: str) -> bool:
    return name.lower().endswith(".zip")


def has_known_extension(name: str) -> bool:
    return extension(name) in _EXTENSIONS


def extension(name: str) -> str:
    """Gives a name's extension in lower case, looking past `.gz` and `.zip`."""
    return PurePosixPath(name.lower().removesuffix(".gz").removesuffix(".zip")).suffix


def known_format(name: str, dataset: DatasetSpec) -> FileFormat | None:
    """Gives the format that the dataset declares, or else that of the name's extension. `name` may be a pattern."""
    return dataset.format or _EXTENSIONS.get(extension(name))


def is_json(name: str, dataset: DatasetSpec) -> bool:
    return known_format(name, dataset) in ("json", "jsonl")


def format_of(name: str, dataset: DatasetSpec, place: str) -> FileFormat:
    """Gives the format in which to read or write a file. Raises Held if neither the dataset nor the name tells it."""
    found = known_format(name, dataset)
    if found is None and (is_gzip(name) or is_zip(name)) and not extension(name):
        return "csv"
    if found is None:
        raise Held(
            f"{place}: the name does not tell the format. Set format for '{dataset.name}' in datasets.csv "
            f"({', '.join(name for name in get_args(FileFormat) if name != 'delta')}), or narrow its path."
        )
    return found
