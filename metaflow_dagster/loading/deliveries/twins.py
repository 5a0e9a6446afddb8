"""A wildcard's table that its source has under several names, which differ only in case."""

from metaflow_dagster.errors import Held
from metaflow_dagster.loading.deliveries.sources import Sources
from metaflow_dagster.metadata.placeholders import fill_known
from metaflow_dagster.metadata.specs import TableSpec


def refuse_twins(spec: TableSpec, sources: Sources) -> None:
    if spec.twins:
        raise Held(
            f"{' and '.join(_place(spec, name, sources) for name in spec.twins)} would load into one table, "
            f"{spec.name}, since their names differ only in case. Rename one. Or add a row for {spec.name} to "
            "tables.csv with table=NAME in 'parameters', and load the other by another name."
        )


def _place(spec: TableSpec, name: str, sources: Sources) -> str:
    assert spec.dataset
    dataset, parameters = spec.dataset, {**spec.parameters, "table": name}
    files = sources.store(dataset).files(dataset, parameters) if dataset.holds_files else []
    return sources.store(dataset).place(files[-1].path) if files else fill_known(dataset.path, parameters)
