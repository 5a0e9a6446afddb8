"""Finds a file again by its name, after its dataset's folder or connection has changed."""

from collections.abc import Sequence

from metaflow_dagster.datasets.stores.base import SourceFile
from metaflow_dagster.metadata.path_patterns import PathPattern
from metaflow_dagster.metadata.specs import TableSpec


class Namesakes:
    """A table's files, by their paths below the dataset's fixed folder. That part holds their dates and parameters."""

    def __init__(self, spec: TableSpec, files: Sequence[SourceFile]) -> None:
        assert spec.dataset
        depth = PathPattern(spec.dataset.path).matcher(spec.parameters).folder.count("/")
        self._files = {file.path.split("/", depth)[-1]: file for file in files}

    def of(self, path: str) -> list[SourceFile]:
        """Lists the files that are named as `path` ends, the longest match first."""
        parts = path.split("/")
        endings = ("/".join(parts[start:]) for start in range(len(parts)))
        return [self._files[ending] for ending in endings if ending in self._files]
