"""Joins the rows of tables.csv and columns.csv into whole tables, and checks them against each other."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from metaflow_dagster.errors import suggestion
from metaflow_dagster.metadata.column_rows import ColumnRows, check_columns, lacks_business_key
from metaflow_dagster.metadata.graph import Graph, build_graph
from metaflow_dagster.metadata.lineage import source_origins, source_tables
from metaflow_dagster.metadata.name_checks import VIEW_SUFFIX, check_names
from metaflow_dagster.metadata.origins import ANY
from metaflow_dagster.metadata.output_paths import check_copies, check_targets
from metaflow_dagster.metadata.problems import Problems, table_hint
from metaflow_dagster.metadata.references import References
from metaflow_dagster.metadata.settings import Settings
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.metadata.table_rows import appends_again
from metaflow_dagster.metadata.views import ViewQueries
from metaflow_dagster.metadata.wildcards import Expansion, FoundTable, is_wildcard, with_primary_key

_ADD_TO_TABLES = "Add it to tables.csv."


def assemble(
    settings: Settings,
    rows: Sequence[TableSpec],
    columns: ColumnRows,
    views: ViewQueries,
    found: Mapping[str, Sequence[FoundTable]],
    problems: Problems,
) -> tuple[dict[str, TableSpec], Graph]:
    """Builds the complete tables from the rows of tables.csv. Returns them by name, in load order, with their graph.

    `found` has, for each `schema.*` row, the tables that its source holds.
    """
    expansion = Expansion(rows, found, problems)
    position = {row.place: number for number, row in enumerate(rows)}
    tables = dict(sorted(_with_columns(expansion, columns, problems).items(), key=lambda item: position[item[1].place]))
    tables = {name: views.in_table(table) for name, table in tables.items()}
    _check_wildcard_sources(expansion, problems)
    _check_column_rows(columns, expansion, problems)
    check_names(tables, settings, problems)
    invalid = {table.name for table in tables.values() if not _check_table(table, settings, columns, problems)}
    assumed = {table.name for name, table in tables.items() if name not in expansion.confirmed}
    references = References(tables, invalid, assumed, problems)
    resolved = {table.name: references.resolve(table) for table in tables.values()}
    sources = {table.name: source_tables(table, tables, settings, problems) for table in tables.values()}
    _check_appended_queries(tables, sources, problems)
    check_targets(resolved, sources, problems)
    check_copies(resolved, sources, problems)
    graph = build_graph(resolved, sources, problems)
    return _with_keeps_text({name: resolved[name] for name in graph.order}, settings), graph


def _with_keeps_text(tables: dict[str, TableSpec], settings: Settings) -> dict[str, TableSpec]:
    """Sets `keeps_text` on each table that feeds another. `tables` must be in load order."""
    by_lower_name = {name.casefold(): name for name in tables}
    for table in map(tables.__getitem__, reversed(tables)):
        for upstream, column in (pair for own in table.by_source for pair in _read_as_text(own, settings)):
            if name := by_lower_name.get(upstream.casefold().removesuffix(VIEW_SUFFIX)):
                tables[name] = replace(tables[name], keeps_text=tuple(sorted({*tables[name].keeps_text, column})))
    return tables


def _read_as_text(table: TableSpec, settings: Settings) -> list[tuple[str, str]]:
    """Lists the (table, column) pairs that this table needs as they were written, such as `007` and not `7`.

    Those are all the columns that it maps from a source table, and those that its query copies into a text column or a
    reference.
    """
    if table.source_table:
        return [(table.source_table, name) for name in (table.keeps_text if table.is_plain_copy else [ANY])]
    texts = [c for c in table.columns if c.references or (c.type and c.type.kind == "text") or (c.key and not c.type)]
    if not (texts and table.dataset and table.dataset.connection.kind == "warehouse"):
        return []
    try:
        result = source_origins(table, settings)
    except ValueError:  # reported with its source tables
        return []
    names = (selector.value for column in texts for part in column.source for selector in part)
    return [(origin.table, origin.column) for name in names for origin in result.origins(name) if origin.copied]


def _with_columns(expansion: Expansion, columns: ColumnRows, problems: Problems) -> dict[str, TableSpec]:
    """Gives each table its columns from columns.csv. Returns the tables by lower-case name.

    A source or a reference may name a further table of a `schema.*` row, which then gets its columns in turn.
    """
    tables: dict[str, TableSpec] = {}
    while pending := [name for name in expansion.tables if name not in tables]:
        for name in pending:
            table = columns.apply(_with_source(expansion.tables[name], expansion, problems), problems)
            tables[name] = with_primary_key(table, expansion.primary_keys.get(name, ()))
            for column in table.references:
                if name in expansion.confirmed or column.place not in columns.with_parameters:  # or it might never end
                    expansion.require_table(column.references or "")
    return tables


def _with_source(table: TableSpec, expansion: Expansion, problems: Problems) -> TableSpec:
    """Looks up the table's source tables, spells them as they are declared, and reports unknown ones."""
    if table.later_sources:
        first, *found = (_with_source(own, expansion, problems).source_table for own in table.by_source)
        later = (replace(source, source_table=name) for source, name in zip(table.later_sources, found, strict=True))
        return replace(table, source_table=first, later_sources=tuple(later))
    if not (source := table.source_table):
        return table
    if expansion.require_table(source):
        return replace(table, source_table=expansion.tables[source.casefold()].name)
    if not is_wildcard(source):
        others = (other.name for other in expansion.tables.values() if other is not table)
        problems.add(table.place, f"unknown source table '{source}'.{table_hint(source, others, _ADD_TO_TABLES)}")
    return replace(table, source_table=None)


def _check_appended_queries(
    tables: Mapping[str, TableSpec], sources: Mapping[str, Sequence[str]], problems: Problems
) -> None:
    """Reports each `append` table that would add the whole result of its warehouse query again on every run.

    That happens if there is no watermark, and the query reads no table of the seeds.
    """
    for table in tables.values():
        dataset, appends_all = table.dataset, table.load == "append" and not table.watermark
        if appends_all and dataset and dataset.connection.kind == "warehouse" and not sources[table.name]:
            problems.add(table.place, appends_again(dataset.name))


def _check_wildcard_sources(expansion: Expansion, problems: Problems) -> None:
    """Reports a `schema.*` source that matches no table, and `schema.*` rows that are each other's source."""
    schemas = {f"{name.partition('.')[0]}.*" for name in (*expansion.tables, *expansion.wildcards)}
    for name, wildcard in expansion.wildcards.items():
        if not (source := wildcard.source_table) or not is_wildcard(source):
            continue
        if source.casefold() not in schemas:
            remedy = suggestion(source, schemas - {name}) or " Add its tables to tables.csv."
            problems.add(wildcard.place, f"the source '{source}' stands for no table.{remedy}")
        chain = [name]
        while chain[-1] in expansion.wildcards and len(set(chain)) == len(chain):
            chain.append((expansion.wildcards[chain[-1]].source_table or "").casefold())
        if chain[-1] == name == min(chain):
            message = f"these tables are each other's sources: {' <- '.join(chain)}. Give one another source."
            problems.add(wildcard.place, message)


def _check_column_rows(columns: ColumnRows, expansion: Expansion, problems: Problems) -> None:
    """Reports each row of columns.csv that matches no table, unless a `schema.*` row may yet find one."""
    used = {pattern for name in expansion.tables for pattern in columns.patterns_for(name)}
    schemas = [name.removesuffix(".*") for name in expansion.wildcards]
    names = [table.name for table in expansion.tables.values()]
    for row in columns.rows:
        pattern = row.cells["table"]
        if pattern.casefold() in used or any(fnmatchcase(s, pattern.casefold().partition(".")[0]) for s in schemas):
            continue
        problems.add(row.place, f"no table matches '{pattern}'.{table_hint(pattern, names, _ADD_TO_TABLES)}")


def _check_table(table: TableSpec, settings: Settings, columns: ColumnRows, problems: Problems) -> bool:
    """Validates the table's columns. Returns whether its keys are valid enough to check references against them."""
    check_columns(table, settings, problems)
    if any(column.place in columns.invalid for column in table.columns):
        return False
    if lacks_business_key(table):
        remedy = "Set key to 'business' for one or more of its columns in columns.csv, or choose another load."
        problems.add(table.place, f"{table.name} is merged and has no business key. {remedy}")
    return not lacks_business_key(table)
