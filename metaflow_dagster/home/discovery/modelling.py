"""What the drafts of a star and of a vault share: their seed rows, their SQL text, and where they are put."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import count

import duckdb
from sqlalchemy.dialects import postgresql

from metaflow_dagster.conform.column_names import bare_name
from metaflow_dagster.home.discovery.draft import Draft, Row, SeedRows, dataset_names
from metaflow_dagster.home.discovery.from_database import column_notes
from metaflow_dagster.home.discovery.naming import UniqueNames, snake_case
from metaflow_dagster.home.discovery.staged import StagedTable, add_staging, staged_tables
from metaflow_dagster.metadata.catalog import build_catalog
from metaflow_dagster.metadata.seeds import Seeds
from metaflow_dagster.metadata.settings import Settings
from metaflow_dagster.metadata.specs import TableSpec
from metaflow_dagster.metadata.sql import double_quoted

_QUERIES = "sql/{schema}/{table}.sql"


@dataclass
class Model:
    """The tables, views and queries that are being drafted in one schema."""

    schema: str
    connection: str  # the source's
    queries: str  # the dataset that gives each table the query in its own file
    settings: Settings
    rows: SeedRows = field(default_factory=SeedRows)
    notes: list[str] = field(default_factory=list)
    used: set[StagedTable] = field(default_factory=set)
    _names: UniqueNames = field(default_factory=UniqueNames)

    def name(self, wanted: str) -> str:
        """Gives a new table or view its name."""
        return f"{self.schema}.{self._names.take(snake_case(wanted, 'data'))}"

    def column_names(self, *taken: str) -> UniqueNames:
        return UniqueNames([*self.settings.audit_columns.values(), *taken])

    def audit(self, role: str) -> str:
        """Returns the quoted name of the audit column with this role."""
        return quoted(self.settings.audit_columns[role])

    def add_table(self, table: str, columns: Iterable[Row], description: str, query: str = "", **cells: str) -> None:
        """Adds a `merge` table, which reads `query` unless it is given a `source`.

        Its deletes have no limit, since the staging table has already checked them.
        """
        cells["max_deletes"] = "100%" if "deletes" in cells else ""
        row = {"table": table, "source": self.queries, "load": "merge", "description": description, **cells}
        self.rows.tables.append(row)
        self.rows.columns.extend({"table": table, **column} for column in columns)
        if query:
            self.rows.files[query_file(table)] = f"{_comment(description)}\n{query}\n"

    def add_view(self, view: str, description: str, query: str) -> None:
        self.rows.views.append({"view": view, "sql": query_file(view), "description": description})
        self.rows.files[query_file(view)] = f"{_comment(description)}\n{query}\n"


Drafter = Callable[[Model, Sequence[StagedTable]], None]


def model_rows(
    draft: Draft, drafter: Drafter, schema: str, connection: str, settings: Settings, seeds: Seeds | None
) -> SeedRows:
    """Drafts a model and its staging, and adds the reasons to the draft's notes.

    What an earlier draft of the same source made is left as it is. If other tables are in the way, the schemas are
    named after the connection.
    """
    existing = {name.casefold(): table for name, table in build_catalog(seeds).tables.items()} if seeds else {}
    for attempt in count():
        suffix = f"_{snake_case(connection, 'source')}"[:20] * bool(attempt) + f"_{attempt}" * (attempt > 1)
        tables = staged_tables(draft, f"staging{suffix}", settings)
        model = Model(schema + suffix, connection, _queries_dataset(seeds), settings)
        drafter(model, tables)
        staged = [table for table in tables if table in model.used]
        rows = _with_staging(model, staged, seeds)
        kept = [row["table"] for row in rows.tables if row["table"].casefold() in existing]
        added = _without(rows, {*kept, *(view.name for view in (seeds.views if seeds else ()))})
        lacking = _unstaged_columns(staged, existing)
        if _names_are_free(rows, staged, existing, model, seeds) and not any(_reads(added, name) for name in lacking):
            break
    draft.notes += [*model.notes, *column_notes([table.draft for table in staged])]
    if left := [table.draft.place for table in tables if table not in model.used]:
        draft.notes.append(f"Left out: {', '.join(left)}.")
    if kept:
        draft.notes.append(f"The seeds already have {', '.join(kept)}. They were left as they are.")
    for name, columns in lacking.items():
        draft.notes.append(f"{name} lacks the source's {', '.join(columns)}. To load that, add it to columns.csv.")
    return added


def query_file(table: str) -> str:
    schema, _, name = table.partition(".")
    return _QUERIES.format(schema=schema, table=name)


def _queries_dataset(seeds: Seeds | None) -> str:
    """Names the dataset that gives each table its own query file: the one in the seeds, or else a new one."""
    present = list(seeds.datasets.values()) if seeds else []
    same = (each.name for each in present if each.path == _QUERIES and each.connection.kind == "warehouse")
    return next(same, UniqueNames(each.name for each in present).take("queries"))


def _with_staging(model: Model, staged: Sequence[StagedTable], seeds: Seeds | None) -> SeedRows:
    """Returns the model's rows, after those of the staging tables that it reads."""
    rows = SeedRows()
    add_staging(rows, staged, dataset_names(Draft([t.draft for t in staged]), model.connection, seeds, rows))
    if not (seeds and model.queries in seeds.datasets):
        rows.datasets.append({"dataset": model.queries, "path": _QUERIES, "connection": "warehouse"})
    own = model.rows
    return replace(own, datasets=rows.datasets, tables=rows.tables + own.tables, columns=rows.columns + own.columns)


def _names_are_free(
    rows: SeedRows, staged: Sequence[StagedTable], existing: dict[str, TableSpec], model: Model, seeds: Seeds | None
) -> bool:
    """Whether each table's name is free, or taken by an earlier draft of that very table."""
    copies = {table.table: table for table in staged}
    views = {view.name for view in seeds.views} if seeds else set()
    for row in (*rows.tables, *rows.views):
        name = row.get("table") or row["view"]
        if table := existing.get(name.casefold()):
            if table.name != name or not _is_earlier_draft(table, row, copies.get(name)):
                return False
        elif name not in views and (
            _is_matched_by_seeds(name, seeds) or (model.settings.home / query_file(name)).exists()
        ):
            return False
    return True


def _is_earlier_draft(table: TableSpec, row: Row, copy: StagedTable | None) -> bool:
    """Whether an existing table is what `row` would make. `copy` is set if the row is for a staging table."""
    if (table.dataset.name if table.dataset else table.source_table) != row.get("source") or table.load != row["load"]:
        return False
    if copy is None:
        return True
    is_same_table = bare_name(table.parameters.get("table", "")) == bare_name(copy.draft.name)
    return is_same_table and table.deletes_missing == bool(copy.key)


def _unstaged_columns(staged: Sequence[StagedTable], existing: dict[str, TableSpec]) -> dict[str, list[str]]:
    """Lists, by existing staging table, the source's columns that it lacks."""
    found = {}
    for copy in staged:
        if table := existing.get(copy.table.casefold()):
            names = {column.name for column in table.columns}
            found[copy.table] = [column.name for column in copy.columns if column.name not in names]
    return {table: columns for table, columns in found.items() if columns}


def _reads(rows: SeedRows, table: str) -> bool:
    """Whether one of the rows' tables reads that table, as its source or in its query."""
    in_query = re.compile(rf"{re.escape(quoted(table))}(?!\w)").search
    return any(row.get("source") == table for row in rows.tables) or any(map(in_query, rows.files.values()))


def _is_matched_by_seeds(name: str, seeds: Seeds | None) -> bool:
    """Whether a `schema.*` row or a glob of columns.csv would apply to a new table of this name."""
    if seeds is None:
        return False
    schema = name.partition(".")[0]
    spelt = {table.name.partition(".")[0] for table in seeds.tables}
    wildcard = any(table.name.casefold() == f"{schema}.*" for table in seeds.tables)
    respelt = any(other != schema and other.casefold() == schema for other in spelt)
    return wildcard or respelt or bool(list(seeds.columns.patterns_for(name)))


def _without(rows: SeedRows, names: set[str]) -> SeedRows:
    """Returns the rows without those of the named tables and views."""
    files = set(map(query_file, names))
    return replace(
        rows,
        tables=[row for row in rows.tables if row["table"] not in names],
        columns=[row for row in rows.columns if row["table"] not in names],
        views=[row for row in rows.views if row["view"] not in names],
        files={path: text for path, text in rows.files.items() if path not in files},
    )


def select(columns: Iterable[str], *clauses: str) -> str:
    """Lays a query out with a line for each column and each clause."""
    return "\n".join(["select", ",\n".join(f"    {column}" for column in columns), *clauses])


def quoted(*names: str) -> str:
    """Joins names with dots, and quotes only those that DuckDB or PostgreSQL would not take bare."""
    preparer = postgresql.dialect().identifier_preparer  # type: ignore[no-untyped-call]
    parts = (part for name in names for part in name.split("."))
    return ".".join(double_quoted(part) if part in _duckdb_keywords() else preparer.quote(part) for part in parts)


def text_literal(text: str) -> str:
    """Writes a SQL string. Braces are left out, since a query would read them as a parameter."""
    return str(duckdb.ConstantExpression(text.replace("{", "").replace("}", "")))


def _comment(text: str) -> str:
    return "-- " + " ".join(text.split())


@cache
def _duckdb_keywords() -> set[str]:
    with duckdb.connect() as connection:
        query = "select keyword_name from duckdb_keywords() where keyword_category <> 'unreserved'"
        return {name for (name,) in connection.execute(query).fetchall()}
