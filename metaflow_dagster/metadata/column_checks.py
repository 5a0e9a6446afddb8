"""The rules that a table's columns must keep, whatever other tables there are."""

from collections.abc import Iterator

from metaflow_dagster.metadata.dataset_rows import is_known
from metaflow_dagster.metadata.problems import Problems
from metaflow_dagster.metadata.settings import Settings
from metaflow_dagster.metadata.source_cells import character_range
from metaflow_dagster.metadata.specs import ColumnSpec, TableSpec


def check_columns(table: TableSpec, settings: Settings, problems: Problems) -> None:
    audit = set() if table.target else {name.casefold() for name in settings.audit_columns.values()}
    for column in table.columns:
        for fault in (*_own_faults(column), *_faults_in_table(column, table), *_name_faults(column, table, audit)):
            problems.add(column.place, fault)
    for own in table.by_source[1:]:
        check_columns(own, settings, problems)
    for rule in table.rules:
        for fault in (*_rule_faults(rule), *_faults_in_table(rule, table)):
            problems.add(rule.place, fault)
    for extra in [column for column in table.columns if column.key == "surrogate"][1:]:
        problems.add(extra.place, f"'{extra.name}' is a second surrogate key of {table.name}. Keep one.")


def lacks_business_key(table: TableSpec) -> bool:
    """A database table can still give its primary key when it is read."""
    dataset = table.dataset
    has_no_key = dataset and (dataset.holds_files or dataset.kind == "delta") and is_known(dataset)
    needs_one = has_no_key or bool(dataset.query) if dataset else table.source_table
    return (
        bool(needs_one or table.later_sources) and table.load == "merge" and not table.target and not table.business_key
    )


def _own_faults(column: ColumnSpec) -> Iterator[str]:
    if column.key == "surrogate":
        yield from _surrogate_faults(column)
    if column.source and column.expression:
        yield f"'{column.name}' has both a source and an expression. Keep one."
    if column.key and column.scd != 1:
        yield f"'{column.name}' is a key, which never changes, so scd={column.scd} means nothing. Empty the cell."
    if column.required and column.optional:
        yield f"'{column.name}' is both required and optional, but a delivery without it would give NULL. Keep one."
    if not column.references:
        yield from _plain_faults(column)


def _plain_faults(column: ColumnSpec) -> Iterator[str]:
    for name in _used(column, "on_missing", "as_of"):
        yield f"'{name}' is for a reference, and '{column.name}' is none. Set 'references', or empty the cell."
    if len(column.source) > 1:
        yield (
            f"' + ' joins the key parts of a reference, and '{column.name}' is none. "
            "Use 'expression' to compute a value, or put a name that has ' + ' in double quotes."
        )
    if column.normalize and column.type and column.type.kind != "text":
        yield f"'normalize' is for text, and '{column.name}' is {column.type}. Empty the cell."
    if column.formats and (column.type is None or column.type.kind not in ("date", "time", "timestamp")):
        yield f"'format' reads dates and times. Give '{column.name}' the type date, time or timestamp."


def _surrogate_faults(column: ColumnSpec) -> Iterator[str]:
    if column.hashed:
        if column.type and (column.type.kind != "text" or (column.type.length or 32) < 32):
            yield f"the hash key '{column.name}' is 32 hex digits and cannot be {column.type}. Empty its type."
    elif column.type and column.type.kind not in ("int", "bigint"):
        yield f"the surrogate key '{column.name}' is a counter and cannot be {column.type}. Use int or bigint."
    for name in _used(
        column,
        "source",
        "expression",
        "references",
        "normalize",
        "optional",
        "sensitive",
        "required",
        "allowed",
        "check",
    ):
        yield f"the surrogate key '{column.name}' is generated, so '{name}' means nothing. Empty the cell."


def _rule_faults(rule: ColumnSpec) -> Iterator[str]:
    for name in _used(rule, "key", "expression", "references", "on_missing", "as_of", "renamed_from", "check"):
        yield f"a * row stands for many columns and cannot have '{name}'. Give that column a row of its own."
    if len(rule.source) > 1 or any(selector.kind != "pattern" for part in rule.source for selector in part):
        yield "the source of a * row is a /regex/. Put it between slashes, or empty the cell to take every column."


def _faults_in_table(column: ColumnSpec, table: TableSpec) -> Iterator[str]:
    if column.scd != 1 and table.load != "merge":
        yield f"scd={column.scd} works only with load=merge, and {table.name} is '{table.load}'. Empty the cell."
    if column.hashed and table.load != "merge":
        yield f"key=hash works only with load=merge, and {table.name} is '{table.load}'. Use key=surrogate."
    if table.dataset and table.dataset.format == "fixed":
        for selector in (selector for part in column.source for selector in part):
            if selector.value.startswith("@") and not character_range(selector.value):
                yield f"'{selector}' is no range of characters. Give the first and the last, from 1, as in @1-5."
    if table.target and (column.references or column.key == "surrogate"):
        yield f"{table.name} is written to a file, which has no references or surrogate key. Remove '{column.name}'."


def _name_faults(column: ColumnSpec, table: TableSpec, audit: set[str]) -> Iterator[str]:
    if column.name.casefold() in audit:
        yield f"'{column.name}' is the name of an audit column. Rename it, or that one under [audit_columns]."
    if former := column.renamed_from:
        others = (other for other in table.columns if other is not column)
        names = {name.casefold() for other in others for name in (other.name, other.renamed_from) if name}
        if former.casefold() in names | audit:
            yield f"'{column.name}' cannot be renamed from '{former}', which another column claims. Change one."


def _used(column: ColumnSpec, *names: str) -> list[str]:
    return [name for name in names if getattr(column, name)]
