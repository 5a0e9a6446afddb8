"""Which of the tables that wildcards have just found can join the catalog. One that cannot stops no other."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from metaflow_dagster.errors import MetadataError
from metaflow_dagster.metadata.catalog import Catalog, FoundTable, build_catalog
from metaflow_dagster.metadata.seeds import Seeds

Found = Mapping[str, Sequence[FoundTable]]  # by wildcard


class Admission:
    """`now` and `catalog` leave out the tables that were refused."""

    def __init__(self, seeds: Seeds, before: Found, now: Found) -> None:
        self._seeds, self._before = seeds, before
        self.refusals: dict[str, list[str]] = defaultdict(list)  # by wildcard
        try:
            self._take(now)
        except MetadataError:
            self._take({name: [table for table in now[name] if table in before[name]] for name in now})
            for name, tables in now.items():
                self._admit(name, [table for table in tables if table not in before[name]])
            if not all(self.found[name] for name in self.refusals):
                raise  # seeds that suit none of a wildcard's tables are at fault themselves

    def _take(self, now: Found) -> None:
        found = {name: _joined(tables, now.get(name, ())) for name, tables in self._before.items()}
        self.catalog: Catalog = build_catalog(self._seeds, found)
        self.now, self.found = now, found

    def _admit(self, wildcard: str, tables: Sequence[FoundTable]) -> None:
        try:
            self._take({**self.now, wildcard: [*self.now[wildcard], *tables]})
        except MetadataError as error:
            if half := len(tables) // 2:
                self._admit(wildcard, tables[:half])
                self._admit(wildcard, tables[half:])
            else:
                self.refusals[wildcard].append(f"The source's '{tables[0].name}' is not loaded. {error}")


def _joined(before: Sequence[FoundTable], now: Sequence[FoundTable]) -> list[FoundTable]:
    present = {table.name.casefold() for table in now}
    return sorted([*now, *(table for table in before if table.name.casefold() not in present)], key=lambda t: t.name)
