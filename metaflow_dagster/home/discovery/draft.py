"""The `Draft`, which is what discovery has learnt of a source, and its conversion into rows of the seeds."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from metaflow_dagster.conform.column_names import bare_name
from metaflow_dagster.home.discovery.naming import UniqueNames, plain_name
from metaflow_dagster.metadata.column_types import ColumnType
from metaflow_dagster.metadata.seeds import Seeds
from metaflow_dagster.metadata.settings import Settings
from metaflow_dagster.metadata.source_cells import source_cell
from metaflow_dagster.metadata.specs import DatasetSpec, LoadKind

Row = dict[str, str]

_KEY_ENDING = re.compile(r"(?<=.)(_(?i:id|key|code|no)|(?<=[a-z0-9])(Id|ID|Key|Code|No))$")


@dataclass(frozen=True)
class DeclaredDataset:
    """A dataset in the seeds that no table uses yet. Its options apply to the files that it matches."""

    dataset: DatasetSpec
    options: Mapping[str, str]  # its cells that say how to read


@dataclass(frozen=True)
class DraftColumn:
    """A source column. `header` is its name in the source."""

    header: str
    type: ColumnType | None
    optional: bool = False
    label: str = ""  # what to name it after, if that is not its header
    normalize: tuple[str, ...] = ()
    required: bool = False
    sensitive: bool = False


@dataclass(frozen=True)
class DraftReference:
    """A foreign key, declared by a database or guessed from files."""

    columns: tuple[int, ...]  # positions, in the order of the parent's key
    parent: str  # the parent's `place`


@dataclass
class DraftTable:
    """A source table or a set of files, before it has a name in the seeds."""

    place: str  # identifies it within the source: `schema.table`, or a path pattern
    name: str  # as the source calls it
    dataset: str  # a name to suggest for its dataset; tables with one `path` and `options` share it
    path: str
    columns: tuple[DraftColumn, ...]
    key: tuple[int, ...]  # the business key's positions in `columns`, ascending
    load: LoadKind
    options: Mapping[str, str] = field(default_factory=dict)  # further cells of datasets.csv
    declared: str | None = None  # the dataset in the seeds that reads just its files; `options` fill its empty cells
    parameters: Mapping[str, str] = field(default_factory=dict)
    references: list[DraftReference] = field(default_factory=list)
    deletes_missing: bool = False
    watermark: str = ""  # the `header` of the watermark column


@dataclass
class Draft:
    """The tables found in one source, and the notes for the user."""

    tables: list[DraftTable] = field(default_factory=list)
    known: dict[str, str] = field(default_factory=dict)  # tables already in the seeds that may be parents, by place
    notes: list[str] = field(default_factory=list)


@dataclass
class SeedRows:
    """What is to be added to each seed file."""

    datasets: list[Row] = field(default_factory=list)
    tables: list[Row] = field(default_factory=list)
    columns: list[Row] = field(default_factory=list)
    options: dict[str, Mapping[str, str]] = field(default_factory=dict)  # to fill in, by a declared dataset's name
    views: list[Row] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)  # queries, by their path in the home


def seed_rows(draft: Draft, connection: str, settings: Settings, seeds: Seeds | None, taken: UniqueNames) -> SeedRows:
    """Names the draft's datasets, tables and columns, and makes their rows. `taken` has the existing tables' names."""
    schema = _schema(draft, seeds)
    names = draft.known | {
        table.place: taken.take(f"{schema}.{plain_name(table.name, 'data')}") for table in draft.tables
    }
    rows = SeedRows()
    datasets = dataset_names(draft, connection, seeds, rows)
    for table in draft.tables:
        name = names[table.place]
        rows.tables.append(table_cells(table, name, datasets[table.place]))
        rows.columns.extend({"table": name, **row} for row in _column_rows(table, names, settings))
    return rows


def table_cells(table: DraftTable, name: str, dataset: str) -> Row:
    own = {"table": name.partition(".")[2]}
    return {
        "table": name,
        "source": dataset,
        "load": table.load,
        "parameters": "|".join(f"{key}={value}" for key, value in table.parameters.items() if own.get(key) != value),
        "deletes": "missing" if table.deletes_missing else "",
        "watermark": table.watermark,
    }


def column_cells(column: DraftColumn, name: str, source: str, is_key: bool) -> Row:
    return {
        "column": name,
        "type": str(column.type or ""),
        "key": "business" if is_key else "",
        "source": "" if source == name else source,
        "normalize": "|".join(column.normalize),
        **{cell: "true" if getattr(column, cell) else "" for cell in ("optional", "required", "sensitive")},
    }


def _schema(draft: Draft, seeds: Seeds | None) -> str:
    """Chooses the new tables' schema: `dw`, or `draft` if a wildcard or glob in the seeds would apply to them there."""
    if seeds is None:
        return "dw"
    wildcard = any(table.name.casefold() == "dw.*" for table in seeds.tables)
    names = (f"dw.{plain_name(table.name, 'data')}" for table in draft.tables)
    globbed = any(pattern != name.casefold() for name in names for pattern in seeds.columns.patterns_for(name))
    spelt = (table.name.partition(".")[0] for table in seeds.tables)
    return "draft" if wildcard or globbed else next((schema for schema in spelt if schema.casefold() == "dw"), "dw")


def dataset_names(draft: Draft, connection: str, seeds: Seeds | None, rows: SeedRows) -> dict[str, str]:
    """Returns each table's dataset, by place, and adds new ones to `rows`. An existing database dataset is reused."""
    present = seeds.datasets.values() if seeds else ()
    names = UniqueNames(dataset.name for dataset in present)
    made: dict[tuple[str, ...], str]
    made = {(d.path,): d.name for d in present if d.connection.name == connection and not d.holds_files}
    datasets = {}
    for table in draft.tables:
        identity = (table.path, *table.options.values())
        if table.declared:
            made[identity], rows.options[table.declared] = table.declared, table.options
        elif identity not in made:
            made[identity] = names.take(plain_name(table.dataset, "source"))
            where = {"path": table.path, "connection": "" if connection == "home" else connection}
            rows.datasets.append({"dataset": made[identity], **where, **table.options})
        datasets[table.place] = made[identity]
    return datasets


def _column_rows(table: DraftTable, tables: Mapping[str, str], settings: Settings) -> Iterator[Row]:
    """Yields a table's rows of columns.csv. Every source column is kept, even where a reference is made from it."""
    names = UniqueNames(settings.audit_columns.values())
    own = [
        names.take(plain_name(column.label or column.header, f"column_{n}"))
        for n, column in enumerate(table.columns, 1)
    ]
    sources = source_cells(table)
    if table.key:
        surrogate = names.take(_key_name(tables[table.place].partition(".")[2]))
        yield {"column": surrogate, "type": "bigint", "key": "surrogate"}
    for n, column in enumerate(table.columns):
        yield column_cells(column, own[n], sources[n], n in table.key)
    for reference in table.references:
        yield {
            "column": names.take(_key_name(_role(reference, own, tables))),
            "source": " + ".join(sources[n] for n in reference.columns),
            "references": tables[reference.parent],
            "optional": "true" if any(table.columns[n].optional for n in reference.columns) else "",
        }


def source_cells(table: DraftTable) -> list[str]:
    """Writes each column's `source` cell: its header, or its position if the header is blank, odd or repeated."""
    headers = [column.header for column in table.columns]
    return [
        source_cell(header) if bare_name(header) and header.isprintable() and headers.count(header) == 1 else f"#{n}"
        for n, header in enumerate(headers, 1)
    ]


def _role(reference: DraftReference, columns: list[str], tables: Mapping[str, str]) -> str:
    """Names a reference: `customer` for the column `customer_id`, or the parent's name for several columns."""
    if len(reference.columns) > 1:
        return tables[reference.parent].partition(".")[2]
    return _KEY_ENDING.sub("", columns[reference.columns[0]])


def _key_name(stem: str) -> str:
    """Gives `customer_key` for `customer`, and `CustomerKey` for `Customer`."""
    return f"{stem}Key" if re.fullmatch(r"[A-Z][^_]*[a-z][^_]*", stem) else f"{stem}_key"
