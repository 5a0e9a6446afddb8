"""Chooses the reader for each file of a delivery. Any reader but CSV's is imported only when a file needs it."""

from collections.abc import Collection, Sequence

from metaflow_dagster.datasets.formats.base import FormatReader
from metaflow_dagster.datasets.formats.content import FileContent
from metaflow_dagster.datasets.formats.csv.reader import CsvReader
from metaflow_dagster.datasets.formats.spooling import DeliverySpool
from metaflow_dagster.metadata.specs import DatasetSpec, FileFormat


def open_readers(
    files: Sequence[tuple[FileContent, FileFormat]],
    dataset: DatasetSpec,
    expected: Collection[str],
    spool: DeliverySpool,
) -> list[FormatReader]:
    """Opens the files in order. CSV files in a row that have the same header share one reader."""
    if len(files) > 1 and all(format == "parquet" for _, format in files):
        from metaflow_dagster.datasets.formats.parquet import open_together

        return list(open_together([content for content, _ in files], spool))
    readers: list[FormatReader] = []
    for content, format in files:
        if not (format == "csv" and readers and isinstance(readers[-1], CsvReader) and readers[-1].try_add(content)):
            readers.append(_open(content, format, dataset, expected, spool))
    return readers


def _open(
    content: FileContent, format: FileFormat, dataset: DatasetSpec, expected: Collection[str], spool: DeliverySpool
) -> FormatReader:
    match format:
        case "csv":
            return CsvReader.open(content, dataset, expected)
        case "fixed":
            from metaflow_dagster.datasets.formats.fixed import FixedWidthReader

            return FixedWidthReader.open(content, dataset, expected)
        case "parquet":
            from metaflow_dagster.datasets.formats.parquet import ParquetReader

            return ParquetReader.open(content, spool.unpacked(content))
        case "json" | "jsonl":
            from metaflow_dagster.datasets.formats.json.reader import open_json

            return open_json(content, format, dataset, expected, spool)
        case "delta":
            raise AssertionError("A Delta table is not read file by file: see sources/delta.py.")
        case "xlsx" | "xls" | "xlsb" | "ods":
            from metaflow_dagster.datasets.formats.workbook.reader import open_workbook

            return open_workbook(content, dataset, expected, spool)
