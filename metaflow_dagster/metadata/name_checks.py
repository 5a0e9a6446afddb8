"""Validates the names of schemas, tables and views: reserved ones, clashes, and those too long for PostgreSQL."""

from collections.abc import Iterator, Mapping

from metaflow_dagster.metadata.engines import POSTGRESQL, POSTGRESQL_NAME_BYTES
from metaflow_dagster.metadata.problems import Problems
from metaflow_dagster.metadata.settings import Settings
from metaflow_dagster.metadata.specs import TableSpec

VIEW_SUFFIX = "_current"
_RESERVED_SCHEMAS = ("_mfd", "information_schema", "pg_catalog")


def check_names(tables: Mapping[str, TableSpec], settings: Settings, problems: Problems) -> None:
    """Reports each name that the warehouse could not use. `tables` are by lower-case name."""
    schemas: dict[str, str] = {}
    for table in tables.values():
        schema = table.name.partition(".")[0]
        if (first := schemas.setdefault(schema.casefold(), schema)) != schema:
            problems.add(table.place, f"the schemas '{first}' and '{schema}' differ only in case. Spell them alike.")
        problems.add_all(table.place, _table_problems(table, tables))
        if settings.engine == POSTGRESQL and not table.target:
            _check_lengths(table, problems)


def has_current_view(table: TableSpec) -> bool:
    """Whether the table gets a `_current` view, without its old versions and deleted members."""
    return table.versioned or table.has_deletes


def find_table(name: str, tables: Mapping[str, TableSpec]) -> TableSpec | None:
    """Finds a table by its name or that of its `_current` view. `tables` are by lower-case name."""
    return tables.get(name.casefold()) or tables.get(name.casefold().removesuffix(VIEW_SUFFIX))


def view_name_problems(name: str, tables: Mapping[str, TableSpec]) -> Iterator[str]:
    """Checks the name of a view of views.csv."""
    owner = tables.get(name.casefold().removesuffix(VIEW_SUFFIX))
    if name.casefold() in tables or (owner and has_current_view(owner)):
        yield f"'{name}' is the name of a table, or of the view of its current rows. Give the view another."
    if name.partition(".")[0].casefold() in _RESERVED_SCHEMAS or name.endswith(".*"):
        yield f"a view cannot be named '{name}'. Choose another schema and name."


def _table_problems(table: TableSpec, tables: Mapping[str, TableSpec]) -> Iterator[str]:
    schema = table.name.partition(".")[0]
    if schema.casefold() in _RESERVED_SCHEMAS:
        yield f"the schema '{schema}' is reserved for the warehouse's own records. Choose another."
    if former := (table.renamed_from or "").casefold():
        others = [other.name for other in tables.values() if (other.renamed_from or "").casefold() == former]
        if former in tables and tables[former] is not table:
            yield f"it is renamed from {table.renamed_from}, which is still in the seeds. Use that name again later."
        elif former in tables or len(others) > 1:
            yield f"{table.renamed_from} cannot be renamed to {' and '.join(others)}. Empty renamed_from."
    owner = tables.get(table.name.casefold().removesuffix(VIEW_SUFFIX))
    if owner and owner is not table and has_current_view(owner) and not table.target:
        yield f"'{table.name}' is the name of the view of {owner.name}'s current rows. Rename one of the two tables."


def _check_lengths(table: TableSpec, problems: Problems) -> None:
    schema, _, own = table.name.partition(".")
    names = [(table.place, schema), (table.place, own + VIEW_SUFFIX if has_current_view(table) else own)]
    for place, name in (*names, *((column.place, column.name) for column in table.columns)):
        if (size := len(name.encode(errors="replace"))) > POSTGRESQL_NAME_BYTES:
            problems.add(place, f"'{name}' has {size} bytes, and PostgreSQL keeps {POSTGRESQL_NAME_BYTES}. Shorten it.")
