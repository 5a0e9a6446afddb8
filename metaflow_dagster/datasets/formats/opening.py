"""Opens each file of a delivery in its format. Any reader but CSV's is imported when a file needs it."""

from collections.abc import Collection, Sequence

from metaflow_dagster.datasets.formats.base import Part
from metaflow_dagster.datasets.formats.content import Content
from metaflow_dagster.datasets.formats.csv.part import CsvPart
from metaflow_dagster.datasets.formats.shelf import Shelf
from metaflow_dagster.metadata.specs import DatasetSpec, FileFormat


def open_parts(
    files: Sequence[tuple[Content, FileFormat]], dataset: DatasetSpec, expected: Collection[str], shelf: Shelf
) -> list[Part]:
    if len(files) > 1 and all(format == "parquet" for _, format in files):
        from metaflow_dagster.datasets.formats.parquet import open_together

        return list(open_together([content for content, _ in files], shelf))
    parts: list[Part] = []
    for content, format in files:
        if not (format == "csv" and parts and isinstance(parts[-1], CsvPart) and parts[-1].adopt(content)):
            parts.append(_open(content, format, dataset, expected, shelf))
    return parts


def _open(content: Content, format: FileFormat, dataset: DatasetSpec, expected: Collection[str], shelf: Shelf) -> Part:
    match format:
        case "csv":
            return CsvPart.open(content, dataset, expected)
        case "fixed":
            from metaflow_dagster.datasets.formats.fixed import FixedPart

            return FixedPart.open(content, dataset, expected)
        case "parquet":
            from metaflow_dagster.datasets.formats.parquet import ParquetPart

            return ParquetPart.open(content, shelf.unpacked(content))
        case "json" | "jsonl":
            from metaflow_dagster.datasets.formats.json.part import open_json

            return open_json(content, format, dataset, expected, shelf)
        case "delta":
            raise AssertionError("A Delta table is not read file by file: see sources/delta.py.")
        case "xlsx" | "xls" | "xlsb" | "ods":
            from metaflow_dagster.datasets.formats.workbook.part import open_workbook

            return open_workbook(content, dataset, expected, shelf)
