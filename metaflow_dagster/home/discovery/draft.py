"""What discovery has learnt of a source, before anything is given a name in the seeds."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from metaflow_dagster.metadata.column_types import ColumnType
from metaflow_dagster.metadata.specs import DatasetSpec, LoadKind


@dataclass(frozen=True)
class Declared:
    """A dataset in the seeds that no table uses yet. Its options apply to the files that it matches."""

    dataset: DatasetSpec
    options: Mapping[str, str]  # its cells that say how to read


@dataclass(frozen=True)
class DraftColumn:
    header: str
    type: ColumnType | None
    optional: bool = False
    label: str = ""  # what to name it after, if that is not its header
    normalize: tuple[str, ...] = ()
    required: bool = False
    sensitive: bool = False


@dataclass(frozen=True)
class DraftReference:
    columns: tuple[int, ...]  # positions, in the order of the parent's key
    parent: str  # the parent's `place`


@dataclass
class DraftTable:
    place: str  # tells it from the source's other tables
    name: str  # as the source calls it
    dataset: str  # a name to suggest for its dataset; tables with one `path` and `options` share it
    path: str
    columns: tuple[DraftColumn, ...]
    key: tuple[int, ...]  # positions, rising
    load: LoadKind
    options: Mapping[str, str] = field(default_factory=dict)  # further cells of datasets.csv
    declared: str | None = None  # the dataset in the seeds that reads just its files; `options` fill its empty cells
    parameters: Mapping[str, str] = field(default_factory=dict)
    references: list[DraftReference] = field(default_factory=list)
    deletes_missing: bool = False
    watermark: str = ""  # a header


@dataclass
class Draft:
    tables: list[DraftTable] = field(default_factory=list)
    known: dict[str, str] = field(default_factory=dict)  # by place, the parents that the seeds already have
    notes: list[str] = field(default_factory=list)
