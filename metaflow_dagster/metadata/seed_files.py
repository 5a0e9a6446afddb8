"""Every column of every seed, declared once: its name, how its cell is read and what the manual says of it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import get_args

from metaflow_dagster.metadata import cells
from metaflow_dagster.metadata.cells import one_of
from metaflow_dagster.metadata.column_types import parse_type
from metaflow_dagster.metadata.specs import FileFormat

FOLDER = "metadata_seeds"


@dataclass(frozen=True)
class Field:
    """A column of a seed, or a setting. `meaning` is its text in docs/seeds.md, and `sql` says that it holds SQL."""

    name: str
    meaning: str
    parse: Callable[[str], object] = str
    required: bool = False
    sql: bool = False


@dataclass(frozen=True)
class SeedFile:
    """One CSV file of the seeds, and the columns that it may have."""

    file: str
    purpose: str
    fields: tuple[Field, ...]
    required: bool = False

    @property
    def place(self) -> str:
        """Its path from the home, as messages show it."""
        return f"{FOLDER}/{self.file}"

    @cached_property
    def by_name(self) -> dict[str, Field]:
        return {field.name: field for field in self.fields}


DATASETS = SeedFile(
    "datasets.csv",
    "Where data lives and how it is written.",
    (
        Field("dataset", "The dataset's name. It has no dot.", cells.dataset_name, required=True),
        Field(
            "path",
            "For files, a glob with `{parameters}`, where `**` reaches any depth. For a database, `schema.table` "
            "or a `.sql` file in the home with one query. For a [Python function](python.md), `api.py:customers`.",
            required=True,
        ),
        Field("connection", "A connection of settings.toml, or `warehouse`. Default: the home folder."),
        Field(
            "format",
            "`csv`, `fixed`, `parquet`, `json`, `jsonl`, `xlsx`, `xls`, `xlsb`, `ods` or [`delta`](publishing.md). "
            "Default: what the file's extension says.",
            one_of(*get_args(FileFormat)),
        ),
        Field(
            "delimiter",
            "One character or several, `tab`, `space`, `none`, or a code such as `\\x01`. Default: told from the file.",
            cells.delimiter,
        ),
        Field("quote", 'One character, or `none`. Default: `"`.', cells.character),
        Field("escape", "`\\`, for files from Spark, Hive and MySQL. `\\N` is then NULL.", cells.character),
        Field("comment", "Lines that start with this, such as `#`, are not records."),
        Field("encoding", "Default: UTF-8, UTF-16 with a BOM or Windows-1252, told from the file.", cells.encoding),
        Field("header", "`false` if no record names the columns. Default: `true`.", cells.boolean),
        Field("skip_rows", "How many records to pass over at the top. Default: any title rows.", cells.count),
        Field(
            "skip_footer",
            "How many records to pass over at the end. `0` says that a last row of totals is data.",
            cells.count,
        ),
        Field(
            "footer_count",
            "A `/regex/` with one group, which finds the number of rows in the footer. Another count holds the file.",
            cells.footer_pattern,
        ),
        Field("records", "The dotted path of the array of records in a JSON document, such as `data`."),
        Field("sheet", "The sheet of a workbook."),
        Field("decimal", "The decimal mark, `.` or `,`. With it set, the other may group digits.", one_of(".", ",")),
        Field("null_values", "Texts that mean NULL, such as `-|n/a`.", cells.pipe_list),
        Field("timezone", "The zone of times that name none, such as `Europe/Berlin`. Default: UTC.", cells.timezone),
        Field("ready", "A marker file, such as `_SUCCESS`. Files wait until their folder has it."),
        Field(
            "formulas",
            "For a CSV target: `escape` (default) puts an apostrophe before text that a spreadsheet would run, and "
            "`keep` does not.",
            one_of("escape", "keep"),
        ),
        Field(
            "retention",
            "How long a published Delta table keeps the files of its earlier versions, such as `48h`. Default: `7d`.",
            cells.duration,
        ),
        Field(
            "asset",
            "The key of your own Dagster asset that produces the dataset, such as `airbyte/{table}`, or several with "
            "`|` between. Its materialization triggers the load.",
            cells.asset_keys,
        ),
        Field("description", "Shown in Dagster."),
    ),
    required=True,
)

TABLES = SeedFile(
    "tables.csv",
    "What to build, from what, and how.",
    (
        Field("table", "`schema.name`, or `schema.*` for many tables.", cells.table_name, required=True),
        Field(
            "source", "A dataset, another table, or `other.*`. A `merge` may have several: `erp|crm`.", required=True
        ),
        Field(
            "load",
            "`merge` (default) inserts and updates members. `append` adds rows. `replace` keeps the newest delivery. "
            "`consolidate` keeps all the files now present, joined by column name.",
            one_of("merge", "append", "replace", "consolidate"),
        ),
        Field("target", "A file dataset to write instead of a warehouse table. Not for `merge`."),
        Field("publish", "A `delta` or `parquet` dataset that is kept as a [copy of the whole table](publishing.md)."),
        Field("parameters", "`name=value`, or `target.name=value` for `target` or `publish` alone.", cells.assignments),
        Field("where", "A SQL condition on source columns. A database source runs it, in its own dialect.", sql=True),
        Field("project", "A group of tables, to select and to show in Dagster."),
        Field("stage", "A whole number. Within a project, lower stages load first.", cells.integer),
        Field("active", "`false` leaves the table out of every run. Default: `true`.", cells.boolean),
        Field(
            "deletes",
            "`missing` deletes the members that a delivery lacks. A SQL condition marks the delete rows of a change "
            "feed. Default: nothing is deleted.",
            sql=True,
        ),
        Field(
            "max_deletes",
            "A count or a percentage, past which a delivery is held. Default with `missing`: all live members, or over "
            "ten that are also over 30%. Default with `replace` and `consolidate`: the table may not become empty.",
            cells.limit,
        ),
        Field("max_rejects", "The count or percentage of bad rows that may go to quarantine. Default: 0.", cells.limit),
        Field(
            "on_drift",
            "What a source column that nothing maps leads to: `report` (default), `add`, `fail` or `ignore`.",
            one_of("report", "add", "fail", "ignore"),
        ),
        Field(
            "on_rewrite",
            "For `append`, what a rewritten undated file leads to: `hold` (default), `replace` its rows or `add` more.",
            one_of("hold", "replace", "add"),
        ),
        Field("max_age", "The table is stale after this long without a delivery, such as `26h`.", cells.duration),
        Field(
            "max_ahead",
            "A delivery is held if its date, a `changed_at` or a watermark is further in the future. Default: `2d`.",
            cells.duration,
        ),
        Field("changed_at", "For `merge`, the column, mapped or in the source, that says when each row took effect."),
        Field("sequence", "The column, mapped or in the source, that orders rows with the same `changed_at`."),
        Field("watermark", "For a database source, a rising column. Only rows from the stored mark on are read."),
        Field(
            "changes",
            "`log` copies a PostgreSQL table once, then takes each insert, update and delete from the server's log.",
            one_of("log"),
        ),
        Field("renamed_from", "The table's former name. It is renamed with its history and keys.", cells.table_name),
        Field("lookback", "How far before the mark to start: a number, or a time such as `10m`.", cells.lookback),
        Field("description", "Shown in Dagster."),
    ),
    required=True,
)

COLUMNS = SeedFile(
    "columns.csv",
    "Column mapping, keys, history and references. A table with no row here takes every source column.",
    (
        Field("table", "A table, or a glob such as `dw.Dim*`. A table's own row beats the glob's.", required=True),
        Field("column", "A name, or `*` for each unused source column that `source` matches.", required=True),
        Field("type", "A type or house type. Default: the source's own, which for a text file is text."),
        Field(
            "key",
            "`business`; `surrogate`, a counter (`bigint` by default); or `hash`, a surrogate key that is the MD5 of "
            "the business key. A `merge` needs a business key, unless its database source has a primary key.",
            one_of("surrogate", "hash", "business"),
        ),
        Field(
            "scd", "`1` overwrites (default), `2` keeps history, `0` keeps the first value that is not NULL.", cells.scd
        ),
        Field(
            "from",
            "Which of the table's sources feeds the column. Default: the first, or for a business key, all. "
            "A business key may have a row for each.",
        ),
        Field(
            "source",
            "The source column: a name, `#3`, `/regex/` or, in fixed width, `@1-5`. Default: the column's own name.",
        ),
        Field("expression", "A SQL expression on source columns, instead of `source`.", sql=True),
        Field(
            "format",
            "strftime layouts of a date or time, tried in order; or `epoch_s`, `epoch_ms` or `epoch_us`. "
            "Default: ISO 8601.",
            cells.date_formats,
        ),
        Field(
            "normalize",
            "Steps for a text value, such as `trim|upper`: `unicode`, `trim`, `zeros`, and `upper` or `lower`. On a "
            "business key they apply to every reference to it too.",
            cells.normalizing_steps,
        ),
        Field("optional", "`true` lets a delivery lack the column. Stored values then stay.", cells.boolean),
        Field("required", "`true` makes a row bad if the value is NULL.", cells.boolean),
        Field(
            "allowed", "The permitted values, such as `gold|iron`. Any other but NULL makes a row bad.", cells.pipe_list
        ),
        Field(
            "check",
            "A SQL condition on the converted row, such as `qty > 0`. False makes a row bad, and NULL does not.",
            sql=True,
        ),
        Field("sensitive", "`true` masks the values wherever they are shown; `erase` blanks them.", cells.boolean),
        Field("references", "The parent table, whose key this column holds."),
        Field(
            "on_missing",
            "For an absent parent: `infer` a member, point at the `unknown` member -1, or `reject` the row. Default: "
            "infer, but hold a delivery that misses over ten parents that are also over 30% of those it names.",
            one_of("infer", "unknown", "reject"),
        ),
        Field("as_of", "Which version of a versioned parent: `current`, or a date or timestamp column of this table."),
        Field("renamed_from", "The column's former name. It is renamed in place and keeps its values."),
        Field("description", "Becomes the column's comment in the warehouse and in Dagster."),
    ),
)

DATA_TYPES = SeedFile(
    "data_types.csv",
    "House types: your own names for types, so that one edit changes every column of a kind.",
    (
        Field("name", "The name to use in the `type` column of columns.csv.", required=True),
        Field("type", "The type that it stands for.", parse_type, required=True),
        Field("description", "A note for the reader."),
    ),
)

CHECKS = SeedFile(
    "checks.csv",
    "Queries that must find nothing wrong with a table before its load commits.",
    (
        Field("table", "A table, or a glob such as `dw.Dim*`. A table's own row beats the glob's.", required=True),
        Field("check", "The check's name.", cells.check_name, required=True),
        Field(
            "sql",
            "A query on the warehouse, or a `.sql` file in the home. Any row that it returns is a failure. "
            "`{this}` is the table.",
            required=True,
            sql=True,
        ),
        Field(
            "equals", "Another query, or a `.sql` file. Then each gives one value, and the two must agree.", sql=True
        ),
        Field("connection", "Where `equals` runs. Default: the table's source database, or else `warehouse`."),
        Field("tolerance", "How far two numbers may differ: `0.01`, or `2%` of that of `equals`.", cells.tolerance),
        Field(
            "severity",
            "`hold` (default) rolls the load back. `warn` lets it commit, and records the failure.",
            one_of("hold", "warn"),
        ),
        Field("description", "Shown in Dagster."),
    ),
)

VIEWS = SeedFile(
    "views.csv",
    "Views to keep in the warehouse. Each is made once its tables exist, and again when its query changes.",
    (
        Field("view", "`schema.name`.", cells.table_name, required=True),
        Field(
            "sql",
            "A query on the seeds' tables and their `_current` views, or a `.sql` file in the home.",
            required=True,
            sql=True,
        ),
        Field("description", "Shown in the data dictionary."),
    ),
)

SEED_FILES = {seed.file: seed for seed in (DATASETS, TABLES, COLUMNS, DATA_TYPES, CHECKS, VIEWS)}
