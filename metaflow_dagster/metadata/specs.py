"""The seeds as frozen, typed values. Most fields are the cells of the same name in docs/seeds.md.

A table's definition is stored in the ledger under these field names, so renaming one changes the stored format. `place`
is the `file:line` of the row, for messages.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import timedelta
from decimal import Decimal
from typing import Literal

from metaflow_dagster.metadata.column_types import ColumnType

FileFormat = Literal["csv", "parquet", "json", "jsonl", "xlsx", "xls", "xlsb", "ods", "fixed", "delta"]
WORKBOOK_FORMATS = ("xlsx", "xls", "xlsb", "ods")
LoadKind = Literal["merge", "append", "replace", "consolidate"]
OnMissing = Literal["infer", "unknown", "reject"]
_FUNCTION = re.compile(r".+\.py: ?[\w{}]+")


@dataclass(frozen=True)
class ConnectionSpec:
    """Where datasets live. The home folder is the connection named `home`, and its `url` an absolute path."""

    name: str
    kind: Literal["folder", "object_store", "sftp", "database", "warehouse"]
    url: str = field(repr=False)
    options: Mapping[str, object] = field(default_factory=dict, repr=False)
    active: bool = True


@dataclass(frozen=True)
class DatasetSpec:
    """A row of datasets.csv: where some data is, and how to read or write it."""

    name: str
    path: str
    connection: ConnectionSpec
    query: str | None = None  # the text of the .sql file that `path` names
    format: FileFormat | None = None
    delimiter: str | None = None  # None: tell from the file; "": one column
    quote: str = '"'  # "": no quoting
    escape: str = ""
    comment: str = ""
    encoding: str | None = None
    header: bool = True
    skip_rows: int | None = None
    skip_footer: int | None = None  # 0 also says that a last row of totals is data
    footer_count: str | None = None  # a regular expression with one group
    records: str | None = None
    sheet: str | None = None
    decimal: Literal[".", ","] | None = None
    null_values: tuple[str, ...] = ()
    timezone: str = "UTC"
    ready: str | None = None
    formulas: Literal["escape", "keep"] = "escape"
    retention: timedelta = timedelta(days=7)  # how long a published Delta table keeps its old files
    asset: tuple[str, ...] = ()  # the keys of the user's Dagster assets that produce it, such as `airbyte/{table}`
    description: str = ""
    extras: Mapping[str, str] = field(default_factory=dict)  # the user's own x_* columns
    place: str = field(default="", compare=False)

    @property
    def kind(self) -> str:
        """`python` for a function in the home, `delta` for a Delta table, and otherwise the kind of its connection."""
        if self.format == "delta" and self.connection.kind in ("folder", "object_store"):
            return "delta"
        return "python" if _FUNCTION.fullmatch(self.path) else self.connection.kind

    @property
    def holds_files(self) -> bool:
        return self.kind in ("folder", "object_store", "sftp")

    @property
    def is_polled(self) -> bool:
        """Whether it is a database, a function or a Delta table, which must be read to learn whether it has changed."""
        return self.kind in ("database", "python", "delta")

    @property
    def footer_rows(self) -> int:
        """How many records are dropped at the end of each file."""
        return self.skip_footer or int(self.footer_count is not None)


@dataclass(frozen=True)
class Selector:
    """One way to find a source column: by name, by position (from 1) or by regular expression."""

    kind: Literal["name", "position", "pattern"]
    value: str

    def __str__(self) -> str:
        return {"name": "{}", "position": "#{}", "pattern": "/{}/"}[self.kind].format(self.value)


Alternatives = tuple[Selector, ...]


@dataclass(frozen=True)
class ColumnSpec:
    """A row of columns.csv, with one table's parameters filled in."""

    name: str
    type: ColumnType | None = None  # None: the source's own. Always set for surrogate keys and references.
    key: Literal["surrogate", "business"] | None = None
    hashed: bool = False  # `key=hash`: the surrogate key is a hash of the business key, and not a counter
    scd: Literal[0, 1, 2] = 1
    source: tuple[Alternatives, ...] = ()  # one entry; for a reference, one per key part; none with `expression`
    from_source: str = ""  # which of several sources feeds it, in lower case; empty for the first
    expression: str | None = None
    formats: tuple[str, ...] = ()
    normalize: tuple[str, ...] = ()
    optional: bool = False
    required: bool = False
    allowed: tuple[str, ...] = ()
    check: str | None = None  # a SQL condition on the table's own columns
    sensitive: bool = False
    references: str | None = None  # the parent's name, spelt as in the catalog
    on_missing: OnMissing | None = None
    as_of: str | None = None  # "current", or a column of this table, spelt as declared
    renamed_from: str | None = None
    description: str = ""
    extras: Mapping[str, str] = field(default_factory=dict)
    place: str = field(default="", compare=False)

    def takes_source_column(self, name: str) -> bool:
        """For a `*` row: whether it maps the source column of this name."""
        selectors = [selector for alternatives in self.source for selector in alternatives]
        return not selectors or any(s.kind != "pattern" or re.search(s.value, name) for s in selectors)


@dataclass(frozen=True)
class Limit:
    """A count, or a percentage of some total."""

    amount: Decimal = Decimal(0)
    percent: bool = False

    def allows(self, count: int, total: int) -> bool:
        return count * 100 <= self.amount * total if self.percent else count <= self.amount

    def __str__(self) -> str:
        return f"{self.amount}%" if self.percent else str(self.amount)


@dataclass(frozen=True)
class LaterSource:
    """A table's second source, or a further one."""

    dataset: DatasetSpec | None = None  # either this ...
    source_table: str | None = None  # ... or this
    key: tuple[ColumnSpec, ...] = ()  # the business key, as this source feeds it

    @property
    def name(self) -> str:
        return self.dataset.name if self.dataset else self.source_table or ""


# The fields of a TableSpec that apply to its first source alone.
_FIRST_SOURCE_FIELDS = frozenset(
    {"rules", "where", "deletes_missing", "deletes_where", "max_deletes", "changed_at", "sequence"}
    | {"watermark", "lookback"}
)


@dataclass(frozen=True)
class TableSpec:
    """A row of tables.csv. In the catalog it also has its columns, and a `schema.*` row has become many tables."""

    name: str  # schema.name; the schema ends at the first dot
    dataset: DatasetSpec | None = None  # the source is either this ...
    source_table: str | None = None  # ... or this
    later_sources: tuple[LaterSource, ...] = ()
    source_name: str = ""  # set only by `for_source`
    load: LoadKind = "merge"
    target: DatasetSpec | None = None
    publish: DatasetSpec | None = None  # where a copy of it is kept
    parameters: Mapping[str, str] = field(default_factory=dict)  # for the source, `schema` and `table` included
    target_parameters: Mapping[str, str] = field(default_factory=dict)  # for the paths of `target` and `publish`
    columns: tuple[ColumnSpec, ...] = ()  # the named columns, including those from rows with a glob
    rules: tuple[ColumnSpec, ...] = ()  # the rows of columns.csv whose `column` is `*`
    where: str | None = None
    project: str | None = None
    stage: int | None = None
    active: bool = True
    deletes_missing: bool = False
    deletes_where: str | None = None
    max_deletes: Limit | None = None
    max_rejects: Limit = Limit()
    on_drift: Literal["report", "add", "fail", "ignore"] = "report"
    on_rewrite: Literal["hold", "replace", "add"] = "hold"
    max_age: timedelta | None = None
    max_ahead: timedelta = timedelta(days=2)
    changed_at: str | None = None
    sequence: str | None = None
    changes: Literal["log"] | None = None
    watermark: str | None = None
    lookback: timedelta | Decimal | None = None
    renamed_from: str | None = None
    keeps_text: tuple[str, ...] = ()  # for staging: the untyped columns whose values must stay as written; `*` for all
    case_collisions: tuple[str, ...] = ()  # a wildcard's values of {table}, if several give this name
    description: str = ""
    extras: Mapping[str, str] = field(default_factory=dict)
    place: str = field(default="", compare=False)

    @property
    def by_source(self) -> tuple["TableSpec", ...]:
        """The table as each of its sources feeds it. With one source, that is the table itself."""
        return tuple(map(self.for_source, ["", *(source.name.casefold() for source in self.later_sources)]))

    def for_source(self, name: str) -> "TableSpec":
        """Gives the table as if this were its only source, with the key and the columns that it feeds.

        `name` is in lower case. An empty one stands for the first source, as does one that the table no longer has.
        """
        if not self.later_sources:
            return self
        source = next((each for each in self.later_sources if each.name.casefold() == name), None)
        key, name = {column.name: column for column in source.key} if source else {}, name if source else ""
        columns = tuple(key.get(c.name, c) for c in self.columns if c.key or c.from_source == name)
        own = replace(self, later_sources=(), source_name=name, columns=columns)
        if not source:
            return own
        plain = TableSpec(self.name)
        own = replace(own, **{setting: getattr(plain, setting) for setting in _FIRST_SOURCE_FIELDS})
        on_drift = "report" if self.on_drift == "add" else self.on_drift
        return replace(own, dataset=source.dataset, source_table=source.source_table, on_drift=on_drift)

    @property
    def source_label(self) -> str:
        """Identifies one source of a table: `dw.part` for the first, and `dw.part|crm` for a later one."""
        return f"{self.name}|{self.source_name}" if self.source_name else self.name

    @property
    def datasets(self) -> tuple[DatasetSpec, ...]:
        """Those of its sources that are datasets."""
        return tuple(filter(None, [self.dataset, *(source.dataset for source in self.later_sources)]))

    @property
    def surrogate_key(self) -> ColumnSpec | None:
        return next((column for column in self.columns if column.key == "surrogate"), None)

    @property
    def has_hash_key(self) -> bool:
        return any(column.hashed for column in self.columns)

    @property
    def business_key(self) -> tuple[ColumnSpec, ...]:
        return tuple(column for column in self.columns if column.key == "business")

    @property
    def references(self) -> tuple[ColumnSpec, ...]:
        return tuple(column for column in self.columns if column.references)

    @property
    def versioned(self) -> bool:
        """Whether it keeps history, because a column has `scd=2`."""
        return any(column.scd == 2 for column in (*self.columns, *self.rules))

    @property
    def is_plain_copy(self) -> bool:
        """Whether it takes every row and column of its source as it is."""
        return not (self.columns or self.where or any(rule.type or rule.source or rule.formats for rule in self.rules))

    @property
    def has_deletes(self) -> bool:
        return self.deletes_missing or self.deletes_where is not None or self.changes == "log"

    @property
    def needs_complete_deliveries(self) -> bool:
        """Whether a row that a delivery lacks is removed, so that a partial delivery would lose data."""
        return self.deletes_missing or self.load in ("replace", "consolidate")
