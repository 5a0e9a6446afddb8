"""The rows of tables.csv as specs, as yet without columns, and with `schema.*` not expanded."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from metaflow_dagster.errors import suggestion
from metaflow_dagster.metadata import sql
from metaflow_dagster.metadata.cells import several
from metaflow_dagster.metadata.dataset_rows import is_known
from metaflow_dagster.metadata.problems import Problems
from metaflow_dagster.metadata.seed_rows import Row, unique
from metaflow_dagster.metadata.several_sources import source_list_faults
from metaflow_dagster.metadata.specs import DatasetSpec, LaterSource, TableSpec
from metaflow_dagster.metadata.table_checks import table_faults
from metaflow_dagster.metadata.table_hints import table_hint


def table_specs(rows: Sequence[Row], datasets: Mapping[str, DatasetSpec], problems: Problems) -> tuple[TableSpec, ...]:
    by_name = {name.casefold(): dataset for name, dataset in datasets.items()}
    names = [row.cells["table"] for row in rows]
    return tuple(_table(row, by_name, names, problems) for row in unique(rows, "table", problems))


def _table(row: Row, datasets: Mapping[str, DatasetSpec], tables: Sequence[str], problems: Problems) -> TableSpec:
    names = [cell] if (cell := row.cells["source"]).casefold() in datasets else several(cell) or [cell]
    source, *later = (_source(name, row, datasets, tables, problems) for name in names)
    dataset = source.get("dataset")
    foreign = dataset is not None and (dataset.connection.kind == "database" or not is_known(dataset))
    values = row.values(
        problems,
        where=sql.foreign_condition if foreign else sql.expression,
        deletes=_deletes,
        target=lambda name: _dataset(name, datasets),
        publish=lambda name: _dataset(name, datasets),
    )
    readable = len(values) == len(row.cells)
    name, _, given = values.pop("table", row.cells["table"]), values.pop("source"), values.pop("parameters", {})
    values |= values.pop("deletes", {}) | source | _parameters(name, given)
    ends = [end for end in (dataset, values.get("target")) if end]
    values["active"] = values.get("active", True) and all(end.connection.active for end in ends)
    values["later_sources"] = tuple(LaterSource(**each) for each in later)
    table = TableSpec(name, extras=row.extras, place=row.place, **values)
    for fault in (*table_faults(table, given), *source_list_faults(table, names)) if readable else ():
        problems.add(row.place, fault)
    # With no source, the checks that would only repeat an unreadable `load` pass the table by.
    return table if "load" in values or "load" not in row.cells else replace(table, dataset=None, source_table=None)


def _source(
    name: str, row: Row, datasets: Mapping[str, DatasetSpec], tables: Sequence[str], problems: Problems
) -> dict[str, Any]:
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
    if text.casefold() == "missing":
        return {"deletes_missing": True}
    if text.casefold() in ("true", "false", "yes", "no", "never", "none", "0", "1"):
        raise ValueError(f"'{text}' says nothing of a row. Write 'missing' or a SQL condition, or empty the cell.")
    if text.isalpha() and (nearest := suggestion(text, ["missing"])):
        raise ValueError(f"'{text}' would be read as a source column; if it is one, put it in quotes.{nearest}")
    return {"deletes_where": sql.expression(text)}


def _parameters(table: str, given: Mapping[str, str]) -> dict[str, dict[str, str]]:
    schema, _, name = table.partition(".")
    shared = {"schema": schema} if name == "*" else {"schema": schema, "table": name}
    shared |= {key: value for key, value in given.items() if not key.startswith("target.")}
    for_target = {key.removeprefix("target."): value for key, value in given.items() if key.startswith("target.")}
    return {"parameters": shared, "target_parameters": shared | for_target}
