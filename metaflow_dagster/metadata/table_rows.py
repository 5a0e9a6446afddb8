"""Parses and validates tables.csv. `assembly` later expands the `schema.*` rows and adds the columns."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from metaflow_dagster.errors import suggestion
from metaflow_dagster.metadata import sql
from metaflow_dagster.metadata.cells import pipe_list
from metaflow_dagster.metadata.dataset_rows import has_valid_connection
from metaflow_dagster.metadata.file_formats import WRITABLE_FORMATS, extension, is_zip, known_format
from metaflow_dagster.metadata.placeholders import placeholder_names
from metaflow_dagster.metadata.problems import Problems, table_hint
from metaflow_dagster.metadata.seed_rows import Row, unique
from metaflow_dagster.metadata.several_sources import source_list_problems
from metaflow_dagster.metadata.specs import DatasetSpec, LaterSource, TableSpec
from metaflow_dagster.metadata.urls import scheme


def table_specs(rows: Sequence[Row], datasets: Mapping[str, DatasetSpec], problems: Problems) -> tuple[TableSpec, ...]:
    """Parses the rows of tables.csv, in their order."""
    by_name = {name.casefold(): dataset for name, dataset in datasets.items()}
    names = [row.cells["table"] for row in rows]
    return tuple(_table(row, by_name, names, problems) for row in unique(rows, "table", problems))


def _table(row: Row, datasets: Mapping[str, DatasetSpec], tables: Sequence[str], problems: Problems) -> TableSpec:
    """Parses and validates one row. `datasets` are by lower-case name, and `tables` serve to suggest a spelling."""
    names = [cell] if (cell := row.cells["source"]).casefold() in datasets else pipe_list(cell) or [cell]
    source, *later = (_source_fields(name, row, datasets, tables, problems) for name in names)
    dataset = source.get("dataset")
    runs_in_source = dataset is not None and (
        dataset.connection.kind == "database" or not has_valid_connection(dataset)
    )
    values = row.values(
        problems,
        where=sql.foreign_condition if runs_in_source else sql.expression,
        deletes=_deletes,
        target=lambda name: _dataset(name, datasets),
        publish=lambda name: _dataset(name, datasets),
    )
    all_parsed = len(values) == len(row.cells)
    del values["source"]
    name, given = values.pop("table", row.cells["table"]), values.pop("parameters", {})
    values |= values.pop("deletes", {}) | source | _parameters(name, given)
    used_datasets = [end for end in (dataset, values.get("target")) if end]
    values["active"] = values.get("active", True) and all(end.connection.active for end in used_datasets)
    values["later_sources"] = tuple(LaterSource(**each) for each in later)
    table = TableSpec(name, extras=row.extras, place=row.place, **values)
    if all_parsed:
        problems.add_all(row.place, (*_table_problems(table, given), *source_list_problems(table, names)))
    # If `load` is invalid, drop the source: later checks then skip the table, and report nothing that follows from it.
    return table if "load" in values or "load" not in row.cells else replace(table, dataset=None, source_table=None)


def _source_fields(
    name: str, row: Row, datasets: Mapping[str, DatasetSpec], tables: Sequence[str], problems: Problems
) -> dict[str, Any]:
    """Resolves one name in `source` to the field `dataset` or `source_table`. An unknown name is reported."""
    if name.casefold() in datasets:
        return {"dataset": datasets[name.casefold()]}
    if "." in name:
        return {"source_table": name}
    nearest = suggestion(name, (dataset.name for dataset in datasets.values()))
    remedy = nearest or table_hint(name, tables, "Declare it in datasets.csv.")
    problems.add(row.place, f"unknown source '{name}'.{remedy}")
    return {}


def _dataset(name: str, datasets: Mapping[str, DatasetSpec]) -> DatasetSpec:
    if name.casefold() not in datasets:
        nearest = suggestion(name, (dataset.name for dataset in datasets.values()))
        raise ValueError(f"unknown dataset '{name}'.{nearest or ' Declare it in datasets.csv.'}")
    return datasets[name.casefold()]


def _deletes(text: str) -> dict[str, object]:
    """Parses the `deletes` cell into the field `deletes_missing` or `deletes_where`."""
    if text.casefold() == "missing":
        return {"deletes_missing": True}
    if text.casefold() in ("true", "false", "yes", "no", "never", "none", "0", "1"):
        raise ValueError(f"'{text}' says nothing of a row. Write 'missing' or a SQL condition, or empty the cell.")
    if text.isalpha() and (nearest := suggestion(text, ["missing"])):
        raise ValueError(f"'{text}' would be read as a source column; if it is one, put it in quotes.{nearest}")
    return {"deletes_where": sql.expression(text)}


def _parameters(table: str, given: Mapping[str, str]) -> dict[str, dict[str, str]]:
    """Works out the fields `parameters` and `target_parameters`, with the defaults for `{schema}` and `{table}`."""
    schema, _, name = table.partition(".")
    shared = {"schema": schema} if name == "*" else {"schema": schema, "table": name}
    shared |= {key: value for key, value in given.items() if not key.startswith("target.")}
    for_target = {key.removeprefix("target."): value for key, value in given.items() if key.startswith("target.")}
    return {"parameters": shared, "target_parameters": shared | for_target}


def _table_problems(table: TableSpec, given: Mapping[str, str]) -> Iterator[str]:
    """Checks that a row's cells fit together. `given` is its `parameters` cell, parsed."""
    yield from _load_problems(table)
    yield from _parameter_problems(table, given)
    yield from _asset_problems(table)
    if table.source_table or (table.dataset and has_valid_connection(table.dataset)):
        yield from _source_problems(table)
        yield from _wildcard_problems(table, given)
        yield from _log_problems(table) if table.changes else ()
    if table.target and has_valid_connection(table.target):
        yield from _target_problems(table, table.target)


def _load_problems(table: TableSpec) -> Iterator[str]:
    """Checks that each cell suits the kind of load, and has the other cells that it needs."""
    for name, used in (("deletes", table.has_deletes and not table.changes), ("changed_at", table.changed_at)):
        if used and table.load != "merge":
            yield f"'{name}' works only with load=merge, and this is '{table.load}'. Empty the cell, or merge."
    if table.on_rewrite != "hold" and table.load != "append":
        yield f"'on_rewrite' works only with load=append, and this is '{table.load}'. Empty the cell."
    if table.max_deletes and not (table.has_deletes or table.needs_complete_deliveries):
        yield "'max_deletes' limits nothing, since this table never deletes. Set 'deletes', or empty the cell."
    if table.lookback is not None and not table.watermark:
        yield "'lookback' counts back from a watermark. Set 'watermark', or empty the cell."
    if table.sequence and not table.changed_at:
        yield "'sequence' orders the rows that have the same changed_at. Set 'changed_at', or empty the cell."
    if table.watermark and table.load in ("replace", "consolidate"):
        yield f"load={table.load} needs complete deliveries, and a watermark reads only new rows. Drop one of the two."


def _source_problems(table: TableSpec) -> Iterator[str]:
    kind = table.dataset.kind if table.dataset else "table"
    source = table.dataset.name if table.dataset else table.source_table
    if table.watermark and kind not in ("database", "warehouse", "python", "delta"):
        yield f"'watermark' is for database sources, and '{source}' is none. Empty the cell: only what is new loads."
    if table.load == "append" and table.dataset and table.dataset.is_polled and not table.watermark:
        yield appends_again(source)
    if table.load == "consolidate" and not (table.dataset and table.dataset.holds_files):
        yield f"load=consolidate joins files, and '{source}' is no file dataset. Did you mean 'replace'?"


def _log_problems(table: TableSpec) -> Iterator[str]:
    """Checks a table with `changes=log`."""
    dataset = table.dataset
    if not dataset or dataset.connection.kind != "database" or scheme(dataset.connection.url) not in ("postgresql", ""):
        source = dataset.name if dataset else table.source_table
        yield f"changes=log reads PostgreSQL's log, and '{source}' is in no PostgreSQL connection. Empty the cell."
    elif dataset.query is not None:
        yield f"changes=log follows a table, and '{dataset.name}' is a query. Stage its tables, and query those."
    if table.load != "merge":
        yield f"changes=log works only with load=merge, and this is '{table.load}'. Empty the cell, or merge."
    if table.later_sources:
        yield "changes=log works with one source. Give it a table of its own, and name that one here."
    for name in ("watermark", "changed_at"):
        if getattr(table, name):
            yield f"with changes=log, the log says what has changed and when. Empty '{name}'."


def appends_again(source: str | None) -> str:
    """Words the problem of an `append` table that has no watermark, and whose source is read whole on every run."""
    return f"load=append would add all rows of '{source}' again on every run. Set 'watermark', or use replace."


def _asset_problems(table: TableSpec) -> Iterator[str]:
    for dataset in table.datasets:
        for name in sorted(placeholder_names("|".join(dataset.asset)) - {"table", *table.parameters}):
            remedy = suggestion(name, ["table", *table.parameters]) or " Set it in 'parameters', or take it out."
            yield f"the asset of '{dataset.name}' has {{{name}}}, which is no parameter of this table.{remedy}"


def _wildcard_problems(table: TableSpec, given: Mapping[str, str]) -> Iterator[str]:
    many, source = table.name.endswith(".*"), table.source_table
    if source and source.endswith(".*") != many:
        yield f"'{table.name}' cannot come from '{source}'. Write schema.* in both cells, or in neither."
    if many and table.dataset and (table.dataset.query is not None or table.dataset.kind == "python"):
        what = "function" if table.dataset.kind == "python" else "query"
        yield f"'{table.dataset.name}' is a {what}, which lists no tables for '{table.name}'. Give each table a row."
    elif many and table.dataset and "{table}" not in table.dataset.path:
        yield f"'{table.name}' needs {{table}} in the path of '{table.dataset.name}', to find its tables. Add it."
    if table.renamed_from and (many or table.renamed_from.endswith(".*")):
        yield "renamed_from names one table. Give each table that is renamed a row of its own."
    if many and "table" in given:
        yield f"each table of '{table.name}' has its own {{table}}. Remove table={given['table']} from 'parameters'."


def _target_problems(table: TableSpec, target: DatasetSpec) -> Iterator[str]:
    if table.load == "merge":
        yield "a file target cannot be merged into. Set load to 'replace', 'consolidate' or 'append'."
    if target.format == "delta":
        yield f"the target '{target.name}' is a Delta table. Name it in 'publish' instead."
    elif not target.holds_files:
        what = "a function" if target.kind == "python" else "in a database"
        yield f"the target '{target.name}' is {what}. Name a file dataset, or none to write to the warehouse."
    elif set(target.path) & set("*?"):
        yield f"the target's path '{target.path}' is a glob. Name one file, with {{parameters}} for what varies."
    elif not known_format(target.path, target) and not target.path.lower().removesuffix(".gz").endswith("}"):
        yield f"the target's path '{target.path}' does not tell its format. Set 'format' at {target.place}."
    yield from _read_only_option_problems(target)


def _read_only_option_problems(target: DatasetSpec) -> Iterator[str]:
    kind: str | None = "zip" if is_zip(target.path) else known_format(target.path, target)
    if extension(target.path) == ".xlsm" and not target.format:  # Excel refuses a plain workbook under this name
        kind = "xlsm"
    if kind not in (*WRITABLE_FORMATS, "delta", None):
        yield f"{kind} files can be read but not written. Give '{target.name}' another format at {target.place}."
    for name in ("escape", "comment", "footer_count", "records"):
        if getattr(target, name):
            yield f"'{name}' is for reading, and '{target.name}' is written. Empty the cell at {target.place}."


def _parameter_problems(table: TableSpec, given: Mapping[str, str]) -> Iterator[str]:
    """Checks the `parameters` cell.

    A parameter that no path uses may serve columns.csv, unless it looks like one that a path lacks.
    """
    written = _parameters_used(table.target) | _parameters_used(table.publish)
    used = written.union(*map(_parameters_used, table.datasets))
    lacking = used - table.target_parameters.keys() - {"date", "table"}
    for written_as in given:
        name = written_as.removeprefix("target.")
        if name == "date":
            yield "{date} comes from each delivery and cannot be set. Give the parameter another name."
        elif name != written_as and name not in written:
            remedy = suggestion(name, written) or " Remove it."
            yield f"'{written_as}' sets nothing, since no target of this table has {{{name}}} in its path.{remedy}"
        elif name not in used and (nearest := suggestion(name, lacking)):
            yield f"no path of this table has the parameter '{name}'.{nearest}"


def _parameters_used(dataset: DatasetSpec | None) -> set[str]:
    return placeholder_names(f"{dataset.path} {dataset.query or ''}") if dataset else set()
