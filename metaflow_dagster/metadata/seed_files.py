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
    "Each row is a dataset: it says where some data is, and how to read or write it.",
    (
        Field(
            "dataset",
            "The name by which tables.csv refers to it. It may not contain a dot.",
            cells.dataset_name,
            required=True,
        ),
        Field(
            "path",
            "For files, a glob such as `in/{date}.csv`, where `**` matches folders at any depth. For a database, "
            "`schema.table`, or a `.sql` file in the home with one query. For a [Python function](python.md), "
            "`api.py:customers`.",
            required=True,
        ),
        Field(
            "connection",
            "The name of a [connection](connections.md) in settings.toml, or `warehouse`. Default: the home folder.",
        ),
        Field(
            "format",
            "`csv`, `fixed`, `parquet`, `json`, `jsonl`, `xlsx`, `xls`, `xlsb`, `ods` or [`delta`](publishing.md). "
            "Default: what the file's extension says.",
            one_of(*get_args(FileFormat)),
        ),
        Field(
            "delimiter",
            "What separates the fields: one or more characters, `tab`, `space`, `none`, or a code such as `\\x01`. "
            "Default: detected from the file.",
            cells.delimiter,
        ),
        Field("quote", 'The character that quotes a field, or `none`. Default: `"`.', cells.character),
        Field(
            "escape",
            "`\\`, for files from Spark, Hive and MySQL that escape with a backslash. `\\N` is then NULL.",
            cells.character,
        ),
        Field("comment", "Lines that start with this text, such as `#`, are ignored."),
        Field(
            "encoding",
            "Such as `shift_jis`. By default UTF-8, UTF-16 with a BOM and Windows-1252 are detected from the file.",
            cells.encoding,
        ),
        Field("header", "`false` if the file has no row of column names. Default: `true`.", cells.boolean),
        Field(
            "skip_rows",
            "How many records to skip at the top. By default, title rows above the header are detected and skipped.",
            cells.count,
        ),
        Field(
            "skip_footer",
            "How many records to skip at the end. Write `0` to load a last row that looks like totals as data.",
            cells.count,
        ),
        Field(
            "footer_count",
            "A `/regex/` whose one group finds the row count in the footer, such as `/TRAILER (\\d+)/`. The file is "
            "held if it has another number of rows.",
            cells.footer_pattern,
        ),
        Field("records", "Where the array of records is in a JSON document, as a dotted path such as `data.items`."),
        Field("sheet", "The name of the workbook's sheet."),
        Field(
            "decimal",
            "The decimal mark, `.` or `,`. Once it is set, the other mark may separate thousands.",
            one_of(".", ","),
        ),
        Field("null_values", "Texts to read as NULL, such as `-|n/a`.", cells.pipe_list),
        Field(
            "timezone",
            "The time zone of times that have no offset, such as `Europe/Berlin`. Default: UTC.",
            cells.timezone,
        ),
        Field(
            "ready", "The name of a marker file, such as `_SUCCESS`. Files are not loaded until their folder has it."
        ),
        Field(
            "formulas",
            "For a CSV target. `escape` (default) puts an apostrophe before text that a spreadsheet would run as a "
            "formula. `keep` writes it as it is.",
            one_of("escape", "keep"),
        ),
        Field(
            "retention",
            "How long a published Delta table keeps the files of its earlier versions, such as `48h`. Default: `7d`.",
            cells.duration,
        ),
        Field(
            "asset",
            "The key of your own Dagster asset that produces this data, such as `airbyte/{table}`. When that asset "
            "is materialized, the load starts. Separate several with `|`.",
            cells.asset_keys,
        ),
        Field("description", "Shown in Dagster."),
    ),
    required=True,
)

TABLES = SeedFile(
    "tables.csv",
    "Each row is a table to build: it says where the rows come from, and how they are loaded.",
    (
        Field(
            "table",
            "`schema.name`, or `schema.*` for [many tables](#many-tables-from-one-row).",
            cells.table_name,
            required=True,
        ),
        Field(
            "source",
            "A dataset, another table, or `other.*`. A `merge` may have [several](several-sources.md): `erp|crm`.",
            required=True,
        ),
        Field(
            "load",
            "`merge` (default) inserts and updates members by their business key. `append` adds each delivery's "
            "rows. `replace` keeps only the newest delivery. `consolidate` keeps the rows of all files now present, "
            "matching their columns by name.",
            one_of("merge", "append", "replace", "consolidate"),
        ),
        Field("target", "A file dataset to write, instead of a table in the warehouse. Not for `merge`."),
        Field("publish", "A `delta` or `parquet` dataset in which to keep a [copy of the whole table](publishing.md)."),
        Field(
            "parameters",
            "Values for the `{parameters}` in paths and cells, such as `region=north|year=2026`. `target.name=value` "
            "applies only to the path of `target` or `publish`.",
            cells.assignments,
        ),
        Field(
            "where",
            "A SQL condition on source columns. Only rows that meet it are loaded. A database source runs it itself, "
            "in its own dialect.",
            sql=True,
        ),
        Field("project", "The name of a group of tables. You can select by it, and Dagster shows it."),
        Field("stage", "A whole number. Within a project, the tables of a lower stage load first.", cells.integer),
        Field("active", "`false` leaves the table out of every run. Default: `true`.", cells.boolean),
        Field(
            "deletes",
            "`missing` treats each delivery as a snapshot, and deletes the members that it lacks. A SQL condition, "
            "such as `op = 'd'`, marks the rows of a change feed that are deletes. Default: nothing is deleted.",
            sql=True,
        ),
        Field(
            "max_deletes",
            "A delivery that would delete more than this count or percentage is held. By default, `deletes=missing` "
            "holds one that deletes every member, or more than ten that are also more than 30%. By default, "
            "`replace` and `consolidate` hold one that would empty the table.",
            cells.limit,
        ),
        Field(
            "max_rejects",
            "How many [bad rows](mapping.md#bad-rows) of a delivery may go to quarantine, as a count or a "
            "percentage. With more, it is held. Default: 0.",
            cells.limit,
        ),
        Field(
            "on_drift",
            "What to do about a [source column that nothing maps](mapping.md#columns-that-nothing-names): `report` "
            "it (default), `add` it to the table, `fail`, which holds the delivery, or `ignore` it.",
            one_of("report", "add", "fail", "ignore"),
        ),
        Field(
            "on_rewrite",
            "For `append`, what to do if an undated file changes after it was loaded: `hold` it (default), `replace` "
            "its earlier rows, or `add` its rows to them.",
            one_of("hold", "replace", "add"),
        ),
        Field(
            "max_age",
            "The table is reported as stale after this long without a delivery, such as `26h`.",
            cells.duration,
        ),
        Field(
            "max_ahead",
            "A delivery is held if its date, a `changed_at` or a watermark is further than this in the future. "
            "Default: `2d`.",
            cells.duration,
        ),
        Field(
            "changed_at",
            "For `merge`, the column that says when each row took effect. It may be a column of the table or of the "
            "source.",
        ),
        Field(
            "sequence",
            "The column that orders rows with the same `changed_at`. It may be a column of the table or of the source.",
        ),
        Field(
            "watermark",
            "A source column that only rises, such as `updated_at`, for [incremental reads](landing.md#watermarks). "
            "Each read starts at the highest value loaded so far. Not for files, nor for a table as the source.",
        ),
        Field(
            "changes",
            "`log` copies a PostgreSQL table once, and then reads each insert, update and delete from [the server's "
            "log](postgresql-log.md).",
            one_of("log"),
        ),
        Field(
            "renamed_from",
            "The table's former name. The stored table is renamed, and keeps its history and keys.",
            cells.table_name,
        ),
        Field(
            "lookback",
            "How far before the stored watermark each read starts, to catch rows that were committed late: a number, "
            "or a duration such as `10m`.",
            cells.lookback,
        ),
        Field("description", "Shown in Dagster."),
    ),
    required=True,
)

COLUMNS = SeedFile(
    "columns.csv",
    "Each row is a column of a table: its type, its source, and whether it is a key, keeps history or refers "
    "to another table. A table with no row here takes every source column.",
    (
        Field(
            "table",
            "A table, or a glob such as `dw.Dim*`. A row that names the table overrides a glob's row for the same "
            "column.",
            required=True,
        ),
        Field(
            "column",
            "The column's name. `*` stands for every source column that no other row uses, or for those that a "
            "`/regex/` in `source` matches.",
            required=True,
        ),
        Field(
            "type",
            "One of the [types](#types), or a name from data_types.csv. Default: the source's own type, which for a "
            "text file is text.",
        ),
        Field(
            "key",
            "`business` makes it part of the key that identifies a member in the source. `surrogate` makes it a "
            "generated counter (`bigint` by default). `hash` makes it a surrogate key that is the MD5 of the "
            "business key. A `merge` needs a business key, unless its source is a database table with a primary key.",
            one_of("surrogate", "hash", "business"),
        ),
        Field(
            "scd",
            "What a changed value does. `1` overwrites the old one (default). `2` starts a new version of the "
            "member. `0` keeps the first value that is not NULL.",
            cells.scd,
        ),
        Field(
            "from",
            "For a table with several sources, the one that feeds this column. Default: the first, or all of them "
            "for a business key, which may also have a row for each.",
        ),
        Field(
            "source",
            "The [source column](#the-source-cell): a name, `#3`, `/regex/` or, in a fixed-width file, `@1-5`. "
            "Default: the column's own name.",
        ),
        Field(
            "expression",
            "A SQL expression on source columns, such as `qty * price`, to use instead of `source`.",
            sql=True,
        ),
        Field(
            "format",
            "How a date or time is written: strftime layouts, tried in order, such as `%d/%m/%Y|%d/%m/%y`; or "
            "`epoch_s`, `epoch_ms` or `epoch_us`. Default: any spelling that [can mean only one "
            "date](mapping.md#dates-and-times).",
            cells.date_formats,
        ),
        Field(
            "normalize",
            "[Cleans up a text value](several-sources.md#keys-that-are-spelt-differently), as in `trim|upper`. The "
            "steps are `unicode`, `trim`, `zeros`, and `upper` or `lower`. Those of a business key also apply to "
            "every reference to it.",
            cells.normalizing_steps,
        ),
        Field(
            "optional", "`true` lets a delivery lack the column. Stored values then stay as they are.", cells.boolean
        ),
        Field("required", "`true` makes a row with NULL here a bad row.", cells.boolean),
        Field(
            "allowed",
            "The permitted values, such as `gold|iron`. Any other value makes a bad row, but NULL does not.",
            cells.pipe_list,
        ),
        Field(
            "check",
            "A SQL condition on the table's own columns, such as `qty > 0`. False makes a bad row, but NULL does not.",
            sql=True,
        ),
        Field(
            "sensitive",
            "`true` [masks the values](sensitive-data.md) wherever they are shown, and lets `mfd erase` blank them.",
            cells.boolean,
        ),
        Field(
            "references",
            "The parent table. The source gives the parent's business key, and this column stores the key of the "
            "parent's row.",
        ),
        Field(
            "on_missing",
            "What to do if [the parent has no such member](history.md#a-parent-that-is-not-there): `infer` one, "
            "point at the `unknown` member -1, or `reject` the row. The default is to infer, but to hold a delivery "
            "that misses more than ten parents that are also more than 30% of those it names.",
            one_of("infer", "unknown", "reject"),
        ),
        Field(
            "as_of",
            "Which version to point at, if the parent has versions: `current`, or the one in force at the time in "
            "this date or timestamp column of the table.",
        ),
        Field("renamed_from", "The column's former name. The stored column is renamed, and keeps its values."),
        Field("description", "Becomes the column's comment in the warehouse and in Dagster."),
    ),
)

DATA_TYPES = SeedFile(
    "data_types.csv",
    "Each row is a custom type: your own name for a type, such as `amount` for `decimal(12,2)`. One edit "
    "here changes every column that uses it.",
    (
        Field("name", "The name to use in the `type` column of columns.csv.", required=True),
        Field("type", "The type that it stands for.", parse_type, required=True),
        Field("description", "A note for the reader."),
    ),
)

CHECKS = SeedFile(
    "checks.csv",
    "Each row is a check: a query that runs on a table before its load commits, and must find nothing wrong.",
    (
        Field(
            "table",
            "A table, or a glob such as `dw.Dim*`. A row that names the table overrides a glob's check of the same "
            "name.",
            required=True,
        ),
        Field("check", "The check's name.", cells.check_name, required=True),
        Field(
            "sql",
            "A query on the warehouse, or a `.sql` file in the home. The check fails if it returns any row. `{this}` "
            "stands for the table.",
            required=True,
            sql=True,
        ),
        Field(
            "equals",
            "A second query, or a `.sql` file. With it, each query must return one value, and the check fails if the "
            "two differ.",
            sql=True,
        ),
        Field(
            "connection",
            "The connection on which `equals` runs. Default: the table's source database if it has one, or else "
            "`warehouse`.",
        ),
        Field(
            "tolerance",
            "How far the two numbers may differ: an amount such as `0.01`, or a share of the value of `equals`, such "
            "as `2%`.",
            cells.tolerance,
        ),
        Field(
            "severity",
            "What a failure does. `hold` (default) rolls the load back and holds the delivery. `warn` lets it "
            "commit, and records the failure.",
            one_of("hold", "warn"),
        ),
        Field("description", "Shown in Dagster."),
    ),
)

VIEWS = SeedFile(
    "views.csv",
    "Each row is a view to keep in the warehouse. It is created once its tables exist, and again when its "
    "query changes.",
    (
        Field("view", "Its name, as `schema.name`.", cells.table_name, required=True),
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
