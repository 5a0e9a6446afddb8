"""Finds the tables that a load involves: those that load together with it, before it, or under its locks."""

from collections.abc import Callable, Collection
from functools import cache

from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.graph import reach


def followers(catalog: Catalog, table: str) -> list[str]:
    """Lists the tables that may have something to load after this one has loaded.

    Those are its dependents, and the dependents of its children, whose references the load may change.
    """
    children = catalog.children(table) if catalog.table(table).surrogate_key else ()
    return [name for source in (table, *children) for name in catalog.dependents(source) if catalog.table(name).active]


class Lineage:
    """Answers questions about the graph of the active tables, or of `only` those.

    `is_versioned` may know more than the seeds do, such as that a stored table has versions.
    """

    def __init__(
        self, catalog: Catalog, is_versioned: Callable[[str], bool] | None = None, only: Collection[str] | None = None
    ) -> None:
        self._catalog, self._only = catalog, only
        self._is_versioned = is_versioned or (lambda name: catalog.table(name).versioned)
        self._families: dict[str, tuple[str, ...]] = {}
        self.locks = cache(self._locks)
        self.needs = cache(self._needs)

    def _is_active(self, table: str) -> bool:
        return self._catalog.table(table).active and (self._only is None or table in self._only)

    def dependents(self, table: str) -> list[str]:
        return [name for name in self._catalog.dependents(table) if self._is_active(name)]

    def sources(self, table: str) -> list[str]:
        return [name for name in self._catalog.sources(table) if self._is_active(name)]

    def family(self, table: str) -> tuple[str, ...]:
        """Lists the table and all active tables linked to it as source or dependent, directly or not."""
        if table not in self._families:
            family = tuple(reach([table], lambda name: [*self.sources(name), *self.dependents(name)]))
            self._families.update(dict.fromkeys(family, family))
        return self._families[table]

    def roots(self, table: str) -> list[str]:
        """Lists the tables of its `family` that read files or databases, and no other table."""
        return [name for name in self.family(table) if not self._catalog.sources(name)]

    def _needs(self, table: str) -> list[str]:
        """The active tables that must load before it, however far upstream."""
        upstream = reach([table], lambda name: (n for n in self._catalog.upstream(name) if self._is_active(n)))
        return upstream[1:]

    def _locks(self, table: str) -> frozenset[str]:
        """Returns the tables to lock for a load of this one: all that it may write, or must see unchanged."""
        children = self._catalog.children(table) if self._is_versioned(table) else ()
        written = reach([table, *children], self._catalog.parents)
        locks = [*written, *self.family(table), *self._catalog.sources(table)]
        renamed = [name for name in locks if self._catalog.table(name).renamed_from]
        return frozenset(locks).union(*map(self._catalog.children, renamed), *map(self._catalog.dependents, renamed))
