"""Opens each file of a delivery in its format."""

from collections.abc import Collection, Sequence

from metaflow_dagster.datasets.formats.base import Part
from metaflow_dagster.datasets.formats.content import Content
from metaflow_dagster.datasets.formats.csv.part import CsvPart
from metaflow_dagster.metadata.specs import DatasetSpec, FileFormat


def open_parts(
    files: Sequence[tuple[Content, FileFormat]], dataset: DatasetSpec, expected: Collection[str]
) -> list[Part]:
    parts: list[Part] = []
    for content, _ in files:
        if not (parts and isinstance(parts[-1], CsvPart) and parts[-1].adopt(content)):
            parts.append(CsvPart.open(content, dataset, expected))
    return parts
