"""Warns of warehouse queries that would take a table's deleted rows and old versions for current ones."""

from collections.abc import Iterator

from metaflow_dagster.metadata.catalog import Catalog
from metaflow_dagster.metadata.lineage import identifiers_in_query, tables_read_by
from metaflow_dagster.metadata.name_checks import VIEW_SUFFIX
from metaflow_dagster.metadata.specs import TableSpec

_VERSION_ROLES = ("is_current", "valid_from", "valid_to")


def query_warnings(catalog: Catalog) -> list[str]:
    sources = (own for table in catalog.tables.values() for own in table.by_source)
    return list(dict.fromkeys(text for own in sources for text in _of_source(catalog, own)))


def _of_source(catalog: Catalog, spec: TableSpec) -> Iterator[str]:
    """Checks one source of a table. `spec` is from that table's `by_source`."""
    dataset, settings = spec.dataset, catalog.settings
    if not (dataset and dataset.connection.kind == "warehouse"):
        return
    read = {name.casefold() for name in tables_read_by(dataset, spec.parameters, settings)}
    words = identifiers_in_query(dataset, spec.parameters, settings)
    for source in map(catalog.table, catalog.sources(spec.name)):
        roles = (*(_VERSION_ROLES if source.versioned else ()), *(["is_deleted"] if source.has_deletes else ()))
        flags = {settings.audit_columns[role].casefold() for role in roles}
        if flags and source.name.casefold() in read and not words & flags and not _is_looked_up(source, words):
            rows = " and ".join(["old versions"] * source.versioned + ["deleted rows"] * source.has_deletes)
            yield (
                f"{dataset.place}: {dataset.path} reads {source.name} with its {rows}, and never looks at "
                f"{' or '.join(sorted(flags))}. To leave them out, read {source.name}{VIEW_SUFFIX}."
            )


def _is_looked_up(source: TableSpec, words: set[str]) -> bool:
    """Whether the query names the surrogate key and no business key, as when facts fetch the row that they hold."""
    by_business_key = any(column.name.casefold() in words for column in source.business_key)
    return source.surrogate_key is not None and source.surrogate_key.name.casefold() in words and not by_business_key
