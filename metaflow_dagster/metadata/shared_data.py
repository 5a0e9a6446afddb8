"""Tables that are tied together by a dataset, and not as source and dependent."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from metaflow_dagster.metadata.placeholders import fill_known
from metaflow_dagster.metadata.specs import DatasetSpec, TableSpec


class SharedData:
    """Who reads and who writes the same files, database table or query, under whatever dataset's name.

    A reader is one source of a table, and goes by its `source_label`. For most tables that is the table's name.
    """

    def __init__(self, tables: Iterable[TableSpec]) -> None:
        self._reads: dict[str, object] = {}
        self._writes: dict[str, object] = {}
        self._readers: dict[object, list[str]] = defaultdict(list)
        self._writers: dict[object, list[str]] = defaultdict(list)
        for table in (own for spec in tables for own in spec.by_source):
            if table.dataset:
                self._reads[table.source_label] = address = _address(table.dataset, table.parameters)
                self._readers[address].append(table.source_label)
            if written := table.target or table.publish:
                self._writes[table.name] = address = _address(written, table.target_parameters)
                self._writers[address].append(table.name)

    def readers_of_source(self, table: str) -> list[str]:
        """The table, and the others that read its dataset."""
        return self._readers.get(self._reads.get(table), [table])

    def writers_of_source(self, table: str) -> list[str]:
        return self._writers.get(self._reads.get(table), [])

    def readers_of_target(self, table: str) -> list[str]:
        return self._readers.get(self._writes.get(table), [])


def _address(dataset: DatasetSpec, parameters: Mapping[str, str]) -> tuple[str | None, ...]:
    texts = (dataset.path, dataset.query, dataset.sheet, dataset.records)
    return dataset.connection.url, *(text and fill_known(text, parameters) for text in texts)
