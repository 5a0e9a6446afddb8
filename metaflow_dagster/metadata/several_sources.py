"""Validates a table with several sources, and assigns each of its columns to one by the `from` cell."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from metaflow_dagster.errors import suggestion
from metaflow_dagster.metadata.problems import Problems
from metaflow_dagster.metadata.specs import ColumnSpec, TableSpec

# A key column may have a row for each source. These cells describe the column itself, so one row says them for all.
_SAME_FOR_ALL = ("type", "references", "on_missing", "as_of", "renamed_from")


def source_list_problems(table: TableSpec, names: Sequence[str]) -> Iterator[str]:
    """Checks a row of tables.csv whose `source` lists these names."""
    if len({name.casefold() for name in names}) < len(names):
        yield f"'{'|'.join(names)}' names a source twice. To read the same files in two ways, declare two datasets."
    if len(names) > 1 and table.load != "merge":
        yield f"several sources work only with load=merge, and this is '{table.load}'. Give each a table of its own."
    if len(names) > 1 and any(name.endswith(".*") for name in (table.name, *names)):
        yield "schema.* stands for tables with one source. Give the table with several sources a row of its own."


def assign_sources(table: TableSpec, problems: Problems) -> TableSpec:
    """Resolves each column's `from`. The business key's rows for later sources move into `later_sources`."""
    if not (table.later_sources or any(column.from_source for column in (*table.columns, *table.rules))):
        return table
    rows: dict[str, list[ColumnSpec]] = {}
    for column in table.columns:
        rows.setdefault(column.name.casefold(), []).append(_with_checked_from(table, column, problems))
    first = _source_names(table)[0].casefold()
    keys = {name: _key_rows(table, each, problems) for name, each in rows.items() if each[0].key == "business"}
    columns = [keys[name][0] if name in keys else _non_key_column(each, first, problems) for name, each in rows.items()]
    later = [
        replace(source, key=tuple(key[number] for key in keys.values()))
        for number, source in enumerate(table.later_sources, 1)
    ]
    for rule in table.rules:
        if _with_checked_from(table, rule, problems).from_source not in ("", first):
            problems.add(rule.place, "a * row takes from the first source only. Give each other column its own row.")
    rules = tuple(replace(rule, from_source="") for rule in table.rules)
    return replace(table, columns=tuple(columns), rules=rules, later_sources=tuple(later))


def _source_names(table: TableSpec) -> list[str]:
    first = table.dataset.name if table.dataset else table.source_table or ""
    return [first, *(source.name for source in table.later_sources)]


def _with_checked_from(table: TableSpec, column: ColumnSpec, problems: Problems) -> ColumnSpec:
    """Reports a `from` that names none of the table's sources. Returns the column with it in lower case."""
    names = _source_names(table)
    if column.from_source and all(names) and column.from_source.casefold() not in map(str.casefold, names):
        remedy = suggestion(column.from_source, names) or f" List it in 'source' at {table.place}, after a |."
        problems.add(column.place, f"from: '{column.from_source}' is no source of {table.name}.{remedy}")
    return replace(column, from_source=column.from_source.casefold())


def _non_key_column(rows: Sequence[ColumnSpec], first: str, problems: Problems) -> ColumnSpec:
    """Returns the one row of a column outside the business key. `first` is the name of the first source."""
    column, *others = rows
    for other in others:
        problems.add(other.place, _declared_twice(other, column))
    if column.from_source and column.key:
        problems.add(column.place, f"the surrogate key '{column.name}' comes from no source. Empty 'from'.")
    elif column.from_source not in ("", first) and not (column.type or column.references):
        problems.add(column.place, _needs_a_type(column))
    return replace(column, from_source="") if column.from_source == first else column


def _key_rows(table: TableSpec, rows: Sequence[ColumnSpec], problems: Problems) -> list[ColumnSpec]:
    """Returns a business key column once for each source, in their order.

    A row with no `from` applies to the sources that have no row of their own.
    """
    for other in (row for row in rows if not row.key):
        problems.add(other.place, _declared_twice(other, rows[0]))
    shared = {"name": rows[0].name, "sensitive": any(row.sensitive for row in rows), "from_source": ""}
    for cell in _SAME_FOR_ALL:
        given = [row for row in rows if getattr(row, cell)]
        if given:
            shared[cell] = getattr(given[0], cell)
        for row in (row for row in given if str(getattr(row, cell)).casefold() != str(shared[cell]).casefold()):
            problems.add(row.place, f"'{row.name}' has another {cell} at {given[0].place}. Make them the same.")
    if table.later_sources and not shared.keys() & {"type", "references"}:
        problems.add(rows[0].place, _needs_a_type(rows[0]))
    by_source, chosen = {row.from_source: row for row in rows}, []
    for name in _source_names(table):
        if not (own := by_source.get(name.casefold()) or by_source.get("")) and name:
            remedy = f"Add a row for it with from={name}, or empty 'from' to let this row serve every source."
            problems.add(rows[0].place, f"the key column '{rows[0].name}' has no row for '{name}'. {remedy}")
        chosen.append(replace(own or rows[0], **shared))  # type: ignore[arg-type]
    return [chosen[0], *(_normalized_like(chosen[0], row, problems) for row in chosen[1:])]


def _normalized_like(first: ColumnSpec, row: ColumnSpec, problems: Problems) -> ColumnSpec:
    """Adds the first source's `normalize` steps to another source's row for a key column.

    References read a key as the first source does, so no other source may store it in another form.
    """
    steps = tuple(dict.fromkeys((*first.normalize, *row.normalize)))
    if {"upper", "lower"} <= set(steps):
        problems.add(row.place, f"'{row.name}' is normalized to another case at {first.place}. Make them the same.")
    return replace(row, normalize=steps)


def _declared_twice(row: ColumnSpec, earlier: ColumnSpec) -> str:
    return (
        f"the column '{row.name}' is already declared at {earlier.place}. Only a business key has a row for each "
        "source: set key to 'business' in both, or give this column another name."
    )


def _needs_a_type(column: ColumnSpec) -> str:
    return f"'{column.name}' needs a type, or it would depend on which source delivers first. Give it one."
