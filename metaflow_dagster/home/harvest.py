"""`mfd harvest`, and the expansion of `schema.*` rows.

Both search the sources and record what they find in the repository, from which later commands build the catalog.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

from metaflow_dagster.datasets.stores import require_root
from metaflow_dagster.errors import Held, MetadataError, StillChanging, Unavailable
from metaflow_dagster.metadata.catalog import Catalog, FoundTable, build_catalog
from metaflow_dagster.metadata.seeds import Seeds
from metaflow_dagster.metadata.specs import ConnectionSpec, TableSpec

if TYPE_CHECKING:
    from metaflow_dagster.ledger.records import NotedSchema
    from metaflow_dagster.repository import Repository
    from metaflow_dagster.repository.rows import HarvestedSource

Found = Mapping[str, Sequence[FoundTable]]  # by wildcard


@dataclass(frozen=True)
class HarvestedConnection:
    """What a harvest found on one connection."""

    connection: str
    sources: int  # a database's tables, or the tables' sets of files
    changed: int  # those of them that are new or changed
    failures: tuple[str, ...] = ()


@dataclass(frozen=True)
class Harvested:
    """The result of `mfd harvest`."""

    connections: tuple[HarvestedConnection, ...]
    found: Mapping[str, tuple[str, ...]]  # by wildcard, the names that it stands for

    @property
    def ok(self) -> bool:
        return not any(connection.failures for connection in self.connections)


def expand_wildcards(seeds: Seeds, fresh: bool) -> tuple[Catalog, Mapping[str, str]]:
    """Returns the catalog, and the failure of each wildcard that has one. Only with `fresh` is any source opened.

    A table once found stays in the catalog, so that its load fails visibly if it vanishes from the source.
    """
    if not seeds.wildcards:
        return build_catalog(seeds), {}
    with open_repository(seeds) as repository:
        return _expand(seeds, repository, fresh)


@contextmanager
def forgetting_if_vanished(seeds: Seeds, table: str) -> Iterator[Catalog]:
    """For `mfd drop`: gives the catalog without `table`, if a wildcard once found it and its source has lost it.

    The repository forgets the table when the block ends without an error.
    """
    if not seeds.wildcards:
        yield build_catalog(seeds)
        return
    with open_repository(seeds) as repository:
        found = {name: list(tables) for name, tables in repository.found(seeds.wildcards).items()}

    def that_table(wildcard: TableSpec, among: Sequence[FoundTable]) -> list[FoundTable]:
        return [each for each in among if (wildcard.name[:-1] + each.name).casefold() == table.casefold()]

    finders = [wildcard for wildcard in seeds.wildcards if that_table(wildcard, found[wildcard.name])]
    now, failures = _search(seeds) if finders else ({}, {})
    searched = (wildcard for wildcard in finders if wildcard.name in now and wildcard.name not in failures)
    vanished = [(w, each) for w in searched if not that_table(w, now[w.name]) for each in that_table(w, found[w.name])]
    for wildcard, each in vanished:
        found[wildcard.name].remove(each)
    yield build_catalog(seeds, found)
    with open_repository(seeds) as repository:
        for wildcard, each in vanished:
            repository.forget_found(wildcard, each.name)


def record_seeds(seeds: Seeds) -> None:
    with open_repository(seeds) as repository:
        record_metadata(repository, seeds, ())


def harvest(seeds: Seeds, noted: Sequence["NotedSchema"]) -> Harvested:
    """Records the seeds, the schemas `noted` in the ledger, and what each active connection holds."""
    with open_repository(seeds) as repository:
        catalog, unsearched = _expand(seeds, repository, fresh=True)
        record_metadata(repository, seeds, noted)
        failures: dict[str, list[str]] = defaultdict(list)
        for wildcard in seeds.wildcards:
            if wildcard.dataset and wildcard.name in unsearched:
                failures[wildcard.dataset.connection.name].append(unsearched[wildcard.name])
        results = tuple(
            _harvest_connection(repository, catalog, each, failures[each.name]) for each in _connections(seeds)
        )
        found = repository.found(seeds.wildcards)
    return Harvested(results, {name: tuple(table.name for table in tables) for name, tables in found.items()})


def open_repository(seeds: Seeds) -> "Repository":
    from metaflow_dagster.repository import Repository  # brings SQLAlchemy, which a plain load does without

    return Repository(seeds.settings)


def record_metadata(repository: "Repository", seeds: Seeds, noted: Sequence["NotedSchema"]) -> Catalog:
    """Records the seeds in the repository, with the source schemas that loads have noted. Returns the catalog."""
    from metaflow_dagster.repository.rows import SeenSchema

    catalog = build_catalog(seeds, repository.found(seeds.wildcards))
    repository.record_seeds(seeds, catalog)
    repository.record_schemas(
        SeenSchema(seen.table, seen.delivery, seen.at, seen.columns, tuple(map(asdict, seen.drift)), seen.held)
        for seen in noted
    )
    return catalog


def _expand(seeds: Seeds, repository: "Repository", fresh: bool) -> tuple[Catalog, Mapping[str, str]]:
    before = repository.found(seeds.wildcards)
    now, failures = _search(seeds) if fresh else ({}, {})
    accepted = _AcceptedTables(
        seeds, before, now
    )  # first, so that a name which the seeds cannot take is not remembered
    for wildcard in seeds.wildcards:
        if set(accepted.found[wildcard.name]) != set(before[wildcard.name]):
            repository.record_found(wildcard, accepted.now[wildcard.name])
    return accepted.catalog, failures | {name: "\n".join(reasons) for name, reasons in accepted.refusals.items()}


def _search(seeds: Seeds) -> tuple[dict[str, Sequence[FoundTable]], dict[str, str]]:
    """Asks each active wildcard's source for its tables. Returns those, and the failures, by wildcard."""
    from metaflow_dagster.home.surveys import Surveyor

    found: dict[str, Sequence[FoundTable]] = {}
    failures: dict[str, str] = {}
    with closing(Surveyor()) as surveyor:
        for wildcard in seeds.wildcards:
            if wildcard.active and wildcard.dataset and wildcard.dataset.connection.active:
                try:
                    found[wildcard.name] = surveyor.names(wildcard.dataset, wildcard.parameters)
                    if not found[wildcard.name]:
                        tables = [*build_catalog(seeds).tables.values(), *seeds.wildcards]
                        require_root(wildcard.dataset.connection, tables)
                except (Unavailable, Held) as error:
                    failures[wildcard.name] = str(error)
    return found, failures


def _connections(seeds: Seeds) -> Iterator[ConnectionSpec]:
    """Lists the connections to harvest: the active ones but the warehouse, and the home only if a dataset uses it."""
    used = {dataset.connection.name: dataset.connection for dataset in seeds.datasets.values()}
    every = {**used, **seeds.settings.connections}.values()
    sources = (each for each in every if each.active and each.kind != "warehouse")
    return (each for each in sources if each.name != "home" or each.name in used)


def _harvest_connection(
    repository: "Repository", catalog: Catalog, connection: ConnectionSpec, failures: list[str]
) -> HarvestedConnection:
    """Records what one connection holds. After a failure, a source that was not seen is not taken to be gone."""
    from metaflow_dagster.home.surveys import Surveyor

    sources: list[HarvestedSource] = []
    with closing(Surveyor()) as surveyor:
        for survey in surveyor.surveys(connection, catalog):
            try:
                sources.extend(survey())
            except (Unavailable, Held, StillChanging) as error:
                failures.append(str(error))
    changed = repository.record_sources(connection, sources, complete=not failures)
    return HarvestedConnection(connection.name, len(sources), changed, tuple(dict.fromkeys(failures)))


class _AcceptedTables:
    """Works out which newly found tables the seeds can take, so that one with a refused name stops no other.

    `now` is what was just found, less the refused tables. `found` adds those found `before`, and `catalog` is built
    from it. `refusals` has the reasons.
    """

    def __init__(self, seeds: Seeds, before: Found, now: Found) -> None:
        self._seeds, self._before = seeds, before
        self.refusals: dict[str, list[str]] = defaultdict(list)  # by wildcard
        try:
            self._accept(now)
        except MetadataError:
            self._accept({name: [table for table in now[name] if table in before[name]] for name in now})
            for name, tables in now.items():
                self._accept_or_bisect(name, [table for table in tables if table not in before[name]])
            if not all(self.found[name] for name in self.refusals):
                raise  # seeds that suit none of a wildcard's tables are at fault themselves

    def _accept(self, now: Found) -> None:
        """Builds the catalog with these tables, and keeps it. Raises `MetadataError` if that fails."""
        found = {name: _with_earlier(tables, now.get(name, ())) for name, tables in self._before.items()}
        self.catalog: Catalog = build_catalog(self._seeds, found)
        self.now, self.found = now, found

    def _accept_or_bisect(self, wildcard: str, tables: Sequence[FoundTable]) -> None:
        """Accepts the tables, or splits them in halves until the ones that are refused are found."""
        try:
            self._accept({**self.now, wildcard: [*self.now[wildcard], *tables]})
        except MetadataError as error:
            if half := len(tables) // 2:
                self._accept_or_bisect(wildcard, tables[:half])
                self._accept_or_bisect(wildcard, tables[half:])
            else:
                self.refusals[wildcard].append(f"The source's '{tables[0].name}' is not loaded. {error}")


def _with_earlier(before: Sequence[FoundTable], now: Sequence[FoundTable]) -> list[FoundTable]:
    """Returns the tables found now, with those that were found only before."""
    present = {table.name.casefold() for table in now}
    return sorted([*now, *(table for table in before if table.name.casefold() not in present)], key=lambda t: t.name)
