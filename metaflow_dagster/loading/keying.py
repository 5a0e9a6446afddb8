"""A merge with no business key of its own takes the source's primary key."""

from dataclasses import replace

from metaflow_dagster.errors import Held
from metaflow_dagster.metadata.specs import ColumnSpec, Selector, TableSpec


def keyed(spec: TableSpec, primary_key: tuple[str, ...], place: str) -> TableSpec:
    if spec.load != "merge" or spec.business_key:
        return spec
    if not primary_key:
        raise Held(f"{spec.place}: {place} has no primary key. Name the business key of {spec.name} in columns.csv.")
    columns = list(spec.columns)
    for name in primary_key:
        _make_key(columns, name)
    return replace(spec, columns=tuple(columns))


def _make_key(columns: list[ColumnSpec], name: str) -> None:
    source = ((Selector("name", name),),)
    for position, column in enumerate(columns):
        if str(column.source).casefold() == str(source).casefold() and not column.key:
            columns[position] = replace(column, key="business", scd=1)
            return
    columns.append(ColumnSpec(name, key="business", source=source))
